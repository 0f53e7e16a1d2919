{{- /* Helm revokes the servers' permissions in the same moment as it deletes them, and they could then not clean up.
These hooks stop them first, or refuse while pods have claims. Their permissions exist only while they run. */}}
{{- define "shardgate.uninstallHook" -}}
name: {{ .hook.name }}
labels:
  {{- include "shardgate.labels" .root | nindent 2 }}
annotations:
  helm.sh/hook: {{ .hook.event }}
  helm.sh/hook-weight: {{ quote .weight }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
  helm.sh/hook-output-log-policy: hook-failed
{{- end }}

{{- $namespace := .Release.Namespace }}
{{- $hooks := list }}
{{- if or (include "shardgate.plugin" .) (include "shardgate.webhook" .) }}
{{- $hooks = append $hooks (dict "name" "shardgate-pre-uninstall" "event" "pre-delete" "all" true) }}
{{- end }}
{{- /* An upgrade that switches the plugin off removes it in the same way. */}}
{{- if and (not (include "shardgate.plugin" .)) .Release.IsUpgrade (lookup "apps/v1" "DaemonSet" $namespace "shardgate-plugin") }}
{{- $hooks = append $hooks (dict "name" "shardgate-stop-plugin" "event" "pre-upgrade" "all" false) }}
{{- end }}
{{- $wanted := .Values.uninstallHook }}
{{- if and $wanted (or (eq (toString $wanted) "always") (include "shardgate.runsHooks" .)) }}
{{- range $hooks }}
{{- $grants := list
  (dict "kind" "ClusterRole" "rules" (list
    (dict "apiGroups" (list "") "resources" (list "nodes") "verbs" (list "get" "list" "patch"))
    (dict "apiGroups" (list "") "resources" (list "nodes/status") "verbs" (list "patch"))
    (dict "apiGroups" (list "") "resources" (list "pods") "verbs" (list "list"))
    (dict "apiGroups" (list "resource.k8s.io") "resources" (list "resourceclaims") "verbs" (list "get"))))
  (dict "kind" "Role" "namespace" $namespace "rules" (list
    (dict "apiGroups" (list "") "resources" (list "configmaps") "resourceNames" (list "shardgate") "verbs" (list "get"))
    (dict "apiGroups" (list "apps") "resources" (list "daemonsets" "deployments") "resourceNames" (list "shardgate-plugin" "shardgate-webhook") "verbs" (list "get" "delete")))) }}
---
{{ include "shardgate.hookAccount" (dict "root" $ "name" .name "grants" $grants "metadata" (include "shardgate.uninstallHook" (dict "root" $ "hook" . "weight" -1))) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  namespace: {{ quote $namespace }}
  {{- include "shardgate.uninstallHook" (dict "root" $ "hook" . "weight" 0) | nindent 2 }}
spec:
  backoffLimit: 2
  # A refusal is not tried again.
  podFailurePolicy:
    rules:
      - {action: FailJob, onExitCodes: {operator: In, values: [1]}}
  # Helm leaves a hook that has failed.
  ttlSecondsAfterFinished: 120
  # A pod whose image cannot be pulled would otherwise wait for ever.
  activeDeadlineSeconds: 280
  template:
    metadata:
      labels:
        {{- include "shardgate.labels" $ | nindent 8 }}
    spec:
      {{- include "shardgate.hookPod" (list $ .name) | nindent 6 }}
      tolerations:
        - {key: shardgate.dev/relayout, operator: Exists}
        {{- with $.Values.webhook.enabled | ternary $.Values.webhook.tolerations $.Values.plugin.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      containers:
        - name: pre-uninstall
          {{- include "shardgate.hookContainer" $ | nindent 10 }}
          command: [kubectl-shardgate, pre-uninstall, --shardgate-namespace, {{ quote $namespace }}, --hook, {{ .name }}{{ if .all }}, --all{{ end }}]
{{- end }}
{{- end }}
