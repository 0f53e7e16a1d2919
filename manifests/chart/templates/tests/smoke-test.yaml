{{- /* The permissions exist only while the test runs. `helm test --logs` takes every hook for a pod, so all
have the pod's name. */}}
{{- define "shardgate.testHook" -}}
name: shardgate-smoke-test
labels:
  {{- include "shardgate.labels" . | nindent 2 }}
annotations:
  helm.sh/hook: test
  helm.sh/hook-weight: "-1"
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end }}

{{- if and (include "shardgate.plugin" .) .Values.smokeTest.enabled (include "shardgate.runsHooks" .) }}
{{- $namespace := .Values.smokeTest.namespace }}

{{- $grants := list
  (dict "kind" "ClusterRole" "rules" (list
    (dict "apiGroups" (list "") "resources" (list "nodes") "verbs" (list "get"))
    (dict "apiGroups" (list "") "resources" (list "namespaces") "resourceNames" (list $namespace) "verbs" (list "get"))
    (dict "apiGroups" (list "node.k8s.io") "resources" (list "runtimeclasses") "verbs" (list "get"))))
  (dict "kind" "Role" "namespace" .Release.Namespace "rules" (list
    (dict "apiGroups" (list "") "resources" (list "configmaps") "resourceNames" (list "shardgate") "verbs" (list "get"))
    (dict "apiGroups" (list "apps") "resources" (list "daemonsets") "resourceNames" (list "shardgate-plugin") "verbs" (list "get"))
    (dict "apiGroups" (list "") "resources" (list "pods") "verbs" (list "list"))
    (dict "apiGroups" (list "") "resources" (list "pods/portforward") "verbs" (list "get" "create")))) }}
{{- if ne $namespace .Release.Namespace }}
{{- $grants = append $grants (dict "kind" "Role" "namespace" $namespace "rules" (list
    (dict "apiGroups" (list "") "resources" (list "pods") "verbs" (list "create" "get" "delete"))
    (dict "apiGroups" (list "") "resources" (list "pods/log") "verbs" (list "get"))
    (dict "apiGroups" (list "") "resources" (list "events") "verbs" (list "list")))) }}
{{- end }}
{{ include "shardgate.hookAccount" (dict "root" . "name" "shardgate-smoke-test" "grants" $grants "metadata" (include "shardgate.testHook" .)) }}
---
apiVersion: v1
kind: Pod
metadata:
  name: shardgate-smoke-test
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: test
    # The pod stays, so that its log can be read.
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "shardgate.hookPod" (list . "shardgate-smoke-test") | nindent 2 }}
  tolerations: {{ toJson .Values.webhook.tolerations }}
  containers:
    - name: smoke-test
      {{- include "shardgate.hookContainer" . | nindent 6 }}
      command: [kubectl-shardgate, smoke-test, --namespace, {{ quote $namespace }}, --shardgate-namespace, {{ quote .Release.Namespace }}, --hook, shardgate-smoke-test]
      args: {{ toJson .Values.smokeTest.extraArgs }}
{{- end }}
