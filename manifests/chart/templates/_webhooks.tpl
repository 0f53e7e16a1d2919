{{/*
Each template here that ends in Entries returns a JSON list of the entries that send pods to the webhook. An entry has a
name and a failure policy, and perhaps CEL for the kind of pod, CEL for the namespace's name, and a selector for its labels.

The API server converts the pod anew for each entry that has CEL, which takes longer than our answer. So mutation has one
entry that takes every pod and fails open. Validation picks out the pods that could reach a device, and fails closed.
*/}}
{{- define "shardgate.mutatingEntries" -}}
{{- $entry := dict "name" "pods" "policy" "Ignore" }}
{{- $guards := list }}
{{- range prepend (.overrides | default list) . }}{{ $guards = append $guards (include "shardgate.guardsAll" (list . $)) }}{{ end }}
{{- if not (compact $guards) }}
{{- /* A hand-written template may be for our devices, or for another driver's. */}}
{{- $_ := set $entry "pod" (printf "%s ||\n%s" (include "shardgate.isAcceleratorPod" .) (include "shardgate.namesTemplate" "")) }}
{{- end }}
{{- list $entry | toJson }}
{{- end }}

{{/* Returns a non-empty string if every pod is guarded. Takes a list of an override, or the base, and the base. */}}
{{- define "shardgate.guardsAll" -}}
{{- $guard := "allPods" }}
{{- range reverse . }}{{ if not (kindIs "invalid" .visibilityGuard) }}{{ $guard = .visibilityGuard }}{{ end }}{{ end }}
{{- if eq (toString $guard | trim | lower) "allpods" }}true{{ end }}
{{- end }}

{{- define "shardgate.validatingEntries" -}}
{{- $accelerated := include "shardgate.isAcceleratorPod" . }}
{{- $reaching := printf "%s ||\n%s" $accelerated (include "shardgate.namesRuntime" .) }}
{{- $audited := include "shardgate.holdsHere" (dict "admission" . "key" "mode" "default" "enforce" "value" "audit") }}
{{- $guarded := include "shardgate.holdsHere" (dict "admission" . "key" "visibilityGuard" "default" "allPods" "value" "allPods") }}
{{- $pod := get (dict "true" $reaching "false" $accelerated) $guarded }}
{{- $pod = $pod | default (printf "%s ||\n(%s) &&\n%s" $accelerated $guarded (include "shardgate.namesRuntime" .)) }}
{{- $entries := list }}
{{- if has $audited (list "true" "false") }}
{{- $entries = list (dict "name" "pods" "policy" (eq $audited "true" | ternary "Ignore" "Fail") "pod" $pod) }}
{{- else }}
{{- $entries = list
  (dict "name" "pods" "policy" "Fail" "pod" $pod "namespace" (printf "!(%s)" $audited))
  (dict "name" "audited-pods" "policy" "Ignore" "pod" $pod "namespace" $audited) }}
{{- end }}

{{- /* A match condition cannot read a namespace's labels. So an override with a selector gets an entry of its own where
it is stricter than the entries above, and none where it is more lenient. */}}
{{- range $index, $override := .overrides }}
{{- $enforces := ne (.mode | default $.mode | toString | trim | lower) "audit" }}
{{- $guardsAll := include "shardgate.guardsAll" (list . $) }}
{{- if and .namespaceSelector $enforces (or (ne $audited "false") (and $guardsAll (ne $guarded "true"))) }}
{{- $entry := dict "name" (printf "pods-%d" $index) "policy" "Fail" "selector" .namespaceSelector }}
{{- $_ := set $entry "pod" (empty $guardsAll | ternary $accelerated $reaching) }}
{{- with .namespaces }}{{ $_ := set $entry "namespace" (include "shardgate.isNamed" .) }}{{ end }}
{{- $entries = append $entries $entry }}
{{- end }}
{{- end }}
{{- toJson $entries }}
{{- end }}

{{/* The selector of the namespaces that admission covers. */}}
{{- define "shardgate.namespaces" -}}
{{- $exempt := include "shardgate.exempt" . | fromJsonArray }}
{{- $selector := .Values.webhook.namespaceSelector | deepCopy }}
{{- $terms := append ($selector.matchExpressions | default list) (dict "key" "kubernetes.io/metadata.name" "operator" "NotIn" "values" $exempt) }}
{{- set $selector "matchExpressions" $terms | toYaml }}
{{- end }}

{{/* The entries for pods of either webhook configuration. Takes a dict of root and validating. */}}
{{- define "shardgate.podWebhooks" -}}
{{- $root := .root }}
{{- $admission := include "shardgate.admission" $root | fromJson }}
{{- $failsOpen := $root.Values.webhook.validationFailsOpen }}
{{- $validating := include "shardgate.validatingEntries" $admission | fromJsonArray }}
{{- $entries := .validating | ternary $validating (include "shardgate.mutatingEntries" $admission | fromJsonArray) }}
{{- if and $failsOpen (not .validating) }}
{{- /* Mutation must then be what fails closed. */}}
{{- range $validating }}{{ $entries = append $entries (set . "name" (printf "closed-%s" .name)) }}{{ end }}
{{- end }}
{{- range $entries }}
{{- $selector := include "shardgate.namespaces" $root | fromYaml }}
{{- $_ := set $selector "matchExpressions" (concat $selector.matchExpressions (include "shardgate.terms" (.selector | default dict) | fromJsonArray)) }}
- name: {{ .name }}.shardgate.dev
  admissionReviewVersions: [v1]
  failurePolicy: {{ and $failsOpen $.validating | default false | ternary "Ignore" .policy }}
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
  {{- if .pod }}
  matchConditions:
    - name: not-a-mirror-pod
      expression: "!('kubernetes.io/config.mirror' in object.metadata.?annotations.orValue({}))"
    {{- if $.validating }}
    # No other update reaches the webhook, so none can be blocked while it is down.
    - name: could-add-a-device
      expression: |-
        request.operation == 'CREATE' || request.?subResource.orValue('') != '' ||
        object.metadata.?annotations.orValue({}).exists(key, {{ include "shardgate.isDeviceAnnotation" $admission }} &&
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

{{/* It fails open, so that a webhook which is down blocks no maintenance. */}}
{{- define "shardgate.departureWebhook" -}}
admissionReviewVersions: [v1]
sideEffects: None
failurePolicy: Ignore
timeoutSeconds: {{ .Values.webhook.timeoutSeconds }}
clientConfig:
  {{- include "shardgate.clientConfig" (list . "/validate-departure") | nindent 2 }}
{{- end }}
