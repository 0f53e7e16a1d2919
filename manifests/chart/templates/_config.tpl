{{/* The configuration file, and what the other templates must know of it. */}}

{{- define "shardgate.config" -}}
{{- $config := .Values.config | default dict | deepCopy }}
{{- with include "shardgate.preset" . }}{{ $_ := set $config "preset" . }}{{ end }}
{{- $names := include "shardgate.names" . | fromJson }}
{{- $library := printf "%s/libvgpu.so" .Values.plugin.hamiCore.directory | clean }}
{{- if and (eq (include "shardgate.preset" .) "dynamic") (ne $library $names.hamiLibrary) }}
{{- /* The preset's own rule would look for HAMi-core in the usual place. */}}
{{- $rule := dict "match" (dict "vendor" "nvidia" "mig" false) "mode" "dynamic" "shards" $names.presetHolders "enforcer" (dict "library" $library) }}
{{- $_ := set $config "devices" (append ($config.devices | default list) $rule) }}
{{- end }}
{{- toYaml $config }}
{{- end }}

{{/* The value `preset` is short for `config.preset`. */}}
{{- define "shardgate.preset" -}}
{{- $inConfig := (.Values.config).preset | default "" | trim | lower }}
{{- if and .Values.preset $inConfig (ne .Values.preset $inConfig) }}{{ fail "preset and config.preset differ; remove one" }}{{ end }}
{{- .Values.preset | default $inConfig }}
{{- end }}

{{/* Returns as JSON the tables of vendors and names, which `make manifests` generates from the source. */}}
{{- define "shardgate.names" -}}
{{- (.Files.Get "files/generated.json" | fromJson).names | toJson }}
{{- end }}

{{/* Returns as JSON the `admission` section, with the preset's dialects, and with those tables under `names`. */}}
{{- define "shardgate.admission" -}}
{{- $admission := (.Values.config).admission | default dict | deepCopy }}
{{- $names := include "shardgate.names" . | fromJson }}
{{- if kindIs "invalid" $admission.dialects }}
{{- $_ := set $admission "dialects" (get $names.presetDialects (include "shardgate.preset" .)) }}
{{- end }}
{{- set $admission "names" $names | toJson }}
{{- end }}

{{/* Returns as JSON the names of our own namespace and of the exempt ones. */}}
{{- define "shardgate.exempt" -}}
{{- prepend (((.Values.config).admission).exemptNamespaces | default list) .Release.Namespace | toStrings | uniq | toJson }}
{{- end }}

{{/* Returns a non-empty string if some namespace has a `reclaimIdle` other than `never`. */}}
{{- define "shardgate.reclaims" -}}
{{- $admission := (.Values.config).admission | default dict }}
{{- range prepend ($admission.overrides | default list) $admission }}
{{- if ne (.reclaimIdle | default "never" | trim | lower) "never" }}true{{ end }}
{{- end }}
{{- end }}

{{/* Returns a non-empty string if the planner may have to evict. */}}
{{- define "shardgate.evicts" -}}
{{- if or (ne (toString ((.Values.config).admission).preemption) "false") (include "shardgate.reclaims" .) }}true{{ end }}
{{- end }}

{{/* Returns a non-empty string if some rule has `mode: scheduled`. */}}
{{- define "shardgate.scheduled" -}}
{{- range (.Values.config).devices }}{{ if eq (lower (.mode | default "")) "scheduled" }}true{{ end }}{{ end }}
{{- end }}
