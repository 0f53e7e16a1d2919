{{/* Names are fixed: two installations would offer each device twice. */}}

{{- define "shardgate.labels" -}}
app.kubernetes.io/name: shardgate
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "shardgate.selector" -}}
app.kubernetes.io/name: shardgate
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* A JSON list of the halves that are switched on. */}}
{{- define "shardgate.halves" -}}
{{- $halves := list }}
{{- range list "plugin" "webhook" }}{{ if (get $.Values .).enabled }}{{ $halves = append $halves . }}{{ end }}{{ end }}
{{- if not $halves }}{{ fail "webhook.enabled and plugin.enabled are both false; switch one on" }}{{ end }}
{{- toJson $halves }}
{{- end }}

{{- define "shardgate.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "shardgate.probes" -}}
readinessProbe:
  httpGet: {path: /readyz, port: ops}
  periodSeconds: 2
livenessProbe:
  httpGet: {path: /healthz, port: ops}
  timeoutSeconds: 5
{{- end }}

{{/* The Secret of a certificate that someone else renews; empty if the webhook issues its own. */}}
{{- define "shardgate.tlsSecret" -}}
{{- .Values.webhook.tls.certManager | ternary "shardgate-webhook-issued" .Values.webhook.tls.secretName }}
{{- end }}

{{/* Not empty if some rule has `mode: scheduled`. */}}
{{- define "shardgate.scheduled" -}}
{{- range (.Values.config).devices }}{{ if eq (lower (.mode | default "")) "scheduled" }}true{{ end }}{{ end }}
{{- end }}

{{/* CEL: `variables.new` and `variables.old` differ in no metadata but these annotations, and labels. */}}
{{- define "shardgate.sameMetadata" -}}
['finalizers', 'ownerReferences'].all(key, variables.new.metadata[?key] == variables.old.metadata[?key]) &&
[variables.new, variables.old].all(it, it.metadata.?annotations.orValue({}).all(key, key in {{ toJson . }} ||
  variables.new.metadata.?annotations[?key] == variables.old.metadata.?annotations[?key]))
{{- end }}
