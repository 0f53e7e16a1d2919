{{/* CEL for the webhook's matchConditions. It follows what `shardgate.admission` returns. */}}

{{/* Returns a regular expression that matches every resource name that makes an accelerator pod. */}}
{{- define "shardgate.resources" -}}
{{- $bases := .names.resources }}
{{- $others := .names.otherResourcePatterns }}
{{- if has "hami" (.dialects | default list | toStrings | toJson | lower | fromJsonArray) }}
{{- $others = concat $others .names.hamiResourcePatterns }}
{{- end }}
{{- range prepend (.overrides | default list) . }}
{{- $bases = concat $bases (keys ((.runtimeClass).map | default dict) | sortAlpha) }}
{{- $others = concat $others (keys (.rewrite | default dict) | sortAlpha) }}
{{- end }}
{{- printf "^((%s)(.[^/]*|[0-9]*)|%s)$" (uniq $bases | join "|") (uniq $others | join "|" | replace "*" "[^/]*") | replace "." "[.]" }}
{{- end }}

{{- define "shardgate.isAcceleratorPod" -}}
[object.spec.?containers.orValue([]), object.spec.?initContainers.orValue([])].exists(list,
  dyn(list) != null && list.exists(c,
    [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(asked,
      asked.exists(name, name.contains('/') && asked[name] != '0' &&
        name.matches('{{ include "shardgate.resources" . }}'))))) ||
{{ include "shardgate.namesTemplate" "shardgate-" }} ||
object.metadata.?annotations.orValue({}).exists(key, key in {{ toJson .names.pickAnnotations }})
{{- end }}

{{/* Returns CEL that is true if a container names a vendor's RuntimeClass, variable, annotation or mount, and is no
node agent. */}}
{{- define "shardgate.namesRuntime" -}}
{{- $access := .names.deviceAccess }}
{{- /* The GPU Operator also makes classes such as nvidia-cdi. */}}
{{- $classes := append .names.runtimeClasses "nvidia-.*" }}
{{- range prepend (.overrides | default list) . }}
{{- range append (values ((.runtimeClass).map | default dict) | sortAlpha) (.runtimeClass).fallback | compact }}
{{- $classes = append $classes (toString . | replace "." "[.]") }}
{{- end }}
{{- end -}}
[object.spec.?containers.orValue([]), object.spec.?initContainers.orValue([]), object.spec.?ephemeralContainers.orValue([])].exists(list,
  dyn(list) != null && list.exists(c, (
    object.spec.?runtimeClassName.orValue('').matches('^({{ uniq $classes | join "|" }})$') ||
    object.metadata.?annotations.orValue({}).exists(key, {{ include "shardgate.isDeviceAnnotation" . }}) ||
    c.?env.orValue([]).exists(e, (e.?name.orValue('') in {{ toJson $access.variables }} ||
      e.?name.orValue('').matches('^({{ join "|" $access.variablePrefixes }})')) &&
      (has(e.valueFrom) || !(e.?value.orValue('') in ['', 'void']))) ||
    c.?volumeMounts.orValue([]).exists(m, m.?mountPath.orValue('').matches('{{ range $index, $path := $access.mounts }}{{ if $index }}|{{ end }}{{ base $path }}{{ end }}'))) &&
    !c.?securityContext.?privileged.orValue(false) &&
    !object.spec.?volumes.orValue([]).exists(v, v.?hostPath.?path.orValue('').matches(
      '^({{ join "|" .names.kubeletRoots }})(/({{ join "|" .names.kubeletSocketDirectories }})(/.*)?|/)?$') &&
      c.?volumeMounts.orValue([]).exists(m, m.?name == v.?name))))
{{- end }}

{{/* Returns CEL that is true if a runtime reads devices from the annotation `key`. */}}
{{- define "shardgate.isDeviceAnnotation" -}}
key.matches('^({{ join "|" .names.deviceAccess.annotations | replace "." "[.]" }})(/|$)')
{{- end }}

{{/* Returns CEL that is true if the pod names a ResourceClaimTemplate that starts with this text. */}}
{{- define "shardgate.namesTemplate" -}}
object.spec.?resourceClaims.orValue([]).exists(claim,
  has(claim.resourceClaimTemplateName) && claim.resourceClaimTemplateName.startsWith('{{ . }}'))
{{- end }}

{{/* Returns CEL that is true if the setting `key` is `value` in the request's namespace. It goes by the name alone,
unless `seesLabels` says that the CEL may read `namespaceObject`. */}}
{{- define "shardgate.holdsHere" -}}
{{- /* YAML reads the value `off` as false, which `default` would replace. */}}
{{- $base := kindIs "invalid" (index .admission .key) | ternary .default (index .admission .key) }}
{{- $result := eq (toString $base | trim | lower) (lower .value) | toString }}
{{- range reverse (.admission.overrides | default list) }}
{{- $here := eq (kindIs "invalid" (index . $.key) | ternary $base (index . $.key) | toString | trim | lower) (lower $.value) | toString }}
{{- if and (ne $here $result) (or $.seesLabels (not .namespaceSelector)) }}
{{- $tests := include "shardgate.labelTests" (.namespaceSelector | default dict) | fromJsonArray }}
{{- with .namespaces }}{{ $tests = append $tests (include "shardgate.isNamed" .) }}{{ end }}
{{- $result = printf "%s ? %s : %s" (join " && " $tests | default "true") $here $result }}
{{- end }}
{{- end }}
{{- $result }}
{{- end }}

{{/* Returns a JSON list with CEL for each term of a selector of namespaces. */}}
{{- define "shardgate.labelTests" -}}
{{- $tests := list }}
{{- range include "shardgate.terms" . | fromJsonArray }}
{{- $label := printf "namespaceObject.metadata.?labels[?%s]" (toJson .key) }}
{{- $test := printf "%s.hasValue()" $label }}
{{- if hasSuffix "In" .operator }}{{ $test = printf "%s && %s.value() in %s" $test $label (toJson .values) }}{{ end }}
{{- $tests = append $tests (printf "%s(%s)" (contains "Not" .operator | ternary "!" "") $test) }}
{{- end }}
{{- toJson $tests }}
{{- end }}

{{/* Returns an override's selector as a JSON list of the API server's `matchExpressions`. */}}
{{- define "shardgate.terms" -}}
{{- $terms := list }}
{{- range $key, $value := .matchLabels }}
{{- $terms = append $terms (dict "key" $key "operator" "In" "values" (list (toString $value))) }}
{{- end }}
{{- range .matchExpressions }}
{{- $operator := get (dict "in" "In" "notin" "NotIn" "exists" "Exists" "doesnotexist" "DoesNotExist") (trim .operator | lower) }}
{{- $terms = append $terms (dict "key" (toString .key) "operator" $operator "values" (.values | default list | toStrings)) }}
{{- end }}
{{- toJson $terms }}
{{- end }}

{{/* Returns CEL that is true if the request's namespace matches one of these globs. */}}
{{- define "shardgate.isNamed" -}}
request.namespace.matches('^({{ join "|" . | replace "*" ".*" | replace "?" "." }})$')
{{- end }}
