apiVersion: v1
kind: ConfigMap
metadata:
  name: shardgate
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
data:
  config.yaml: |
    {{- toYaml .Values.config | nindent 4 }}
  {{- with .Values.plugin.inventory }}
  inventory.json: |
    {{- toPrettyJson . | nindent 4 }}
  {{- end }}
