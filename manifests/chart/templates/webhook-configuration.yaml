{{- if include "shardgate.webhook" . }}
{{- if ne (empty .Values.webhook.tls.secretName) (empty .Values.webhook.tls.caBundle) }}
{{- fail "webhook.tls.secretName and webhook.tls.caBundle go together; set both or neither" }}
{{- end }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  {{- include "shardgate.registrationMetadata" . | nindent 2 }}
webhooks:
  {{- include "shardgate.podWebhooks" (dict "root" . "validating" false) | trim | nindent 2 }}
{{- end }}
