{{- range include "shardgate.halves" . | fromJsonArray }}
{{- $policy := $.Values.networkPolicy }}
{{- if $policy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shardgate-{{ . }}
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "shardgate.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "shardgate.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    {{- if eq . "webhook" }}
    - ports: [{port: https}]
      from: {{ $policy.webhookFrom | toJson }}
    {{- end }}
    # This is for scrapers. `kubectl shardgate` uses a port-forward, which no policy sees.
    - ports: [{port: ops}]
      from: {{ $policy.opsFrom | toJson }}
  # The plugin and the webhook call only the API server, by IP address, so they need no DNS.
  egress:
    - ports:
        {{- range $policy.apiServerPorts }}
        - {port: {{ int . }}}
        {{- end }}
{{- end }}
{{- end }}
