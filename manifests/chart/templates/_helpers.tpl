{{/* Names are fixed: two installations would offer each device twice. */}}

{{- define "shardgate.labels" -}}
app.kubernetes.io/name: shardgate
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "shardgate.selector" -}}
app.kubernetes.io/name: shardgate
app.kubernetes.io/component: {{ . }}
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

{{/* A regular expression for every name in an accelerator's resource family. */}}
{{- define "shardgate.families" -}}
{{- $bases := list "nvidia.com/gpu" "amd.com/gpu" "huawei.com/npu" "cambricon.com/mlu" "hygon.com/dcu" "iluvatar.com/gpu" "metax-tech.com/gpu" "mthreads.com/gpu" "alibabacloud.com/ppu" }}
{{- $classes := ((.Values.config).admission).runtimeClass | default dict }}
{{- $bases = concat $bases (keys ($classes.map | default dict) | sortAlpha) | uniq }}
{{- printf "^((%s)([.].*|[0-9]*)|(nvidia[.]com/mig|huawei[.]com/vnpu)-.*)$" (join "|" $bases | replace "." "[.]") }}
{{- end }}
