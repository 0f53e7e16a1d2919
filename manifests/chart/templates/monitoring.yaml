{{- define "shardgate.monitoringLabels" -}}
{{- merge (deepCopy .Values.monitoring.labels) (include "shardgate.labels" . | fromYaml) | toYaml }}
{{- end }}

{{- $halves := include "shardgate.halves" . | fromJsonArray }}
{{- if and $halves .Values.monitoring.serviceMonitor }}
{{- range $halves }}
---
apiVersion: v1
kind: Service
metadata:
  name: shardgate-{{ . }}-metrics
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "shardgate.labels" $ | nindent 4 }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  # Pods that are not ready are scraped too, because their metrics show what is wrong.
  publishNotReadyAddresses: true
  selector:
    {{- include "shardgate.selector" . | nindent 4 }}
  ports:
    - {name: ops, port: 80, targetPort: ops}
{{- end }}
---
# The ops ports are plain HTTP, so Prometheus sends them a token that is good for nothing else, and not its own.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: shardgate-monitor
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
metadata:
  name: shardgate-monitor
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
  annotations:
    kubernetes.io/service-account.name: shardgate-monitor
type: kubernetes.io/service-account-token
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: shardgate-monitor
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: shardgate-ops-reader}
subjects:
  - {kind: ServiceAccount, name: shardgate-monitor, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: shardgate
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "shardgate.monitoringLabels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "shardgate.selector" "metrics" | nindent 6 }}
  endpoints:
    - port: ops
      authorization:
        credentials: {name: shardgate-monitor, key: token}
      # `namespace` and `pod` name the pod that holds a device, so Prometheus must not overwrite them.
      honorLabels: true
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        - {sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component], replacement: shardgate-$1, targetLabel: job}
{{- end }}

{{- if and $halves .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: shardgate
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "shardgate.monitoringLabels" . | nindent 4 }}
spec:
  groups:
    {{- range (.Files.Get "files/alerts.yaml" | fromYaml).groups }}
    {{- if has (trimPrefix "shardgate-" .name) $halves }}
    {{- list . | toYaml | nindent 4 }}
    {{- end }}
    {{- end }}
{{- end }}

{{- $groups := list }}
{{- if .Values.monitoring.chargeback }}{{ $groups = (.Files.Get "files/rules.yaml" | fromYaml).groups }}{{ end }}
{{- range (.Files.Get "files/aliases.yaml" | fromYaml).groups }}
{{- if has (trimPrefix "shardgate-" .name) $.Values.monitoring.aliases }}{{ $groups = append $groups . }}{{ end }}
{{- end }}
{{- if and $halves $groups }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: shardgate-recording
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "shardgate.monitoringLabels" . | nindent 4 }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}

{{- if and $halves .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: shardgate-dashboard
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "shardgate.monitoringLabels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  shardgate.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
