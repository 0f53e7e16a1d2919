{{- if include "shardgate.webhook" . }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  {{- include "shardgate.registrationMetadata" . | nindent 2 }}
webhooks:
  {{- include "shardgate.podWebhooks" (dict "root" . "validating" true) | trim | nindent 2 }}
  - name: config.shardgate.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    # A webhook that is down must not block the edit that would repair it.
    failurePolicy: Ignore
    timeoutSeconds: {{ .Values.webhook.timeoutSeconds }}
    clientConfig:
      {{- include "shardgate.clientConfig" (list . "/validate-config") | nindent 6 }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [configmaps], operations: [CREATE, UPDATE], scope: Namespaced}
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote .Release.Namespace }}}
    matchConditions:
      - name: ours
        expression: object.metadata.?name.orValue('') == 'shardgate'
      # An upgrade stores the ConfigMap first, and it may have keys that this release does not know.
      - name: of-this-release
        expression: |-
          object.metadata.?labels[?'app.kubernetes.io/version'].orValue('{{ .Chart.AppVersion }}') == '{{ .Chart.AppVersion }}'
  # These two refuse an edit that would take the plugin off a node where pods have claims.
  - name: nodes.shardgate.dev
    {{- include "shardgate.departureWebhook" . | nindent 4 }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE], scope: Cluster}
    matchConditions:
      - name: labels-of-a-node-with-a-reserved-device
        expression: |-
          object.metadata.?labels != oldObject.metadata.?labels &&
          oldObject.metadata.?annotations[?'shardgate.dev/dynamic-devices'].orValue('').contains('"state":"reserved"')
  - name: plugin.shardgate.dev
    {{- include "shardgate.departureWebhook" . | nindent 4 }}
    rules:
      - {apiGroups: [apps], apiVersions: [v1], resources: [daemonsets], operations: [UPDATE, DELETE], scope: Namespaced}
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote .Release.Namespace }}}
    matchConditions:
      - name: could-stop-a-plugin
        expression: |-
          oldObject.metadata.name == 'shardgate-plugin' && (object == null ?
            dyn(request.options).?propagationPolicy.orValue('') != 'Orphan' :
            ['nodeSelector', 'affinity'].exists(key, object.spec.template.spec[?key] != oldObject.spec.template.spec[?key]))
---
# The webhook copies each good configuration here. A server that starts during a bad one reads the copy.
apiVersion: v1
kind: ConfigMap
metadata:
  name: shardgate-last-good
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
---
# The webhook lists here each vendor that a Node has ever shown, so that it guards pods while a pool has no node.
apiVersion: v1
kind: ConfigMap
metadata:
  name: shardgate-vendors
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
{{- end }}
