{{- if include "shardgate.webhook" . }}
{{- if ne (empty .Values.webhook.tls.secretName) (empty .Values.webhook.tls.caBundle) }}
{{- fail "webhook.tls.secretName and webhook.tls.caBundle go together; set both or neither" }}
{{- end }}
{{- $admission := (.Values.config).admission | default dict }}
{{- $accelerated := include "shardgate.isAcceleratorPod" $admission }}
{{- $audited := include "shardgate.holdsHere" (dict "admission" $admission "key" "mode" "default" "enforce" "value" "audit") }}
{{- $guarded := include "shardgate.holdsHere" (dict "admission" $admission "key" "visibilityGuard" "default" "acceleratorPods" "value" "allPods") }}

{{- /* Only accelerator pods under `mode: enforce` may be refused while the webhook is down. */}}
{{- $entries := list }}
{{- if has $audited (list "true" "false") }}
{{- $entries = list (dict "name" "pods" "policy" (eq $audited "true" | ternary "Ignore" "Fail") "pod" $accelerated) }}
{{- else }}
{{- $entries = list
  (dict "name" "pods" "policy" "Fail" "pod" $accelerated "namespace" (printf "!(%s)" $audited))
  (dict "name" "audited-pods" "policy" "Ignore" "pod" $accelerated "namespace" $audited) }}
{{- end }}
{{- if ne $guarded "false" }}
{{- $entries = append $entries (dict "name" "other-pods" "policy" "Ignore" "pod" (printf "!(%s)" $accelerated) "namespace" $guarded) }}
{{- end }}

{{- $exempt := prepend ($admission.exemptNamespaces | default list) .Release.Namespace | toStrings | uniq }}
{{- $selector := .Values.webhook.namespaceSelector | default dict | deepCopy }}
{{- $_ := set $selector "matchExpressions" (append ($selector.matchExpressions | default list)
  (dict "key" "kubernetes.io/metadata.name" "operator" "NotIn" "values" $exempt)) }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: shardgate
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
  {{- /* Without this, AKS edits the namespace selector, and the next server-side apply conflicts. */}}
  {{- $annotations := dict "admissions.enforcer/disabled" "true" }}
  {{- if .Values.webhook.tls.certManager }}
  {{- $_ := set $annotations "cert-manager.io/inject-ca-from" (printf "%s/shardgate-webhook" .Release.Namespace) }}
  {{- end }}
  annotations:
    {{- mergeOverwrite $annotations (.Values.webhook.configurationAnnotations | default dict) | toYaml | nindent 4 }}
webhooks:
  {{- range $entries }}
  - name: {{ .name }}.shardgate.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: {{ .policy }}
    reinvocationPolicy: IfNeeded
    timeoutSeconds: {{ $.Values.webhook.timeoutSeconds }}
    clientConfig:
      service: {name: shardgate-webhook, namespace: {{ $.Release.Namespace | quote }}, path: /mutate}
      {{- with $.Values.webhook.tls.caBundle }}
      caBundle: {{ b64enc . }}
      {{- end }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/ephemeralcontainers], operations: [UPDATE], scope: Namespaced}
    namespaceSelector:
      {{- toYaml $selector | nindent 6 }}
    matchConditions:
      - name: not-a-mirror-pod
        expression: "!('kubernetes.io/config.mirror' in object.metadata.?annotations.orValue({}))"
      {{- with .namespace }}
      - name: namespace
        expression: {{ quote . }}
      {{- end }}
      - name: kind-of-pod
        expression: |-
          {{- .pod | nindent 10 }}
  {{- end }}
{{- end }}
