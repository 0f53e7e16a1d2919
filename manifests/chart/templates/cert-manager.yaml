{{- if and (include "shardgate.webhook" .) .Values.webhook.tls.certManager }}
{{- $chain := list
  (dict "name" "shardgate-ca" "issuer" "shardgate-root" "by" (dict "selfSigned" dict))
  (dict "name" "shardgate-webhook" "issuer" "shardgate-ca" "by" (dict "ca" (dict "secretName" "shardgate-ca-issued"))) }}
{{- range $chain }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: {{ .issuer }}
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "shardgate.labels" $ | nindent 4 }}
spec:
  {{- toYaml .by | nindent 2 }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ .name }}
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "shardgate.labels" $ | nindent 4 }}
spec:
  secretName: {{ .name }}-issued
  issuerRef: {name: {{ .issuer }}}
  {{- if .by.ca }}
  dnsNames: [shardgate-webhook.{{ $.Release.Namespace }}.svc]
  {{- else }}
  isCA: true
  commonName: Shardgate webhook CA
  duration: 43800h
  # Serving certificates that the old CA signed must stay valid under the renewed one.
  privateKey: {rotationPolicy: Never}
  {{- end }}
{{- end }}
{{- end }}
