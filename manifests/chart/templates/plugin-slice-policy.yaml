{{- if include "shardgate.plugin" . }}
# RBAC would let the plugin write any ResourceSlice. This policy limits it to our driver's, on its own node.
{{ include "shardgate.policy" (list . "shardgate-plugin-slices") }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceslices], operations: [CREATE, UPDATE, DELETE]}
  matchConditions:
    - name: from-the-plugin
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:shardgate-plugin'
  variables:
    - {name: spec, expression: "dyn(object == null ? oldObject : object).spec"}
  validations:
    - expression: |-
        variables.spec.driver == 'gpu.shardgate.dev' && variables.spec.pool.name == variables.spec.?nodeName.orValue('') &&
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [variables.spec.pool.name]
      message: the Shardgate plugin may write only the ResourceSlice of gpu.shardgate.dev on its own node
{{- end }}
