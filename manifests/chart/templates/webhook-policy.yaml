{{- if include "shardgate.webhook" . }}
# RBAC would let the webhook change all of any Node's status. This policy limits it to the memory counter and the holds.
{{ include "shardgate.policy" (list . "shardgate-webhook") }}
  {{- include "shardgate.updatesBy" (dict "root" . "server" "webhook" "resource" "nodes/status") | nindent 2 }}
  validations:
    - expression: |-
        {{- include "shardgate.onlyAmountsChange" (list "name == 'shardgate.dev/gpu-memory-mib'" "shardgate.dev/holds") | nindent 8 }}
      message: the Shardgate webhook may change only the amount of shardgate.dev/gpu-memory-mib, and its holds
{{- end }}
