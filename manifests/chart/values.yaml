# If false, the chart renders nothing. A parent chart can use it as its `condition`.
enabled: true

# Offers devices under the vendors' plain names, such as nvidia.com/gpu; see docs/configuration.md.
#   whole:   that name is one device
#   shared:  that name is one of ten replicas of a device
#   dynamic: that name is one device, and pods can ask for slices of any size, also in HAMi's names
# Without a preset, only `config.devices` counts, and the default is nvidia.com/gpu.shared.
preset: ""

global:
  # Replaces the registry of both images: ours and HAMi-core's.
  imageRegistry: ""
  # Added to image.pullSecrets: names, or objects with a name.
  imagePullSecrets: []

# Labels to add to every object and pod.
commonLabels: {}

image:
  # Where you pushed the result of `make image`.
  repository: shardgate
  # Defaults to the chart's appVersion.
  tag: ""
  # A digest such as sha256:... is used instead of the tag.
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The configuration file of the webhook and the plugin; see docs/configuration.md.
config:
  version: 1

# error, warn, info or debug.
logLevel: info
# text or json.
logFormat: text

# Creates the ResourceQuota without which GKE refuses the critical priority classes in this namespace.
priorityQuota: true

# Has `helm uninstall` first run a Job, which refuses while pods have claims, and cleans up the Nodes.
# `helm template` leaves the Job out, unless this is `always`, as Argo CD needs; see docs/install.md.
uninstallHook: true

networkPolicy:
  enabled: false
  # NetworkPolicy peers that may call the webhook. An empty list allows anyone, since API servers have no label.
  webhookFrom: []
  # Peers that may reach the ops ports, such as Prometheus. `kubectl shardgate` needs no entry.
  opsFrom: []
  # The only ports that Shardgate's pods may call.
  apiServerPorts: [443, 6443]

webhook:
  enabled: true
  replicas: 2
  timeoutSeconds: 5
  # Admits a pod if its validation cannot be reached. Set it only where the changelog says so.
  validationFailsOpen: false
  # Limits the webhook to some namespaces, such as {matchLabels: {shardgate: enabled}}.
  namespaceSelector: {}
  # If you set none of these, the webhook issues and rotates its own certificate.
  tls:
    # Have cert-manager issue it.
    certManager: false
    # Or name a Secret of type kubernetes.io/tls that you keep renewed, and the PEM of its CA.
    secretName: ""
    caBundle: ""
  # Annotations for both webhook configurations. They always have admissions.enforcer/disabled, for AKS.
  configurationAnnotations: {}
  # On a private GKE cluster, use 10250, which the control plane reaches without a firewall rule.
  port: 8443
  opsPort: 8080
  # Set this if the API server cannot reach pods. Each webhook pod then needs a node of its own.
  hostNetwork: false
  # Merged over runAsNonRoot and the default seccomp profile.
  podSecurityContext: {}
  extraArgs: []
  extraEnv: []
  podLabels: {}
  podAnnotations: {}
  serviceAccount:
    annotations: {}
  priorityClassName: system-cluster-critical
  affinity: {}
  # If empty, the pods prefer different nodes and zones.
  topologySpreadConstraints: []
  nodeSelector:
    kubernetes.io/os: linux
  tolerations: []
  # With dynamic devices, one replica keeps a summary of every Node and pod; see docs/performance.md.
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 512Mi}

plugin:
  enabled: true
  # Add the label of your accelerator nodes. On other nodes the plugin only idles.
  nodeSelector:
    kubernetes.io/os: linux
  # Accelerator nodes are usually tainted.
  tolerations:
    - operator: Exists
  # The vendors' libraries need privilege to open device nodes. Without it, AMD's devices are found, but not
  # their compute units, partitions or links.
  privileged: true
  # Samples what each device and container uses; see docs/usage.md. It puts the plugin in the host's PID namespace.
  usage: false
  # Installs HAMi-core, which holds NVIDIA's slices to their limits.
  hamiCore:
    # By default it is on under `preset: dynamic`.
    enabled: null
    image: projecthami/hamicore:v2.10.0
    # The host directory for libvgpu.so. If you change it, give your own rules that `enforcer.library`.
    directory: /usr/local/vgpu
  # RollingUpdate, or OnDelete if you would rather replace each pod yourself; see docs/changes.md.
  updateStrategy: RollingUpdate
  # A list of devices that replaces detection on every selected node; see docs/vendors.md.
  inventory: null
  # The host path of a containerised driver, if it is not /run/nvidia/driver.
  driverRoot: ""
  # For `mode: scheduled`: the time zone in which the scheduler reads the handshake, such as CST-8.
  timeZone: ""
  # Host files that a vendor's library opens by absolute path. Each is mounted at that path, read-only.
  hostPaths: []
  # The host directory that holds the kubelet's device-plugins directory.
  kubeletDir: /var/lib/kubelet
  # The kubelet's --root-dir, if that is not kubeletDir. Only `mode: dynamic` needs it.
  kubeletRoot: ""
  # Writes nvidia.com/gpu.product, .memory and .count on nodes without GPU Feature Discovery.
  gfdLabels: false
  opsPort: 8081
  extraArgs: []
  extraEnv: []
  podLabels: {}
  podAnnotations: {}
  serviceAccount:
    annotations: {}
  priorityClassName: system-node-critical
  affinity: {}
  # The limit leaves room for the vendors' libraries. With requests, the second pod of a rollout could preempt
  # another on a full node.
  resources:
    requests: {cpu: 0, memory: 0}
    limits: {memory: 256Mi}

# `helm test` runs `kubectl shardgate smoke-test`.
smokeTest:
  enabled: true
  # Where the test pods run. It must not be Shardgate's own namespace, which the webhook skips.
  namespace: default
  # Further arguments, such as [--image, "debian:13-slim"] or a node's name.
  extraArgs: []

monitoring:
  # These four need the Prometheus Operator. The ServiceMonitor comes with a token for the metrics that name pods.
  serviceMonitor: false
  alerts: false
  # Recording rules for the device-hours of each namespace.
  chargeback: false
  # Recording rules for the names that other dashboards read: dcgm, hami or both.
  aliases: []
  # A ConfigMap that Grafana's dashboard sidecar picks up.
  dashboard: false
  # The labels by which your Prometheus selects these objects, such as {release: prometheus}.
  labels: {}
