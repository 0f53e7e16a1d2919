{{- if include "shardgate.webhook" . }}
{{- $admission := (.Values.config).admission | default dict }}
{{- $webhook := printf "system:serviceaccount:%s:shardgate-webhook" .Release.Namespace }}
# The stock `edit` role may write claims and their templates. This policy lets a tenant have our devices only through
# a template that the webhook has made for a pod that it has guarded and charged.
{{ include "shardgate.policy" (list . "shardgate-claims") }}
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        resources: [resourceclaims, resourceclaims/status]
        operations: [CREATE, UPDATE]
    namespaceSelector:
      {{- include "shardgate.namespaces" . | nindent 6 }}
  matchConditions:
    - name: of-our-class
      expression: |-
        object.spec.?devices.?requests.orValue([]).exists(it, it.?exactly.?deviceClassName.orValue('') == 'gpu.shardgate.dev' ||
          it.?firstAvailable.orValue([]).exists(choice, choice.deviceClassName == 'gpu.shardgate.dev'))
  variables:
    - name: isAudited
      expression: {{ include "shardgate.holdsHere" (dict "admission" $admission "key" "mode" "default" "enforce" "value" "audit" "seesLabels" true) | quote }}
    - {name: isAdmitted, expression: "'shardgate.dev/admitted' in object.metadata.?labels.orValue({})"}
    - {name: owners, expression: "dyn(object).metadata.?ownerReferences.orValue([]).map(it, it.uid)"}
    # The claim controller and administrators may write a claim's status, and tenants may not.
    - name: isTrusted
      expression: |-
        request.userInfo.username == '{{ $webhook }}' ||
        authorizer.group('resource.k8s.io').resource('resourceclaims').subresource('status').namespace(request.namespace)
          .check('update').allowed()
  validations:
    - expression: request.operation != 'CREATE' || variables.isAudited || variables.isTrusted
      message: >-
        Shardgate cannot guard or charge a ResourceClaim of its class that is made by hand; write it as a
        ResourceClaimTemplate, or ask for a resource such as nvidia.com/gpu.sliced
    # Kubernetes makes a pod's claim from a template or, from 1.36, for a resource that is named after the class.
    - expression: |-
        request.operation != 'CREATE' || variables.isAudited || variables.isAdmitted ||
        !dyn(object).metadata.?ownerReferences.orValue([]).exists(it, it.kind == 'Pod')
      message: >-
        Shardgate's webhook did not see this template when the pod was created; create the template first and then
        the pod again, or ask for a resource such as nvidia.com/gpu
    # The webhook guards and charges one pod at a time, even if a group's claim comes from one of its templates.
    - expression: |-
        request.operation != 'CREATE' || variables.isAudited ||
        !dyn(object).metadata.?ownerReferences.orValue([]).exists(it,
          it.kind == 'PodGroup' && it.apiVersion.startsWith('scheduling.k8s.io/'))
      message: >-
        Shardgate cannot guard or charge a claim that a PodGroup shares; remove it from the group, and name the
        template in each pod
    - expression: |-
        request.operation != 'UPDATE' || !('shardgate.dev/admitted' in oldObject.metadata.?labels.orValue({})) ||
        variables.isAdmitted &&
        object.metadata.?annotations[?'resource.kubernetes.io/pod-claim-name'] ==
          oldObject.metadata.?annotations[?'resource.kubernetes.io/pod-claim-name'] &&
        variables.owners.all(uid, dyn(oldObject).metadata.?ownerReferences.orValue([]).exists(it, it.uid == uid)) &&
        object.?status.?reservedFor.orValue([]).all(it, it.uid in variables.owners ||
          oldObject.?status.?reservedFor.orValue([]).exists(old, old.uid == it.uid))
      message: a claim that Shardgate made is for one pod alone; ask for a device in the other pod too
---
# RBAC would let the webhook create and delete any claim. It only swaps one of ours for a wider one.
{{ include "shardgate.policy" (list . "shardgate-webhook-claims") }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceclaims], operations: [CREATE, DELETE]}
  matchConditions:
    - name: from-the-webhook
      expression: request.userInfo.username == '{{ $webhook }}'
  variables:
    - {name: claim, expression: "dyn(object == null ? oldObject : object)"}
  validations:
    - expression: |-
        'shardgate.dev/admitted' in variables.claim.metadata.?labels.orValue({}) &&
        !variables.claim.?status.?allocation.hasValue() &&
        variables.claim.spec.devices.requests.all(it,
          (has(it.exactly) ? [it.exactly] : it.firstAvailable).all(choice, choice.deviceClassName == 'gpu.shardgate.dev'))
      message: the Shardgate webhook may create and delete only its own claims, and only while they are unallocated
---
# Only the webhook may write our templates, and it may write no others.
{{ include "shardgate.policy" (list . "shardgate-templates") }}
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        resources: [resourceclaimtemplates]
        operations: [CREATE, UPDATE, DELETE]
  variables:
    - {name: isWebhook, expression: "request.userInfo.username == '{{ $webhook }}'"}
    - {name: template, expression: "dyn(object == null ? oldObject : object)"}
    - {name: hasOurName, expression: "variables.template.metadata.name.startsWith('shardgate-')"}
  validations:
    - expression: "!variables.isWebhook || variables.hasOurName"
      message: the Shardgate webhook may write only templates whose names start with shardgate-
    # `doctor` tests the feature gate by a dry run, and a namespace's deletion needs DELETE.
    - expression: |-
        variables.isWebhook || request.operation == 'DELETE' || request.?dryRun.orValue(false) ||
        !variables.hasOurName && !('shardgate.dev/admitted' in variables.template.spec.?metadata.?labels.orValue({}))
      message: names that start with shardgate-, and the label shardgate.dev/admitted, are reserved; choose others
{{- end }}
