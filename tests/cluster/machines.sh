# shellcheck shell=bash
# Starts and stops the control plane and the nodes.
#
# The nodes' namespaces lie inside those of the control plane, so everything ends with its first process.
# Only the functions down to `tear_down` run outside it.

: "${state:=}" "${self:?}" "${control_ip:?}"

on_control_plane() {
  # The collector only slows commands that end at once, such as kubectl and helm.
  nsenter --target "$(<"$state/pid")" --net --mount --pid --uts --ipc --wd="$PWD" \
    env -i PATH="$PATH" HOME="$state" KUBECONFIG="$state/admin.conf" GOGC=800 \
    SHARDGATE_CAPACITY_GATE="${SHARDGATE_CAPACITY_GATE:-}" SHARDGATE_STOCK_CLOCKS="${SHARDGATE_STOCK_CLOCKS:-}" "$@"
}

on_node() {
  [[ -e $state/$1.pid ]] || { echo "cluster: $1 is not running" >&2; exit 1; }
  on_control_plane nsenter --target "$(<"$state/$1.pid")" --net --mount --pid --uts --ipc --wdns="$PWD" "${@:2}"
}

await() {
  local what=$1 deadline=$((SECONDS + 180))
  shift
  until "$@" >/dev/null 2>&1; do
    if ((SECONDS > deadline)); then
      tail -n 15 "$state"/log/*.log >&2
      echo "cluster: gave up waiting for $what" >&2
      exit 1
    fi
    sleep 0.3
  done
}

run() {
  mkdir "$state"/{log,disks}
  write_credentials
  trap tear_down EXIT
  trap exit INT TERM HUP
  unshare --net --mount --pid --uts --ipc --kill-child --mount-proc \
    "$self" _call "$state" boot_control_plane </dev/null >"$state/log/control-plane.log" 2>&1 &
  launcher=$!
  await "the control plane" test -e "$state/control-plane.booted"
  pgrep --parent "$launcher" >"$state/pid"
  on_control_plane "$self" _call "$state" prepare_for_nodes "$1"
  echo ready
  cat >/dev/null
}

tear_down() {
  trap '' INT TERM HUP
  pkill -KILL --parent "$launcher" || true
  wait "$launcher" 2>/dev/null || true
  remove_cgroups "$state"/*.cgroups
  rm -rf "$state"
}

boot_control_plane() {
  mount -t tmpfs -o mode=755 run /run
  # In memory, a sync does not wait for whatever else this machine has written.
  mount -t tmpfs -o mode=755 disks "$state/disks"
  hostname control-plane
  make_router
  supervise control-plane etcd apiserver
  touch "$state/control-plane.booted"
  # The others would back off from an API server that is not there yet.
  await "the API server" grep -q "Serving securely" "$state/log/control-plane.apiserver.log"
  await "the API server" kubectl --kubeconfig "$state/admin.conf" get --raw /readyz
  supervise control-plane controllers scheduler proxy
  wait
}

# The control plane routes between the nodes, and so its kube-proxy serves them all.
make_router() {
  local number
  ip link set lo up
  ip link add switch address 02:00:00:00:00:fe type bridge
  ip address add "$control_ip/24" dev switch
  ip link set switch up
  ip route add default dev switch
  for number in {1..9}; do ip route add "$(pod_subnet "node-$number")" via "$(node_ip "node-$number")"; done
  echo 1 >/proc/sys/net/ipv4/ip_forward
}

prepare_for_nodes() {
  local namespace
  unpack_images "$1"
  for namespace in default kube-{system,public,node-lease}; do
    await "the controllers" etcd_has "/registry/serviceaccounts/$namespace/default"
    await "the controllers" etcd_has "/registry/configmaps/$namespace/kube-root-ca.crt"
  done
  await "the API server's Service" etcd_has /registry/endpointslices/default/kubernetes
  etcd_keys >"$state/first-keys"
  kubectl get namespaces -o yaml | sed /resourceVersion:/d >"$state/first-namespaces.yaml"
}

# Done once, into a store that each new node gets a copy of.
unpack_images() {
  local archive daemon
  printf 'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]\n' >/run/unpack.toml
  containerd --config /run/unpack.toml --root "$state/disks/images" >"$state/log/unpack.log" 2>&1 &
  daemon=$!
  await containerd ctr version
  for archive in "$1"/*.tar; do ctr -n k8s.io images import "$archive" >/dev/null; done
  kill $daemon
  wait $daemon
}

etcd_keys() {
  etcdctl get --prefix --keys-only /registry/ | grep . | sort
}

etcd_has() {
  [[ -n $(etcdctl get --keys-only "$1") ]]
}

start_nodes() {
  local node
  for node; do
    [[ $node == node-[1-9] && ! -e $state/$node.pid ]] ||
      { echo "cluster: $node is running, or is not one of node-1 to node-9" >&2; exit 2; }
    [[ -d $state/disks/$node ]] || make_disk "$node"
    connect "$node"
    setsid --fork "$self" _call "$state" launch_node "$node" </dev/null >>"$state/log/$node.log" 2>&1
  done
  for node; do
    await "$node to boot" test -e "$state/$node.booted"
    pgrep --parent "$(<"$state/$node.booted")" >"$state/$node.pid"
    await "$node to register" etcd_has "/registry/minions/$node"
    await "$node to be ready" kubectl wait --for=condition=Ready "node/$node" --timeout=10s
  done
}

make_disk() {
  local disk=$state/disks/$1 database
  mkdir "$disk"
  # Of containerd's files, only the databases ever change.
  cp --archive --link "$state/disks/images" "$disk/containerd"
  for database in "$disk"/containerd/*/*.db; do
    cp --remove-destination "$state/disks/images/${database#"$disk"/containerd/}" "$database"
  done
  write_node_configuration "$1"
}

