# shellcheck shell=bash
# The programs that make up the cluster, and their configuration.

: "${state:=}" "${here:?}"
control_ip=10.200.0.254

node_ip() {
  echo "10.200.0.${1#node-}"
}

pod_subnet() {
  echo "10.244.$((${1#node-} * 4)).0/22"
}

# The first argument is the machine, and the others are its units.
supervise() {
  local unit
  for unit in "${@:2}"; do
    while :; do
      while [[ -e /run/$unit.off ]]; do sleep 0.2; done
      run_unit "$unit" "$1" >>"$state/log/$1.$unit.log" 2>&1 &
      echo $! >"/run/$unit.unit"
      wait $! || sleep 0.3
    done &
  done
}

run_unit() {
  local admin=--kubeconfig=$state/admin.conf policies=() flags=() admission=(--enable-admission-plugins=NodeRestriction)
  # For the benchmark. They are a beta of Kubernetes 1.34.
  [[ -z ${SHARDGATE_MUTATING_POLICIES:-} ]] ||
    policies=(--feature-gates=MutatingAdmissionPolicy=true --runtime-config=admissionregistration.k8s.io/v1beta1=true)
  # What GKE's API server does: it tolerates taints named after requests, and rations the critical classes.
  [[ -z ${SHARDGATE_CLOUD_ADMISSION:-} ]] ||
    admission+=(--enable-admission-plugins=ExtendedResourceToleration --admission-control-config-file="$here/cloud-admission.yaml")
  [[ -z ${SHARDGATE_CAPACITY_GATE:-} ]] || flags=(--feature-gates=DRAConsumableCapacity=true)
  # A test can write further flags there, one to a line, and then restart the unit.
  [[ ! -e /run/$1.flags ]] || mapfile -t -O "${#flags[@]}" flags <"/run/$1.flags"
  # Whatever proxy the caller uses cannot be reached from here.
  unset {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY
  # Tests have more memory than processor time.
  export GOGC=300
  case $1 in
    etcd) exec etcd --data-dir "$state/disks/etcd" --unsafe-no-fsync --max-txn-ops=100000 ;;
    apiserver)
      exec kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address=$control_ip \
        --service-cluster-ip-range=10.96.0.0/16 --allow-privileged=true \
        --tls-cert-file="$state/api.crt" --tls-private-key-file="$state/api.key" \
        --token-auth-file="$state/tokens.csv" --authorization-mode=Node,RBAC \
        --kubelet-preferred-address-types=InternalIP "${admission[@]}" "${policies[@]}" "${flags[@]}" \
        --service-account-issuer=https://kubernetes.default.svc \
        --service-account-key-file="$state/sa.key" --service-account-signing-key-file="$state/sa.key"
      ;;
    controllers)
      # By default, a silent node counts as lost after 50 s.
      exec kube-controller-manager "$admin" "${flags[@]}" --leader-elect=false --secure-port=0 \
        --node-monitor-grace-period=30s --node-monitor-period=2s \
        --root-ca-file="$state/ca.crt" --service-account-private-key-file="$state/sa.key"
      ;;
    scheduler) exec kube-scheduler "$admin" "${flags[@]}" --leader-elect=false --secure-port=0 ;;
    containerd) exec containerd ;;
    kubelet)
      exec kubelet --kubeconfig="$state/$2.conf" --config="$state/disks/$2/kubelet.yaml" \
        --hostname-override="$2" --node-ip="$(node_ip "$2")" "${flags[@]}"
      ;;
    proxy)
      # It needs the name of some Node. The conntrack settings are the whole machine's, so they are left alone.
      exec kube-proxy "$admin" --hostname-override=node-1 --masquerade-all \
        --conntrack-max-per-core=0 --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0
      ;;
  esac
}

write_credentials() {
  local number certificate=(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2)
  "${certificate[@]}" -subj /CN=ca -keyout "$state/ca.key" -out "$state/ca.crt" 2>/dev/null
  "${certificate[@]}" -subj /CN=apiserver -CA "$state/ca.crt" -CAkey "$state/ca.key" -addext basicConstraints=CA:FALSE \
    -addext "subjectAltName=IP:$control_ip,IP:10.96.0.1" -keyout "$state/api.key" -out "$state/api.crt" 2>/dev/null
  openssl ecparam -genkey -name prime256v1 -noout -out "$state/sa.key"
  add_user admin admin system:masters
  for number in {1..9}; do add_user "node-$number" "system:node:node-$number" system:nodes; done
}

add_user() {
  local token
  token=$(openssl rand -hex 16)
  echo "$token,$2,$1,$3" >>"$state/tokens.csv"
  install -m 600 /dev/stdin "$state/$1.conf" <<END
apiVersion: v1
kind: Config
clusters: [{name: test, cluster: {server: "https://$control_ip:6443", certificate-authority: "$state/ca.crt"}}]
users: [{name: $1, user: {token: "$token"}}]
contexts: [{name: test, context: {cluster: test, user: $1}}]
current-context: test
END
}

write_node_configuration() {
  write_kubelet_configuration >"$state/disks/$1/kubelet.yaml"
  write_runtime_configuration "$1"
}

write_kubelet_configuration() {
  cat <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
tlsCertFile: $state/api.crt
tlsPrivateKeyFile: $state/api.key
cgroupDriver: cgroupfs
failSwapOn: false
resolvConf: ""
makeIPTablesUtilChains: false
localStorageCapacityIsolation: false
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 50Mi, nodefs.available: "0%", imagefs.available: "0%"}
END
  # By default these are 10 s, 40 s, and 10 s that double with each crash.
  [[ -n ${SHARDGATE_STOCK_CLOCKS:-} ]] || cat <<END
nodeStatusUpdateFrequency: 1s
nodeStatusReportFrequency: 5m
nodeLeaseDurationSeconds: 12
crashLoopBackOff: {maxContainerRestartPeriod: 2s}
featureGates: {KubeletCrashLoopBackOffMax: true}
END
}

write_runtime_configuration() {
  local disk=$state/disks/$1 cri='plugins."io.containerd.grpc.v1.cri"' handler
  local config=$disk/root/etc/containerd/config.toml
  mkdir -p "$disk/cni" "${config%/*}"
  cat >"$disk/cni/pods.conflist" <<END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "cni0", "isGateway": true,
  "ipam": {"type": "host-local", "subnet": "$(pod_subnet "$1")", "dataDir": "/run/ipam", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
  cat >"$config" <<END
version = 2
root = "$disk/containerd"
[$cri]
sandbox_image = "busybox:1.37"
enable_cdi = true
disable_apparmor = true
restrict_oom_score_adj = true
[$cri.cni]
bin_dir = "$(cni_directory)"
conf_dir = "$disk/cni"
END
  # The vendors' handlers are plain runc, which is enough for a RuntimeClass to work.
  for handler in runc nvidia amd; do
    printf '[%s.containerd.runtimes.%s]\nruntime_type = "io.containerd.runc.v2"\n' "$cri" "$handler"
  done >>"$config"
}
