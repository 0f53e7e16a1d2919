{{- if include "shardgate.plugin" . }}
{{- $privileged := and .Values.plugin.privileged (not .Values.plugin.inventory) }}
{{- $opsPort := .Values.plugin.opsPort | default 8081 | int }}

{{- /* The `paused` label takes the plugin off a node, so that its driver can be unloaded. A node needs to match
only one term, so each of the user's terms gets this expression. */}}
{{- $notPaused := dict "key" "shardgate.dev/plugin" "operator" "NotIn" "values" (list "paused") }}
{{- $affinity := .Values.plugin.affinity | default dict | deepCopy }}
{{- $terms := (($affinity.nodeAffinity).requiredDuringSchedulingIgnoredDuringExecution).nodeSelectorTerms | default (list dict) }}
{{- range $terms }}{{ $_ := set . "matchExpressions" (append (.matchExpressions | default list) $notPaused) }}{{ end }}
{{- $required := dict "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) }}
{{- $affinity = mergeOverwrite $affinity (dict "nodeAffinity" $required) }}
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
      {{- include "shardgate.podMetadata" (list . "plugin") | nindent 6 }}
    spec:
      {{- include "shardgate.podSpec" (list . "plugin") | nindent 6 }}
      affinity:
        {{- toYaml $affinity | nindent 8 }}
      tolerations:
        - {key: shardgate.dev/relayout, operator: Exists}
        {{- with .Values.plugin.tolerations }}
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
            - {name: SHARDGATE_OPS_LISTEN, value: "[::]:{{ $opsPort }}"}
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
            {{- if .Values.plugin.gfdLabels }}
            - {name: SHARDGATE_GFD_LABELS, value: "true"}
            {{- end }}
            {{- with .Values.plugin.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          # The default path would put a file into the host's /dev.
          terminationMessagePath: /run/termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          ports:
            - {name: ops, containerPort: {{ $opsPort }}}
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
            # SELinux keeps the default container type away from the kubelet's socket.
            seLinuxOptions: {type: spc_t}
            {{- else }}
            # Only a privileged container can open device nodes that no plugin has given it.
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
        - {name: plugins, hostPath: {path: {{ printf "%s/device-plugins" (.Values.plugin.kubeletDir | default "/var/lib/kubelet") | clean | quote }}, type: Directory}}
        - {name: cdi, hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/shardgate, type: DirectoryOrCreate}}
        {{- if $privileged }}
        - {name: dev, hostPath: {path: /dev, type: Directory}}
        {{- end }}
        {{- range $index, $path := .Values.plugin.hostPaths }}
        - {name: extra-{{ $index }}, hostPath: {path: {{ quote $path }}}}
        {{- end }}
{{- end }}
