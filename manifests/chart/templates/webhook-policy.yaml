{{- if include "shardgate.webhook" . }}
# RBAC would let the webhook change all of any Node's status. This policy limits it to the memory counter.
{{ include "shardgate.policy" (list . "shardgate-webhook") }}
  {{- include "shardgate.updatesBy" (dict "root" . "server" "webhook" "resource" "nodes/status") | nindent 2 }}
  validations:
    - expression: |-
        {{- include "shardgate.onlyAmountsChange" "name == 'shardgate.dev/gpu-memory-mib'" | nindent 8 }}
      message: the Shardgate webhook may change only the amount of shardgate.dev/gpu-memory-mib
{{- end }}
