{{- if and (include "shardgate.webhook" .) (include "shardgate.evicts" .) }}
{{- $webhook := printf "system:serviceaccount:%s:shardgate-webhook" .Release.Namespace }}
{{- $exempt := include "shardgate.exempt" . | fromJsonArray }}
# RBAC would let the webhook evict any pod, with no grace period. This policy judges the Eviction, and the next one its pod.
{{ include "shardgate.policy" (list . "shardgate-evictions") }}
  {{- include "shardgate.evictionsBy" $webhook | nindent 2 }}
  validations:
    - expression: "!(request.namespace in {{ toJson $exempt | replace "\"" "'" }})"
      message: the Shardgate webhook may evict nothing in its own namespace, or in an exempt one
    - expression: |-
        'shardgate.dev/planned' in object.metadata.?labels.orValue({}) &&
        object.?deleteOptions.?preconditions.?uid.hasValue() &&
        dyn(object).deleteOptions.all(key, key in ['preconditions', 'dryRun'])
      message: the Shardgate webhook may evict a pod only by its UID, and with the pod's own grace period
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: shardgate-victims
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
spec:
  policyName: shardgate-victims
  validationActions: [Deny]
  # An Eviction only names its pod, so the policy runs for each pod of the namespace. The label spares other evictions
  # that cost.
  paramRef: {selector: {}, parameterNotFoundAction: Deny}
  matchResources:
    objectSelector:
      matchExpressions: [{key: shardgate.dev/planned, operator: Exists}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: shardgate-victims
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: v1, kind: Pod}
  {{- include "shardgate.evictionsBy" $webhook | nindent 2 }}
    - name: of-this-pod
      expression: params.metadata.name == request.name
  validations:
    - expression: |-
        params.spec.?resourceClaims.orValue([]).exists(it, it.?resourceClaimTemplateName.orValue('').startsWith('shardgate-')) ||
        (params.spec.containers + params.spec.?initContainers.orValue([])).exists(it, it.?resources.?limits.orValue({}).exists(name,
          {{ (include "shardgate.names" . | fromJson).resources | toJson }}.exists(base, name in [base, base + '.dynamic'])))
      message: the Shardgate webhook may evict only pods that ask for a slice or a whole device
    - expression: params.spec.?priority.orValue(0) <= 1000000000
      message: the Shardgate webhook may not evict a pod of a system PriorityClass
{{- end }}
