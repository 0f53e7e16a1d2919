{{- if include "shardgate.webhook" . }}
# A reservation is a pod that holds one whole `dynamic` device, so that slices may use it; see docs/dynamic.md.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: shardgate-reservation
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
description: Keeps other pods from preempting the pods that hold devices for Shardgate's slices.
value: 1000000000
preemptionPolicy: Never
---
# It has no permissions.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: shardgate-reservation
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
---
# The webhook adds the device, and the waiting pod's tolerations and choice of nodes. This object owns the reservations.
apiVersion: v1
kind: PodTemplate
metadata:
  name: shardgate-reservation
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
template:
  metadata:
    labels:
      {{- $labels := include "shardgate.selector" "reservation" | fromYaml }}
      {{- merge $labels (dict "sidecar.istio.io/inject" "false") .Values.commonLabels | toYaml | nindent 6 }}
    annotations:
      cluster-autoscaler.kubernetes.io/safe-to-evict: "true"
      linkerd.io/inject: disabled
  spec:
    priorityClassName: shardgate-reservation
    serviceAccountName: shardgate-reservation
    automountServiceAccountToken: false
    enableServiceLinks: false
    # An evicted reservation holds its device for this long, or until the plugin has retired the device's ID.
    terminationGracePeriodSeconds: 30
    {{- include "shardgate.pullSecrets" . | nindent 4 }}
    securityContext:
      {{- include "shardgate.confined" . | nindent 6 }}
    containers:
      - name: reservation
        {{- include "shardgate.image" . | nindent 8 }}
        command: [shardgate-webhook, hold]
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
{{- end }}
