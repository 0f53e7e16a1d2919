{{/* What the hooks share: `helm test`, and the step before an uninstall. */}}

{{/* A service account with its roles. Takes a dict of root, name, grants, and the objects' common metadata. */}}
{{- define "shardgate.hookAccount" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: {{ quote .root.Release.Namespace }}
  {{- .metadata | nindent 2 }}
{{- range .grants }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}
metadata:
  {{- with .namespace }}
  namespace: {{ quote . }}
  {{- end }}
  {{- $.metadata | nindent 2 }}
rules:
  {{- toYaml .rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}Binding
metadata:
  {{- with .namespace }}
  namespace: {{ quote . }}
  {{- end }}
  {{- $.metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ .kind }}, name: {{ $.name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $.name }}, namespace: {{ quote $.root.Release.Namespace }}}
{{- end }}
{{- end }}

{{/* Takes a list of the root and the service account's name. */}}
{{- define "shardgate.hookPod" -}}
restartPolicy: Never
serviceAccountName: {{ last . }}
enableServiceLinks: false
{{- include "shardgate.pullSecrets" (first .) }}
nodeSelector: {{ toJson (first .).Values.webhook.nodeSelector }}
securityContext:
  {{- include "shardgate.confined" (first .) | nindent 2 }}
{{- end }}

{{- define "shardgate.hookContainer" -}}
{{ include "shardgate.image" . }}
resources:
  requests: {cpu: 10m, memory: 32Mi}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
