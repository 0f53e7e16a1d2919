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
  {{- if .Values.plugin.usage }}
  # For the Event on a pod whose slice overruns.
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
  {{- if eq (((.Values.config).node).overrun | toString | trim | lower) "evict" }}
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  {{- end }}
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
---
# Kubernetes keeps the Events of a Node in this namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: shardgate-plugin-events
  namespace: default
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
rules:
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: shardgate-plugin-events
  namespace: default
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: shardgate-plugin-events}
subjects:
  - {kind: ServiceAccount, name: shardgate-plugin, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
