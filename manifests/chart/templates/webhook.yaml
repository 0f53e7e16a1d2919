{{- if .Values.webhook.enabled }}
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
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "shardgate.selector" "webhook" | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "shardgate.selector" "webhook" | nindent 8 }}
    spec:
      serviceAccountName: shardgate-webhook
      priorityClassName: system-cluster-critical
      enableServiceLinks: false
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "shardgate.selector" "webhook" | nindent 14 }}
        {{- end }}
      nodeSelector:
        {{- toYaml .Values.webhook.nodeSelector | nindent 8 }}
      {{- with .Values.webhook.tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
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
          ports:
            - {name: https, containerPort: 8443}
            - {name: ops, containerPort: 8080}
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
