{{- if include "shardgate.webhook" . }}
{{- $ownCertificate := not (include "shardgate.tlsSecret" .) }}
{{ include "shardgate.serviceAccount" (list . "webhook") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: shardgate-webhook
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
rules:
  - apiGroups: [node.k8s.io]
    resources: [runtimeclasses]
    verbs: [list, watch]
  # The webhook reads Nodes to learn which resources they offer.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  # The webhook reads LimitRanges, because their defaults and bounds affect the requests that it renames.
  - apiGroups: [""]
    resources: [limitranges]
    verbs: [list, watch]
  {{- if $ownCertificate }}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [shardgate]
    verbs: [get, list, watch, patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: shardgate-webhook
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: shardgate-webhook}
subjects:
  - {kind: ServiceAccount, name: shardgate-webhook, namespace: {{ .Release.Namespace | quote }}}
{{- if $ownCertificate }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: shardgate-webhook
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [shardgate-webhook-tls]
    verbs: [get, list, watch, update]
  # RBAC cannot limit `create` to a name.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: shardgate-webhook
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: shardgate-webhook}
subjects:
  - {kind: ServiceAccount, name: shardgate-webhook, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
{{- end }}
