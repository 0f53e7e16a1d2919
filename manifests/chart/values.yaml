image:
  # Where you pushed the result of `make image`.
  repository: shardgate
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The configuration file of both binaries; see docs/configuration.md.
config:
  version: 1

# error, warn, info or debug.
logLevel: info
# text or json.
logFormat: text

webhook:
  enabled: true
  replicas: 2
  timeoutSeconds: 5
  # Limits the webhook to some namespaces, such as {matchLabels: {shardgate: enabled}}.
  namespaceSelector: {}
  # With none of these, the webhook issues and rotates its own certificate.
  tls:
    # Have cert-manager issue it.
    certManager: false
    # Or name a Secret of type kubernetes.io/tls that you keep renewed, and the PEM of its CA.
    secretName: ""
    caBundle: ""
  extraArgs: []
  nodeSelector:
    kubernetes.io/os: linux
  tolerations: []
  # Enough for 5,000 Nodes; see docs/performance.md.
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 128Mi}

plugin:
  enabled: true
  # Add the label of your accelerator nodes. Elsewhere the plugin only idles.
  nodeSelector:
    kubernetes.io/os: linux
  # Accelerator nodes are usually tainted.
  tolerations:
    - operator: Exists
  # The vendors' libraries need it to open device nodes. AMD's cards are found without it.
  privileged: true
  # OnDelete lets you upgrade busy nodes one at a time; see docs/reliability.md.
  updateStrategy: RollingUpdate
  # Replaces detection on every selected node; see docs/plugin.md.
  inventory: null
  # The host path of a containerised driver, if it is not /run/nvidia/driver.
  driverRoot: ""
  # For `mode: scheduled`: the zone in which the scheduler reads the handshake, such as CST-8.
  timeZone: ""
  # Host files that a vendor's library opens by their usual path, to mount there read-only.
  hostPaths: []
  extraArgs: []
  # The limit leaves room for the vendors' libraries.
  resources:
    requests: {cpu: 5m, memory: 16Mi}
    limits: {memory: 256Mi}

monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor: false
  alerts: false
  # A ConfigMap that Grafana's dashboard sidecar picks up.
  dashboard: false
  # What your Prometheus selects them by, such as {release: prometheus}.
  labels: {}
