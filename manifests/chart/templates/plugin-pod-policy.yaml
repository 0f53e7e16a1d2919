{{- if include "shardgate.plugin" . }}
{{- $annotations := list "shardgate.dev/held-devices" "shardgate.dev/prepare-again" }}
{{- $what := "the list of held devices" }}
{{- if include "shardgate.scheduled" . }}
{{- $annotations = concat $annotations (list "huawei.com/vnpu-devices-to-allocate" "huawei.com/bind-phase") }}
{{- $what = "the vNPU assignment, bind phase and held devices" }}
{{- end }}
# RBAC would let the plugin change any pod. This policy limits it to its own annotations, on its own node.
{{ include "shardgate.policy" (list . "shardgate-plugin-pods") }}
  {{- include "shardgate.updatesBy" (dict "root" . "server" "plugin" "resource" "pods") | nindent 2 }}
  validations:
    - expression: |-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.spec.?nodeName.orValue('')] &&
        object.spec == oldObject.spec && object.metadata.?labels == oldObject.metadata.?labels &&
        {{- include "shardgate.sameMetadata" $annotations | nindent 8 }}
      message: the Shardgate plugin may change only {{ $what }} of pods on its own node
{{- end }}
