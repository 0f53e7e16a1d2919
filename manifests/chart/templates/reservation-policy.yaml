{{- if include "shardgate.webhook" . }}
{{- $webhook := printf "system:serviceaccount:%s:shardgate-webhook" .Release.Namespace }}
# This namespace allows privileged pods, so the right to create any pod in it would be root on every node. This policy
# lets the webhook create a reservation and nothing else, and lets nobody else create one.
{{ include "shardgate.policy" (list . "shardgate-reservations") }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  matchConditions:
    - name: from-the-webhook-or-like-a-reservation
      expression: |-
        request.userInfo.username == '{{ $webhook }}' ||
        object.spec.?priorityClassName.orValue('') == 'shardgate-reservation' ||
        object.metadata.?name.orValue('').startsWith('shardgate-reservation')
  variables:
    - {name: spec, expression: dyn(object).spec}
    - {name: container, expression: "variables.spec.containers[0]"}
  validations:
    - expression: request.userInfo.username == '{{ $webhook }}'
      message: the name and the PriorityClass shardgate-reservation are reserved for Shardgate; choose others
    - expression: |-
        object.metadata.name.startsWith('shardgate-reservation-') &&
        object.metadata.?labels[?'app.kubernetes.io/component'].orValue('') == 'reservation' &&
        variables.spec.?priorityClassName.orValue('') == 'shardgate-reservation' &&
        variables.spec.?serviceAccountName.orValue('') == 'shardgate-reservation' &&
        !variables.spec.?automountServiceAccountToken.orValue(true) &&
        variables.spec.all(key, !(key in [
          'volumes', 'initContainers', 'hostNetwork', 'hostPID', 'hostIPC', 'nodeName', 'resourceClaims', 'runtimeClassName'])) &&
        !variables.spec.?securityContext.?sysctls.hasValue() &&
        size(variables.spec.containers) == 1 &&
        variables.container.all(key, key in ['name', 'image', 'imagePullPolicy', 'command', 'env', 'resources', 'resizePolicy',
          'securityContext', 'terminationMessagePath', 'terminationMessagePolicy']) &&
        variables.container.?command.orValue([]) == ['shardgate-webhook', 'hold'] &&
        {{- /* Some platforms give every pod their proxy. */}}
        variables.container.?env.orValue([]).all(it, it.name.lowerAscii().endsWith('_proxy') && !has(it.valueFrom)) &&
        !variables.container.?securityContext.?allowPrivilegeEscalation.orValue(true) &&
        !variables.container.securityContext.?privileged.orValue(false) &&
        !variables.container.securityContext.?capabilities.?add.hasValue()
      message: the Shardgate webhook may create no pod but a reservation, as the PodTemplate shardgate-reservation describes it
    - expression: |-
        variables.container.image == {{ (include "shardgate.image" . | fromYaml).image | quote }}
      message: >-
        a reservation must have the image that the ValidatingAdmissionPolicy shardgate-reservations names; if you have
        changed the image in the manifests, change it there too
---
# RBAC would let the webhook change the pods of this namespace, and delete any pod.
{{ include "shardgate.policy" (list . "shardgate-webhook-pods") }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods, pods/resize], operations: [UPDATE, DELETE]}
  matchConditions:
    - name: from-the-webhook
      expression: request.userInfo.username == '{{ $webhook }}'
  variables:
    - {name: new, expression: dyn(object)}
    - {name: old, expression: dyn(oldObject)}
    - {name: isReservation, expression: "variables.old.spec.?priorityClassName.orValue('') == 'shardgate-reservation'"}
  validations:
    - expression: |-
        request.operation != 'UPDATE' || variables.isReservation &&
        (request.?subResource.orValue('') == 'resize' || variables.new.spec == variables.old.spec) &&
        variables.new.metadata.?labels == variables.old.metadata.?labels &&
        {{- include "shardgate.sameMetadata" (list "shardgate.dev/released") | nindent 8 }}
      message: the Shardgate webhook may only resize and release its reservations
    - expression: |-
        request.operation != 'DELETE' || variables.isReservation ||
        variables.old.status.phase == 'Pending' && has(variables.old.spec.resourceClaims) &&
        variables.old.metadata.?ownerReferences.orValue([]).exists(it, it.?controller.orValue(false))
      message: the Shardgate webhook may delete only its reservations, and Pending pods that have a claim and a controller
{{- end }}
