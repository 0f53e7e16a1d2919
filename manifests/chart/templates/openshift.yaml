{{- range $half := include "shardgate.halves" . | fromJsonArray }}
{{- $constraint := get (dict "plugin" "privileged" "webhook" ($.Values.webhook.hostNetwork | ternary "hostnetwork-v2" "")) $half }}
{{- with $constraint }}
---
# OpenShift's default constraints forbid host paths and the host's network. On other platforms this role has no effect.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: shardgate-{{ $half }}-scc
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "shardgate.labels" $ | nindent 4 }}
rules:
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [{{ . }}]
    verbs: [use]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: shardgate-{{ $half }}-scc
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "shardgate.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: shardgate-{{ $half }}-scc}
subjects:
  - {kind: ServiceAccount, name: shardgate-{{ $half }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
{{- end }}
