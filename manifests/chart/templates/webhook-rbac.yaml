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
  # A quota on devices cannot count a claim, so the webhook refuses claims beside one.
  - apiGroups: [""]
    resources: [resourcequotas]
    verbs: [list, watch]
  # The labels of a namespace pick its overrides.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  # Warnings about a controller's pods become Events on its Deployment or CronJob. The planner writes its own on pods.
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
  - apiGroups: [apps, batch]
    resources: [replicasets, jobs]
    verbs: [get]
  # For the counter of `admission.memoryQuota`, and the planner's holds. A ValidatingAdmissionPolicy allows no other change.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  # For `mode: dynamic`. A ValidatingAdmissionPolicy lets the webhook write only its own templates.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaimtemplates]
    verbs: [get, list, watch, create, patch, delete]
  # The planner reads what pods wait for, and where they could run. Another policy limits what it deletes.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, delete]
  {{- if include "shardgate.evicts" . }}
  # For `admission.preemption` and `admission.reclaimIdle`. Two policies limit it to accelerator pods.
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  {{- end }}
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [list, watch]
  # It replaces a waiting percentage's claim when a new size of device joins. A policy allows no other write.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get, list, watch, create, delete]
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses]
    resourceNames: [gpu.shardgate.dev]
    verbs: [list, watch, create, patch]
  # The webhook reports a missing registration, and publishes its CA if it issues its own.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [shardgate]
    verbs: [get, list, watch{{ if $ownCertificate }}, patch{{ end }}]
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
    resources: [configmaps]
    resourceNames: [shardgate-last-good, shardgate-vendors]
    verbs: [list, watch, patch]
  # To see whether an edit of a Node's labels would stop its plugin.
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [shardgate-plugin]
    verbs: [get]
  # For reservations. ValidatingAdmissionPolicies let the webhook write no other pod.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, patch]
  - apiGroups: [""]
    resources: [pods/resize]
    verbs: [patch]
  - apiGroups: [""]
    resources: [podtemplates]
    resourceNames: [shardgate-reservation]
    verbs: [list, watch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [shardgate-planner]
    verbs: [get, create, patch, update]
  {{- if $ownCertificate }}
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [shardgate-webhook-tls]
    verbs: [get, list, watch, update]
  # RBAC cannot limit `create` to a name.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  {{- end }}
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
