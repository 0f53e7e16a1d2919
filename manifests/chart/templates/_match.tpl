{{/* CEL for the webhook's matchConditions. It follows the configuration's `admission` section. */}}

{{/* Returns a regular expression that matches every resource name that makes an accelerator pod. */}}
{{- define "shardgate.resources" -}}
{{- $bases := list }}
{{- range include "shardgate.vendors" . | fromYamlArray }}{{ $bases = append $bases .resource }}{{ end }}
{{- $others := list "(nvidia.com/mig|huawei.com/vnpu)-[^/]*" }}
{{- range prepend (.overrides | default list) . }}
{{- $bases = concat $bases (keys ((.runtimeClass).map | default dict) | sortAlpha) }}
{{- $others = concat $others (keys (.rewrite | default dict) | sortAlpha) }}
{{- end }}
{{- printf "^((%s)(.[^/]*|[0-9]*)|%s)$" (uniq $bases | join "|") (uniq $others | join "|") | replace "." "[.]" }}
{{- end }}

{{- define "shardgate.isAcceleratorPod" -}}
[object.spec.?containers.orValue([]), object.spec.?initContainers.orValue([])].exists(list,
  dyn(list) != null && list.exists(c,
    [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(asked,
      asked.exists(name, name.contains('/') && asked[name] != '0' &&
        name.matches('{{ include "shardgate.resources" . }}'))))) ||
object.metadata.?annotations.orValue({}).exists(key, key in [
  'gpustack.ai/devices', 'nvidia.com/devices', 'amd.com/devices', 'huawei.com/devices', 'cambricon.com/devices',
  'hygon.com/devices', 'iluvatar.ai/devices', 'metax-tech.com/devices', 'mthreads.com/devices', 'alibabacloud.com/devices'])
{{- end }}

{{/* Returns CEL that is true if the setting `key` is `value` in the request's namespace. */}}
{{- define "shardgate.holdsHere" -}}
{{- $base := get .admission .key | default .default }}
{{- $result := eq (lower $base) (lower .value) | toString }}
{{- range reverse (.admission.overrides | default list) }}
{{- $here := eq (get . $.key | default $base | lower) (lower $.value) | toString }}
{{- if ne $here $result }}
{{- $globs := join "|" .namespaces | replace "*" ".*" | replace "?" "." }}
{{- $result = printf "request.namespace.matches('^(%s)$') ? %s : %s" $globs $here $result }}
{{- end }}
{{- end }}
{{- $result }}
{{- end }}
