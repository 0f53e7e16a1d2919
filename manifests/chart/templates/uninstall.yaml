{{- /* Helm revokes the plugin's permissions in the same moment as it deletes the plugin, which could then not lift
its taint. This hook stops the plugin first. Its permissions exist only while it runs. */}}
{{- define "shardgate.uninstallHook" -}}
name: shardgate-pre-uninstall
labels:
  {{- include "shardgate.labels" (first .) | nindent 2 }}
annotations:
  helm.sh/hook: {{ include "shardgate.plugin" (first .) | empty | ternary "pre-upgrade" "pre-delete" }}
  helm.sh/hook-weight: {{ last . | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

{{- /* An upgrade that switches the plugin off removes it in the same way. */}}
{{- $runs := or (include "shardgate.plugin" .) (and .Release.IsUpgrade (lookup "apps/v1" "DaemonSet" .Release.Namespace "shardgate-plugin")) }}
{{- $wanted := .Values.uninstallHook }}
{{- if and $runs $wanted (or (eq (toString $wanted) "always") (include "shardgate.runsHooks" .)) }}
{{- $namespace := .Release.Namespace }}
{{- $grants := list
  (dict "kind" "ClusterRole" "rules" (list
    (dict "apiGroups" (list "") "resources" (list "nodes") "verbs" (list "get" "list" "patch"))))
  (dict "kind" "Role" "namespace" $namespace "rules" (list
    (dict "apiGroups" (list "") "resources" (list "configmaps") "resourceNames" (list "shardgate") "verbs" (list "get"))
    (dict "apiGroups" (list "apps") "resources" (list "daemonsets") "resourceNames" (list "shardgate-plugin") "verbs" (list "get" "delete")))) }}
{{ include "shardgate.hookAccount" (dict "root" . "name" "shardgate-pre-uninstall" "grants" $grants "metadata" (include "shardgate.uninstallHook" (list . -1))) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  namespace: {{ quote $namespace }}
  {{- include "shardgate.uninstallHook" (list . 0) | nindent 2 }}
spec:
  backoffLimit: 2
  # A pod whose image cannot be pulled would otherwise wait for ever.
  activeDeadlineSeconds: 150
  template:
    metadata:
      labels:
        {{- include "shardgate.labels" . | nindent 8 }}
    spec:
      {{- include "shardgate.hookPod" (list . "shardgate-pre-uninstall") | nindent 6 }}
      tolerations:
        - {key: shardgate.dev/relayout, operator: Exists}
        {{- with .Values.webhook.enabled | ternary .Values.webhook.tolerations .Values.plugin.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      containers:
        - name: pre-uninstall
          {{- include "shardgate.hookContainer" . | nindent 10 }}
          command: [kubectl-shardgate, pre-uninstall, --shardgate-namespace, {{ quote $namespace }}, --hook, shardgate-pre-uninstall]
{{- end }}
