{{- if include "shardgate.plugin" . }}
{{- $privileged := and .Values.plugin.privileged (not .Values.plugin.inventory) }}
{{- $hami := .Values.plugin.hamiCore }}
{{- $installsHami := kindIs "bool" $hami.enabled | ternary $hami.enabled (eq (include "shardgate.preset" .) "dynamic") }}
{{- $opsPort := .Values.plugin.opsPort | int }}

{{- /* The `paused` label takes the plugin off a node, so that its driver can be unloaded. A node needs to match
only one term, so each of the user's terms gets this expression. */}}
{{- $notPaused := dict "key" "shardgate.dev/plugin" "operator" "NotIn" "values" (list "paused") }}
{{- $affinity := .Values.plugin.affinity | deepCopy }}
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
    # The new pod gets ready beside the old one, which keeps serving if it never does.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  template:
    metadata:
      {{- include "shardgate.podMetadata" (list . "plugin") | nindent 6 }}
    spec:
      {{- include "shardgate.podSpec" (list . "plugin") | nindent 6 }}
      # The plugin takes at most 59 s to hand over.
      terminationGracePeriodSeconds: 60
      affinity:
        {{- toYaml $affinity | nindent 8 }}
      tolerations:
        - {key: shardgate.dev/relayout, operator: Exists}
        {{- with .Values.plugin.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- if .Values.plugin.usage }}
      # The drivers show only the processes that their caller can see.
      hostPID: true
      {{- end }}
      {{- if $installsHami }}
      initContainers:
        - name: hami-core
          image: {{ include "shardgate.mirrored" (list . $hami.image) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [sh, -ec]
          # Running pods have the old file mapped, so it is replaced and never written to.
          args:
            - |
              set -- /k8s-vgpu/lib/nvidia/libvgpu.so*
              cmp -s "$1" /target/libvgpu.so && exit
              cp "$1" "/target/.$HOSTNAME" && chmod 755 "/target/.$HOSTNAME" && mv "/target/.$HOSTNAME" /target/libvgpu.so
          env:
            # The image asks for every GPU.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          resources:
            {{- toYaml .Values.plugin.resources | nindent 12 }}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
            seLinuxOptions: {type: spc_t}
          volumeMounts:
            - {name: hami-core, mountPath: /target}
      {{- end }}
      containers:
        - name: plugin
          {{- include "shardgate.image" . | nindent 10 }}
          command: [shardgate-plugin, supervise]
          {{- with .Values.plugin.extraArgs }}
          args:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          env:
            - {name: SHARDGATE_CONFIG, value: /etc/shardgate/config.yaml}
            - {name: SHARDGATE_CONFIG_MAP, value: shardgate}
            - {name: SHARDGATE_HANDOVER_WAIT, value: 10s}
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
            {{- if .Values.plugin.usage }}
            - {name: SHARDGATE_USAGE, value: "true"}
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
            - {name: registry, mountPath: /var/lib/kubelet/plugins_registry}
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
        - {name: plugins, hostPath: {path: {{ printf "%s/device-plugins" .Values.plugin.kubeletDir | clean | quote }}, type: Directory}}
        - {name: registry, hostPath: {path: {{ printf "%s/plugins_registry" (.Values.plugin.kubeletRoot | default .Values.plugin.kubeletDir) | clean | quote }}, type: DirectoryOrCreate}}
        - {name: cdi, hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/shardgate, type: DirectoryOrCreate}}
        {{- if $installsHami }}
        - {name: hami-core, hostPath: {path: {{ clean $hami.directory | quote }}, type: DirectoryOrCreate}}
        {{- end }}
        {{- if $privileged }}
        - {name: dev, hostPath: {path: /dev, type: Directory}}
        {{- end }}
        {{- range $index, $path := .Values.plugin.hostPaths }}
        - {name: extra-{{ $index }}, hostPath: {path: {{ quote $path }}}}
        {{- end }}
{{- end }}
