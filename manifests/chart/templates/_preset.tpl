{{/* Each vendor's plain resource name, and whether we know an enforcer for its slices, as YAML. */}}
{{- define "shardgate.vendors" -}}
- {vendor: nvidia, resource: nvidia.com/gpu, slices: true}
- {vendor: amd, resource: amd.com/gpu, slices: true}
- {vendor: ascend, resource: huawei.com/npu, slices: true}
- {vendor: cambricon, resource: cambricon.com/mlu}
- {vendor: hygon, resource: hygon.com/dcu}
- {vendor: iluvatar, resource: iluvatar.com/gpu, slices: true}
- {vendor: metax, resource: metax-tech.com/gpu}
- {vendor: mthreads, resource: mthreads.com/gpu}
- {vendor: thead, resource: alibabacloud.com/ppu}
{{- end }}

{{/* The values of plugin.hamiCore with their defaults, as JSON. */}}
{{- define "shardgate.hamiCore" -}}
{{- $given := .Values.plugin.hamiCore | default dict }}
{{- $enabled := kindIs "bool" $given.enabled | ternary $given.enabled (eq (.Values.preset | default "") "dynamic") }}
{{- $image := $given.image | default "projecthami/hamicore:v2.10.0" }}
{{- dict "enabled" $enabled "image" $image "directory" ($given.directory | default "/usr/local/vgpu" | clean) | toJson }}
{{- end }}

{{/* The configuration file. A preset's rules come last, so the user's own match first. */}}
{{- define "shardgate.config" -}}
{{- $config := .Values.config | default dict | deepCopy }}
{{- with .Values.preset }}
{{- $rules := list (dict "match" (dict "vendor" "nvidia" "mig" true) "mode" "partitioned" "naming" "vendor") }}
{{- if eq . "whole" }}
{{- $rules = append $rules (dict "mode" "whole") }}
{{- else if eq . "dynamic" }}
{{- range include "shardgate.vendors" $ | fromYamlArray }}
{{- $rule := .slices | default false | ternary (dict "mode" "dynamic" "shards" 20) (dict "mode" "whole") }}
{{- if eq .vendor "nvidia" }}
{{- $_ := set $rule "enforcer" (dict "library" (printf "%s/libvgpu.so" (include "shardgate.hamiCore" $ | fromJson).directory)) }}
{{- end }}
{{- $rules = append $rules (set $rule "match" (dict "vendor" .vendor)) }}
{{- end }}
{{- $admission := $config.admission | default dict }}
{{- if not (hasKey $admission "dialects") }}{{ $_ := set $admission "dialects" (list "hami") }}{{ end }}
{{- $_ := set $config "admission" $admission }}
{{- else }}
{{- range include "shardgate.vendors" $ | fromYamlArray }}
{{- $rules = append $rules (dict "match" (dict "vendor" .vendor) "mode" "shared" "shards" 10 "resource" .resource) }}
{{- end }}
{{- end }}
{{- $_ := set $config "devices" (concat ($config.devices | default list) $rules) }}
{{- end }}
{{- toYaml $config }}
{{- end }}