connect() {
  ip netns add "$1"
  # With a fixed hardware address, the router finds the node again after a boot.
  ip link add "$1" type veth peer name eth0 address "02:00:00:00:00:0${1#node-}" netns "$1"
  ip link set "$1" master switch up
  ip -netns "$1" -batch - <<END
link set lo up
link set eth0 up
address add $(node_ip "$1")/24 dev eth0
route add default via $control_ip
END
}

launch_node() {
  enter_cgroups "$1"
  exec nsenter --net="/run/netns/$1" unshare --cgroup "$self" _call "$state" fork_node "$1"
}

fork_node() {
  leave_root_cgroup "$1"
  exec unshare --mount --pid --uts --ipc --kill-child --mount-proc "$self" _call "$state" boot_node "$1" $$
}

boot_node() {
  isolate_node "$1"
  # Tests put there the mounts that a node must have after each boot.
  [[ ! -e /etc/on-boot ]] || bash -e /etc/on-boot
  supervise "$1" containerd
  await containerd test -S /run/containerd/containerd.sock
  supervise "$1" kubelet
  echo "$2" >"$state/$1.booting"
  mv "$state/$1".{booting,booted}
  wait
}

unplug_node() {
  ip link set "$1" nomaster
}

plug_node() {
  ip link set "$1" master switch
}

# As in a power cut, no peer learns that its connections have ended.
stop_node() {
  unplug_node "$1"
  kill_node "$1"
}

# kube-proxy runs on, since a real cluster has it on the nodes.
cut_power() {
  local file unit
  for file in "$state"/node-?.pid; do unplug_node "$(basename "$file" .pid)"; done
  # The kernel must give up on the closed connections before it can tell their peers.
  echo 1 >/proc/sys/net/ipv4/tcp_orphan_retries
  for unit in scheduler controllers apiserver etcd; do
    touch "/run/$unit.off"
    kill -KILL "$(<"/run/$unit.unit")"
  done
  await "the connections to be forgotten" has_no_connections
}

has_no_connections() {
  [[ -z $(ss --no-header --tcp state connected exclude time-wait exclude fin-wait-2 "sport = :6443") ]]
}

restore_power() {
  local file
  for file in "$state"/node-?.pid; do plug_node "$(basename "$file" .pid)"; done
  rm /run/{etcd,apiserver}.off
  await "the API server" kubectl get --raw /readyz
  rm /run/{controllers,scheduler}.off
}

kill_node() {
  local first
  first=$(<"$state/$1.pid")
  kill -KILL "$first"
  await "$1 to end" test ! -e "/proc/$(<"$state/$1.booted")"
  ip link delete "$1"
  ip netns delete "$1"
  remove_cgroups "$state/$1.cgroups"
  rm "$state/$1".{pid,booted,cgroups}
}

# Deleting in etcd passes by finalizers and webhooks, which have nobody left to serve them.
reset() {
  local file
  for file in "$state"/node-?.pid; do [[ ! -e $file ]] || kill_node "$(basename "$file" .pid)"; done
  rm -rf "$state"/disks/node-? "$state"/log/node-*
  # A controller may have been about to create something.
  while delete_new_keys; do sleep 0.3; done
  kubectl replace -f "$state/first-namespaces.yaml" >/dev/null
}

# Fails if there was nothing to delete.
delete_new_keys() {
  local keys batch
  keys=$(etcd_keys | comm -23 - "$state/first-keys")
  [[ -n $keys ]] || return 1
  batch_keys <<<"$keys" | while read -ra batch; do
    { echo; printf 'del %s\n' "${batch[@]}"; printf '\n\n'; } | etcdctl txn >/dev/null
  done
}

# Prints a line for each transaction, with at most one key of each kind. A transaction has one revision,
# so a watch that broke in the middle would resume after it, and its controller would keep the other objects for ever.
# Events are many, and no controller watches them.
batch_keys() {
  awk -F/ '{ number = $3 == "events" ? 1 : ++seen[$3]; batches[number] = batches[number] " " $0 }
    END { for (number = 1; number in batches; number++) print batches[number] }'
}
