{{- if include "shardgate.halves" . | fromJsonArray }}
{{- if and (include "shardgate.reclaims" .) (not .Values.plugin.usage) }}
{{- fail "config.admission.reclaimIdle needs to know what pods use; set plugin.usage to true, or reclaimIdle to never" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: shardgate
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
  annotations:
    # While this is false, the webhook refuses an edit that sets `reclaimIdle`.
    shardgate.dev/usage: {{ .Values.plugin.usage | quote }}
data:
  config.yaml: |
    {{- include "shardgate.config" . | nindent 4 }}
  {{- with .Values.plugin.inventory }}
  inventory.json: |
    {{- toPrettyJson . | nindent 4 }}
  {{- end }}
---
# Both binaries watch the ConfigMap, because its mounted volume can be a minute out of date.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: shardgate-config
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [shardgate]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [shardgate-last-good]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: shardgate-config
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: shardgate-config}
subjects:
  {{- range include "shardgate.halves" . | fromJsonArray }}
  - {kind: ServiceAccount, name: shardgate-{{ . }}, namespace: {{ $.Release.Namespace | quote }}}
  {{- end }}
{{- end }}
