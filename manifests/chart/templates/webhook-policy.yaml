{{- if include "shardgate.webhook" . }}
# RBAC would let the webhook change all of any Node's status. This policy limits it to the memory counter.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: shardgate-webhook
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes/status], operations: [UPDATE]}
  matchConditions:
    - name: from-the-webhook
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:shardgate-webhook'
  variables:
    - {name: new, expression: dyn(object)}
    - {name: old, expression: dyn(oldObject)}
  validations:
    - expression: |-
        {{- include "shardgate.sameMetadata" list | nindent 8 }} &&
        variables.new.metadata.?labels == variables.old.metadata.?labels &&
        [variables.new.status, variables.old.status].all(status, status.all(key,
          key in ['capacity', 'allocatable'] ?
            status[key].all(name, name == 'shardgate.dev/gpu-memory-mib' ||
              variables.new.status[?key][?name] == variables.old.status[?key][?name]) :
            variables.new.status[?key] == variables.old.status[?key]))
      message: the Shardgate webhook may change only the amount of shardgate.dev/gpu-memory-mib
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: shardgate-webhook
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
spec:
  policyName: shardgate-webhook
  validationActions: [Deny]
{{- end }}
