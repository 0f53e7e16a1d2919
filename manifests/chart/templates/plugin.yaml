{{- if .Values.plugin.enabled }}
{{- $privileged := and .Values.plugin.privileged (not .Values.plugin.inventory) }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: shardgate-plugin
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "shardgate.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "shardgate.selector" "plugin" | nindent 6 }}
  updateStrategy:
    type: {{ .Values.plugin.updateStrategy }}
    {{- if eq .Values.plugin.updateStrategy "RollingUpdate" }}
    # The kubelet drops a new registration when an older one for the same resource ends.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- end }}
  template:
    metadata:
      labels:
        {{- include "shardgate.selector" "plugin" | nindent 8 }}
    spec:
      serviceAccountName: shardgate-plugin
      priorityClassName: system-node-critical
      enableServiceLinks: false
      # A way to send the plugin off a node, so that its driver can be unloaded.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: shardgate.dev/plugin, operator: NotIn, values: [paused]}
      nodeSelector:
        {{- toYaml .Values.plugin.nodeSelector | nindent 8 }}
      tolerations:
        - {key: shardgate.dev/relayout, operator: Exists}
        {{- with .Values.plugin.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: plugin
          {{- include "shardgate.image" . | nindent 10 }}
          command: [shardgate-plugin, serve]
          {{- with .Values.plugin.extraArgs }}
          args:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          env:
            - {name: SHARDGATE_CONFIG, value: /etc/shardgate/config.yaml}
            - {name: SHARDGATE_CONFIG_MAP, value: shardgate}
            - {name: SHARDGATE_HOST_ROOT, value: /host}
            - {name: SHARDGATE_LOG_LEVEL, value: {{ quote .Values.logLevel }}}
            - {name: SHARDGATE_LOG_FORMAT, value: {{ .Values.logFormat }}}
            - {name: SHARDGATE_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            {{- with .Values.plugin.timeZone }}
            - {name: TZ, value: {{ quote . }}}
            {{- end }}
            {{- with .Values.plugin.driverRoot }}
            - {name: SHARDGATE_DRIVER_ROOT, value: {{ quote . }}}
            {{- end }}
            {{- if .Values.plugin.inventory }}
            - {name: SHARDGATE_INVENTORY, value: /etc/shardgate/inventory.json}
            {{- end }}
          # The usual path would put a file into the host's /dev.
          terminationMessagePath: /run/termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          ports:
            - {name: ops, containerPort: 8081}
          {{- include "shardgate.probes" . | nindent 10 }}
          resources:
            {{- toYaml .Values.plugin.resources | nindent 12 }}
          securityContext:
            # The kubelet's directory belongs to root.
            runAsUser: 0
            readOnlyRootFilesystem: true
            {{- if not $privileged }}
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
            {{- else }}
            # Nothing less lets a container open device nodes that no plugin has given it.
            privileged: true
            {{- end }}
          volumeMounts:
            - {name: config, mountPath: /etc/shardgate, readOnly: true}
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: cdi, mountPath: /var/run/cdi}
            - {name: state, mountPath: /var/lib/shardgate}
            {{- if $privileged }}
            - {name: dev, mountPath: /dev}
            {{- end }}
            {{- range $index, $path := .Values.plugin.hostPaths }}
            - {name: extra-{{ $index }}, mountPath: {{ quote $path }}, readOnly: true}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: shardgate}}
        - {name: host, hostPath: {path: /, type: Directory}}
        - {name: plugins, hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}}
        - {name: cdi, hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/shardgate, type: DirectoryOrCreate}}
        {{- if $privileged }}
        - {name: dev, hostPath: {path: /dev, type: Directory}}
        {{- end }}
        {{- range $index, $path := .Values.plugin.hostPaths }}
        - {name: extra-{{ $index }}, hostPath: {path: {{ quote $path }}}}
        {{- end }}
{{- end }}
