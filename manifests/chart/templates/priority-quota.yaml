{{- $classes := list }}
{{- range include "shardgate.halves" . | fromJsonArray }}
{{- $class := (get $.Values .).priorityClassName }}
{{- if hasPrefix "system-" $class }}{{ $classes = append $classes $class }}{{ end }}
{{- end }}
{{- if and $classes .Values.priorityQuota }}
# GKE admits a pod of a critical class only where a quota names that class. This one limits nothing.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: shardgate-critical-pods
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: {{ uniq $classes | toJson }}}
{{- end }}
