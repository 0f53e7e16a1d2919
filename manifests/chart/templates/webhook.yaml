{{- if include "shardgate.webhook" . }}
{{- $port := .Values.webhook.port | int }}
{{- $opsPort := .Values.webhook.opsPort | int }}
{{- if eq $port $opsPort }}{{ fail "webhook.port and webhook.opsPort are the same; change one" }}{{ end }}
{{- if and .Values.webhook.hostNetwork (has 10250 (list $port $opsPort)) }}
{{- fail "with webhook.hostNetwork, the port 10250 is the kubelet's; choose another" }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: shardgate-webhook
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "shardgate.selector" "webhook" | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: shardgate-webhook
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "shardgate.selector" "webhook" | nindent 6 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shardgate-webhook
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.webhook.replicas }}
  # kube-proxy routes to a replica up to a second after it is ready, and `helm --wait` should cover that.
  minReadySeconds: 2
  strategy:
    {{- if .Values.webhook.hostNetwork }}
    # A new replica may find no node on which its ports are free until an old one has left.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- else }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels:
      {{- include "shardgate.selector" "webhook" | nindent 6 }}
  template:
    metadata:
      {{- include "shardgate.podMetadata" (list . "webhook") | nindent 6 }}
    spec:
      {{- include "shardgate.podSpec" (list . "webhook") | nindent 6 }}
      # After an outage of the API server, an ending replica serves on for up to 130 s.
      terminationGracePeriodSeconds: 145
      {{- if .Values.webhook.hostNetwork }}
      hostNetwork: true
      {{- end }}
      {{- with .Values.webhook.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      topologySpreadConstraints:
        {{- with .Values.webhook.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "shardgate.selector" "webhook" | nindent 14 }}
        {{- end }}
        {{- end }}
      {{- with .Values.webhook.tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      securityContext:
        {{- include "shardgate.confined" . | nindent 8 }}
      containers:
        - name: webhook
          {{- include "shardgate.image" . | nindent 10 }}
          command: [shardgate-webhook, serve]
          args:
            - --config=/etc/shardgate/config.yaml
            - --config-map=shardgate
            - --log-level={{ .Values.logLevel }}
            - --log-format={{ .Values.logFormat }}
            - --shutdown-delay=5s
            {{- if include "shardgate.tlsSecret" . }}
            - --tls-cert=/etc/tls/tls.crt
            - --tls-key=/etc/tls/tls.key
            {{- end }}
            {{- range .Values.webhook.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: SHARDGATE_LISTEN, value: "[::]:{{ $port }}"}
            - {name: SHARDGATE_OPS_LISTEN, value: "[::]:{{ $opsPort }}"}
            {{- with .Values.webhook.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: https, containerPort: {{ $port }}}
            - {name: ops, containerPort: {{ $opsPort }}}
          {{- include "shardgate.probes" . | nindent 10 }}
          resources:
            {{- toYaml .Values.webhook.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/shardgate, readOnly: true}
            {{- if include "shardgate.tlsSecret" . }}
            - {name: tls, mountPath: /etc/tls, readOnly: true}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: shardgate}}
        {{- with include "shardgate.tlsSecret" . }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
{{- end }}
