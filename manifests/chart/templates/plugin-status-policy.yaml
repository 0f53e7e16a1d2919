{{- if include "shardgate.plugin" . }}
{{- $domains := list }}
{{- range (include "shardgate.names" . | fromJson).resources }}{{ $domains = append $domains (dir .) }}{{ end }}
# RBAC would let the plugin change all of any Node's status. This policy lets it only zero the vendors' resources, on
# the Node that it runs on.
{{ include "shardgate.policy" (list . "shardgate-plugin-status") }}
  {{- include "shardgate.updatesBy" (dict "root" . "server" "plugin" "resource" "nodes/status") | nindent 2 }}
  validations:
    - expression: |-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.metadata.name]
      message: the Shardgate plugin may change only the Node that it runs on
    - expression: |-
        {{- $isZeroed := printf "variables.new.status[?key][?name].orValue('') == '0' && name.split('/')[0] in %s" (toJson $domains) }}
        {{- include "shardgate.onlyAmountsChange" (list $isZeroed) | nindent 8 }}
      message: in a Node's status, the Shardgate plugin may only zero the vendors' resources
{{- end }}
