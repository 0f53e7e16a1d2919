{{/* Each vendor's plain resource name, as YAML. */}}
{{- define "shardgate.vendors" -}}
- {vendor: nvidia, resource: nvidia.com/gpu}
- {vendor: amd, resource: amd.com/gpu}
- {vendor: ascend, resource: huawei.com/npu}
- {vendor: cambricon, resource: cambricon.com/mlu}
- {vendor: hygon, resource: hygon.com/dcu}
- {vendor: iluvatar, resource: iluvatar.com/gpu}
- {vendor: metax, resource: metax-tech.com/gpu}
- {vendor: mthreads, resource: mthreads.com/gpu}
- {vendor: thead, resource: alibabacloud.com/ppu}
{{- end }}

{{/* The configuration file. A preset's rules come last, so the user's own match first. */}}
{{- define "shardgate.config" -}}
{{- $config := .Values.config | default dict | deepCopy }}
{{- with .Values.preset }}
{{- $rules := list (dict "match" (dict "vendor" "nvidia" "mig" true) "mode" "partitioned" "naming" "vendor") }}
{{- if eq . "whole" }}
{{- $rules = append $rules (dict "mode" "whole") }}
{{- else }}
{{- range include "shardgate.vendors" $ | fromYamlArray }}
{{- $rules = append $rules (dict "match" (dict "vendor" .vendor) "mode" "shared" "shards" 10 "resource" .resource) }}
{{- end }}
{{- end }}
{{- $_ := set $config "devices" (concat ($config.devices | default list) $rules) }}
{{- end }}
{{- toYaml $config }}
{{- end }}
