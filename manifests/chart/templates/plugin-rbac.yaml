{{- if include "shardgate.plugin" . }}
{{ include "shardgate.serviceAccount" (list . "plugin") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: shardgate-plugin
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
rules:
  # The plugin reads, taints, labels and annotates its own Node. A ValidatingAdmissionPolicy allows no other change.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch]
  # It zeroes the counts of devices that its Node has kept from before a reimage. A policy allows no other change.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  # The plugin reads pods to name the holders of shards, and to learn when they have ended. It writes on
  # each holder which devices it has, and a ValidatingAdmissionPolicy allows no other change.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, patch{{ if include "shardgate.scheduled" . }}, get{{ end }}]
  # For `mode: dynamic`. A device may still be draining after its rule is gone, so these do not depend on the rules.
  # A ValidatingAdmissionPolicy limits the plugin to its own node's slice.
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  # For the Events on its Node, and on a pod whose device fails or whose slice overruns.
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
  {{- if and .Values.plugin.usage (eq (((.Values.config).node).overrun | toString | trim | lower) "evict") }}
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  {{- end }}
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
{{- end }}
