{{- if and (include "shardgate.plugin" .) (include "shardgate.scheduled" .) }}
# Only `mode: scheduled` needs to patch pods: the plugin removes each assignment that it has served.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: shardgate-plugin-scheduled
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: shardgate-plugin-scheduled
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: shardgate-plugin-scheduled}
subjects:
  - {kind: ServiceAccount, name: shardgate-plugin, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: shardgate-plugin-scheduled
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}
  matchConditions:
    - name: from-the-plugin
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:shardgate-plugin'
  variables:
    - {name: new, expression: dyn(object)}
    - {name: old, expression: dyn(oldObject)}
  validations:
    - expression: |-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.spec.?nodeName.orValue('')] &&
        object.spec == oldObject.spec && object.metadata.?labels == oldObject.metadata.?labels &&
        {{- include "shardgate.sameMetadata" (list "huawei.com/vnpu-devices-to-allocate" "huawei.com/bind-phase") | nindent 8 }}
      message: the Shardgate plugin may change only the vNPU assignment and bind phase of pods on its own node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: shardgate-plugin-scheduled
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
spec:
  policyName: shardgate-plugin-scheduled
  validationActions: [Deny]
{{- end }}
