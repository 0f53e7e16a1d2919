{{/* The plugin's and the webhook's pods share these templates. Each takes a list of the root and the component's name. */}}

{{- define "shardgate.podMetadata" -}}
{{- $root := first . }}
{{- $half := get $root.Values (last .) }}
{{- $selector := include "shardgate.selector" (last .) | fromYaml -}}
labels:
  {{- merge $selector $half.podLabels $root.Values.commonLabels | toYaml | nindent 2 }}
{{- with $half.podAnnotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "shardgate.podSpec" -}}
{{- $root := first . -}}
serviceAccountName: shardgate-{{ last . }}
{{- with (get $root.Values (last .)).priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
enableServiceLinks: false
nodeSelector:
  {{- toYaml (get $root.Values (last .)).nodeSelector | nindent 2 }}
{{- include "shardgate.pullSecrets" $root }}
{{- end }}

{{- define "shardgate.serviceAccount" -}}
{{- $root := first . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: shardgate-{{ last . }}
  namespace: {{ $root.Release.Namespace }}
  labels:
    {{- include "shardgate.labels" $root | nindent 4 }}
  {{- with (get $root.Values (last .)).serviceAccount.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{/* The remaining templates need no component name. */}}

{{- define "shardgate.pullSecrets" -}}
{{- /* Charts differ in whether the global list holds names or objects. */}}
{{- $secrets := list }}
{{- range concat .Values.global.imagePullSecrets .Values.image.pullSecrets }}
{{- $secrets = append $secrets (kindIs "string" . | ternary (dict "name" .) .) }}
{{- end }}
{{- with uniq $secrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* An image's name under global.imageRegistry, if that is set. Takes a list of the root and the name. */}}
{{- define "shardgate.mirrored" -}}
{{- $name := last . }}
{{- with (first .).Values.global.imageRegistry }}
{{- $prefix := printf "%s/" (trimSuffix "/" .) }}
{{- if not (hasPrefix $prefix $name) }}
{{- /* Like a container runtime, treat a first part with a dot or a port as the registry. */}}
{{- $name = print $prefix (regexReplaceAll "^([^/]*[.:][^/]*|localhost)/" $name "") }}
{{- end }}
{{- end }}
{{- $name }}
{{- end }}

{{- define "shardgate.image" -}}
{{- $image := .Values.image }}
{{- $repository := include "shardgate.mirrored" (list . $image.repository) }}
{{- $reference := printf "%s:%s" $repository ($image.tag | default .Chart.AppVersion | toString) }}
{{- with $image.digest }}{{ $reference = printf "%s@%s" $reference . }}{{ end -}}
image: {{ quote $reference }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{/* No user is set, so the pod runs as the image's user or as one that the platform assigns. */}}
{{- define "shardgate.confined" -}}
{{- $confined := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- mergeOverwrite $confined .Values.webhook.podSecurityContext | toYaml }}
{{- end }}

{{- define "shardgate.probes" -}}
readinessProbe:
  httpGet: {path: /readyz, port: ops}
  periodSeconds: 2
livenessProbe:
  httpGet: {path: /healthz, port: ops}
  timeoutSeconds: 5
{{- end }}
