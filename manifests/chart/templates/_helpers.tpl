{{/*
Object names are fixed, because two installations would offer each device twice.

`helm upgrade --reuse-values` keeps the defaults of the chart that was installed. So a template
must give each value that 0.1.0 lacked its default again.
*/}}

{{- define "shardgate.labels" -}}
{{- $ours := dict "app.kubernetes.io/name" "shardgate" "app.kubernetes.io/version" .Chart.AppVersion }}
{{- merge $ours (omit (.Values.commonLabels | default dict) "app.kubernetes.io/component") | toYaml }}
{{- end }}

{{- define "shardgate.selector" -}}
app.kubernetes.io/name: shardgate
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Returns a JSON list of the components (plugin, webhook) that are switched on. */}}
{{- define "shardgate.halves" -}}
{{- $halves := list }}
{{- if dig "enabled" true .Values.AsMap }}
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
  {{- mergeOverwrite $annotations (.Values.webhook.configurationAnnotations | default dict) | toYaml | nindent 2 }}
{{- end }}

{{/* How the API server calls the webhook. Takes a list of the root and the path. */}}
{{- define "shardgate.clientConfig" -}}
service: {name: shardgate-webhook, namespace: {{ (first .).Release.Namespace | quote }}, path: {{ last . }}}
{{- with (first .).Values.webhook.tls.caBundle }}
caBundle: {{ b64enc . }}
{{- end }}
{{- end }}

{{/* Returns a non-empty string if some rule has `mode: scheduled`. */}}
{{- define "shardgate.scheduled" -}}
{{- range (.Values.config).devices }}{{ if eq (lower (.mode | default "")) "scheduled" }}true{{ end }}{{ end }}
{{- end }}

{{/* This CEL is true if the old and new metadata differ only in labels and in the given annotations. */}}
{{- define "shardgate.sameMetadata" -}}
['finalizers', 'ownerReferences'].all(key, variables.new.metadata[?key] == variables.old.metadata[?key]) &&
[variables.new, variables.old].all(it, it.metadata.?annotations.orValue({}).all(key, key in {{ toJson . }} ||
  variables.new.metadata.?annotations[?key] == variables.old.metadata.?annotations[?key]))
{{- end }}
