apiVersion: v1
kind: ServiceAccount
metadata:
  name: shardgate-plugin
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: shardgate-plugin
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
rules:
  # To read its own Node, and to taint it. A ValidatingAdmissionPolicy allows no other change.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch]
  # To learn when the holders of retired IDs have ended.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: shardgate-plugin
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: shardgate-plugin}
subjects:
  - {kind: ServiceAccount, name: shardgate-plugin, namespace: {{ .Release.Namespace | quote }}}
