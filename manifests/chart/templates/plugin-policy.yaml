{{- if include "shardgate.plugin" . }}
# RBAC would let the plugin change anything on any Node. This policy limits it to its own taint, labels
# and annotations, on the Node that it runs on.
{{ include "shardgate.policy" (list . "shardgate-plugin") }}
  {{- include "shardgate.updatesBy" (dict "root" . "server" "plugin" "resource" "nodes") | nindent 2 }}
  validations:
    - expression: |-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.metadata.name]
      message: the Shardgate plugin may change only the Node that it runs on
    - expression: |-
        {{- $vnpu := list "huawei.com/node-vnpu-register" "huawei.com/node-vnpu-handshake" "huawei.com/node-npu-topology" "vnpu/mutex.lock" }}
        {{- include "shardgate.sameMetadata" (concat (list "shardgate.dev/injection" "shardgate.dev/dynamic-devices" "shardgate.dev/cordon") $vnpu) | nindent 8 }} &&
        {{- /* The plugin restores the cordons of a Node that was made again, but changes none. */}}
        (variables.old.metadata.?annotations[?'shardgate.dev/cordon'].orValue('') == '' ||
          variables.new.metadata.?annotations[?'shardgate.dev/cordon'] == variables.old.metadata.?annotations[?'shardgate.dev/cordon']) &&
        {{- if not (include "shardgate.scheduled" .) }}
        {{- /* The plugin must still be able to clean up after `mode: scheduled` is removed. */}}
        {{ toJson $vnpu }}.all(key,
          !variables.new.metadata.?annotations[?key].hasValue() ||
          variables.new.metadata.?annotations[?key] == variables.old.metadata.?annotations[?key]) &&
        {{- end }}
        [variables.new.spec, variables.old.spec].all(spec, spec.all(key,
          key == 'taints' || variables.new.spec[?key] == variables.old.spec[?key])) &&
        variables.new.spec.?taints.orValue([]).filter(t, t.key != 'shardgate.dev/relayout' || t.effect != 'NoSchedule') ==
        variables.old.spec.?taints.orValue([]).filter(t, t.key != 'shardgate.dev/relayout' || t.effect != 'NoSchedule')
      message: the Shardgate plugin may change only the taint shardgate.dev/relayout:NoSchedule
    - expression: |-
        [variables.new, variables.old].all(it, it.metadata.?labels.orValue({}).all(key,
          key.matches('^shardgate[.]dev/(vendor|[a-z]+[.](model|memory-mib|count))$') ||
          {{- if .Values.plugin.gfdLabels }}
          key in ['nvidia.com/gpu.product', 'nvidia.com/gpu.memory', 'nvidia.com/gpu.count'] ||
          {{- end }}
          variables.new.metadata.?labels[?key] == variables.old.metadata.?labels[?key]))
      message: the Shardgate plugin may change only the labels that describe its devices
{{- end }}
