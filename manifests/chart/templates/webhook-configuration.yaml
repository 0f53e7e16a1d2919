apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: shardgate
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
webhooks:
  - name: pods.shardgate.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    timeoutSeconds: {{ .Values.webhook.timeoutSeconds }}
    clientConfig:
      service: {name: shardgate-webhook, namespace: {{ .Release.Namespace | quote }}, path: /mutate}
      {{- with .Values.webhook.tls.caBundle }}
      caBundle: {{ b64enc . }}
      {{- end }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [{{ .Release.Namespace | quote }}]}
    # Other pods never reach the webhook, so they are created even while it is down.
    matchConditions:
      - name: asks-for-an-accelerator
        expression: |-
          [object.spec.?containers.orValue([]), object.spec.?initContainers.orValue([])].exists(list,
            dyn(list) != null && list.exists(c,
              [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(asked,
                asked.exists(name, name.contains('/') && asked[name] != '0' &&
                  name.matches('{{ include "shardgate.families" . }}')))))
