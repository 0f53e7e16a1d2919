{{/*
Returns a JSON list of the entries that send pods to the webhook. Each has a name, a failure policy, CEL for the kind of
pod, and perhaps CEL for the namespace's name and a selector for its labels.

Only accelerator pods under `mode: enforce` may be refused while the webhook is down.
*/}}
{{- define "shardgate.reach" -}}
{{- $accelerated := include "shardgate.isAcceleratorPod" . }}
{{- $audited := include "shardgate.holdsHere" (dict "admission" . "key" "mode" "default" "enforce" "value" "audit") }}
{{- $guarded := include "shardgate.holdsHere" (dict "admission" . "key" "visibilityGuard" "default" "acceleratorPods" "value" "allPods") }}
{{- $entries := list }}
{{- if has $audited (list "true" "false") }}
{{- $entries = list (dict "name" "pods" "policy" (eq $audited "true" | ternary "Ignore" "Fail") "pod" $accelerated) }}
{{- else }}
{{- $entries = list
  (dict "name" "pods" "policy" "Fail" "pod" $accelerated "namespace" (printf "!(%s)" $audited))
  (dict "name" "audited-pods" "policy" "Ignore" "pod" $accelerated "namespace" $audited) }}
{{- end }}
{{- $others := dict "name" "other-pods" "policy" "Ignore" "pod" (printf "!(%s)" $accelerated) }}
{{- if ne $guarded "false" }}{{ $entries = append $entries (merge (dict "namespace" $guarded) $others) }}{{ end }}

{{- /* A match condition cannot read a namespace's labels. So an override with a selector gets entries of its own where
it is stricter than the entries above, and none where it is more lenient. */}}
{{- range $index, $override := .overrides }}
{{- if .namespaceSelector }}
{{- $where := dict "selector" .namespaceSelector }}
{{- with .namespaces }}{{ $_ := set $where "namespace" (include "shardgate.isNamed" .) }}{{ end }}
{{- if and (ne $audited "false") (ne (.mode | default $.mode | toString | trim | lower) "audit") }}
{{- $entries = append $entries (merge (dict "name" (printf "pods-%d" $index) "policy" "Fail" "pod" $accelerated) $where) }}
{{- end }}
{{- if and (ne $guarded "true") (eq (.visibilityGuard | default $.visibilityGuard | toString | trim | lower) "allpods") }}
{{- $entries = append $entries (merge (dict "name" (printf "other-pods-%d" $index)) $where $others) }}
{{- end }}
{{- end }}
{{- end }}

{{- /* A hand-written template may be for our devices, or for another driver's. This entry comes first, so that the
others see the copy that it makes. While the webhook is down, a policy refuses the claim instead. */}}
{{- $claiming := printf "%s &&\n!(%s)" (include "shardgate.namesTemplate" "") $accelerated }}
{{- $entries = prepend $entries (dict "name" "claiming-pods" "policy" "Ignore" "pod" $claiming "onlyMutates" true) }}
{{- toJson $entries }}
{{- end }}

{{/* The selector of the namespaces that admission covers. */}}
{{- define "shardgate.namespaces" -}}
{{- $exempt := prepend (((.Values.config).admission).exemptNamespaces | default list) .Release.Namespace | toStrings | uniq }}
{{- $selector := .Values.webhook.namespaceSelector | default dict | deepCopy }}
{{- $terms := append ($selector.matchExpressions | default list) (dict "key" "kubernetes.io/metadata.name" "operator" "NotIn" "values" $exempt) }}
{{- set $selector "matchExpressions" $terms | toYaml }}
{{- end }}

{{/* The entries for pods of either webhook configuration. Takes a dict of root, validating, and perhaps failsOpen. */}}
{{- define "shardgate.podWebhooks" -}}
{{- $root := .root }}
{{- $admission := (include "shardgate.config" $root | fromYaml).admission | default dict }}
{{- range include "shardgate.reach" $admission | fromJsonArray }}
{{- if not (and .onlyMutates $.validating) }}
{{- $selector := include "shardgate.namespaces" $root | fromYaml }}
{{- $_ := set $selector "matchExpressions" (concat $selector.matchExpressions (include "shardgate.terms" (.selector | default dict) | fromJsonArray)) }}
- name: {{ .name }}.shardgate.dev
  admissionReviewVersions: [v1]
  failurePolicy: {{ $.failsOpen | default false | ternary "Ignore" .policy }}
  timeoutSeconds: {{ $root.Values.webhook.timeoutSeconds }}
  # Warnings about a controller's pod become Events, and a valid pod gets its claims' templates.
  sideEffects: NoneOnDryRun
  {{- if not $.validating }}
  reinvocationPolicy: IfNeeded
  {{- end }}
  clientConfig:
    {{- include "shardgate.clientConfig" (list $root ($.validating | ternary "/validate" "/mutate")) | nindent 4 }}
  rules:
    - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE{{ if $.validating }}, UPDATE{{ end }}], scope: Namespaced}
    - {apiGroups: [""], apiVersions: [v1], resources: [pods/ephemeralcontainers], operations: [UPDATE], scope: Namespaced}
  namespaceSelector:
    {{- toYaml $selector | nindent 4 }}
  matchConditions:
    - name: not-a-mirror-pod
      expression: "!('kubernetes.io/config.mirror' in object.metadata.?annotations.orValue({}))"
    {{- if $.validating }}
    # No other update reaches the webhook, so none can be blocked while it is down.
    - name: could-add-a-device
      expression: |-
        request.operation == 'CREATE' || request.?subResource.orValue('') != '' ||
        object.metadata.?annotations.orValue({}).exists(key, key.matches('^(nvidia[.])?cdi[.]k8s[.]io(/|$)') &&
          object.metadata.?annotations[?key] != oldObject.metadata.?annotations[?key])
    {{- end }}
    {{- with .namespace }}
    - name: namespace
      expression: {{ quote . }}
    {{- end }}
    - name: kind-of-pod
      expression: |-
        {{- .pod | nindent 8 }}
{{- end }}
{{- end }}
{{- end }}

{{/* Returns a non-empty string while replicas of 0.1.0 may get the calls. They cannot validate, and publish no CA for it. */}}
{{- define "shardgate.validationFailsOpen" -}}
{{- $api := "admissionregistration.k8s.io/v1" }}
{{- if .Values.webhook.validationFailsOpen }}true
{{- else if and .Release.IsUpgrade (lookup $api "MutatingWebhookConfiguration" "" "shardgate") (not (lookup $api "ValidatingWebhookConfiguration" "" "shardgate")) }}true
{{- end }}
{{- end }}
