{{/* Object names are fixed, because two installations would offer each device twice. */}}

{{- define "shardgate.labels" -}}
{{- $ours := dict "app.kubernetes.io/name" "shardgate" "app.kubernetes.io/version" .Chart.AppVersion }}
{{- merge $ours (omit .Values.commonLabels "app.kubernetes.io/component") | toYaml }}
{{- end }}

{{- define "shardgate.selector" -}}
app.kubernetes.io/name: shardgate
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/*
Adds to the values each default that they lack, since `helm upgrade --reuse-values` knows only the defaults of the
chart that was installed. Takes a list of the values and the defaults. A user may have removed the skipped keys by null.
*/}}
{{- define "shardgate.addDefaults" -}}
{{- $values := first . }}
{{- range $key, $default := omit (last .) "config" "nodeSelector" "tolerations" "resources" "privileged" }}
{{- if kindIs "invalid" (index $values $key) }}{{ $_ := set $values $key $default }}
{{- else if kindIs "map" $default }}{{ include "shardgate.addDefaults" (list (index $values $key) $default) }}
{{- end }}
{{- end }}
{{- end }}

{{/*
Returns a JSON list of the components (plugin, webhook) that are switched on. Every file asks this before it reads a
value, so the defaults are added here.
*/}}
{{- define "shardgate.halves" -}}
{{- include "shardgate.addDefaults" (list .Values (.Files.Get "files/generated.json" | fromJson).defaults) }}
{{- $halves := list }}
{{- if .Values.enabled }}
{{- range list "plugin" "webhook" }}{{ if (get $.Values .).enabled }}{{ $halves = append $halves . }}{{ end }}{{ end }}
{{- if not $halves }}{{ fail "webhook.enabled and plugin.enabled are both false; switch one on" }}{{ end }}
{{- end }}
{{- toJson $halves }}
{{- end }}

{{/* Each of these returns a non-empty string if its component is switched on. */}}
{{- define "shardgate.plugin" }}{{ if include "shardgate.halves" . | fromJsonArray | has "plugin" }}true{{ end }}{{ end }}
{{- define "shardgate.webhook" }}{{ if include "shardgate.halves" . | fromJsonArray | has "webhook" }}true{{ end }}{{ end }}

{{/* Names the Secret of an externally renewed certificate. It is empty if the webhook issues its own. */}}
{{- define "shardgate.tlsSecret" -}}
{{- .Values.webhook.tls.certManager | ternary "shardgate-webhook-issued" .Values.webhook.tls.secretName }}
{{- end }}

{{/* The metadata of the mutating and the validating webhook configuration. */}}
{{- define "shardgate.registrationMetadata" -}}
name: shardgate
labels:
  {{- include "shardgate.labels" . | nindent 2 }}
{{- /* Without this, AKS edits the namespace selector, and the next server-side apply conflicts. */}}
{{- $annotations := dict "admissions.enforcer/disabled" "true" }}
{{- if .Values.webhook.tls.certManager }}
{{- $_ := set $annotations "cert-manager.io/inject-ca-from" (printf "%s/shardgate-webhook" .Release.Namespace) }}
{{- end }}
annotations:
  {{- mergeOverwrite $annotations .Values.webhook.configurationAnnotations | toYaml | nindent 2 }}
{{- end }}

{{/* How the API server calls the webhook. Takes a list of the root and the path. */}}
{{- define "shardgate.clientConfig" -}}
service: {name: shardgate-webhook, namespace: {{ (first .).Release.Namespace | quote }}, path: {{ last . }}}
{{- with (first .).Values.webhook.tls.caBundle }}
caBundle: {{ b64enc . }}
{{- end }}
{{- end }}
