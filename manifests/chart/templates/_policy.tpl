{{/* What the ValidatingAdmissionPolicies share. */}}

{{/*
A policy's binding, and then the policy itself up to its `spec`, which the caller continues. Takes a list of the root and
the name.
*/}}
{{- define "shardgate.policy" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ last . }}
  labels:
    {{- include "shardgate.labels" (first .) | nindent 4 }}
spec:
  policyName: {{ last . }}
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ last . }}
  labels:
    {{- include "shardgate.labels" (first .) | nindent 4 }}
spec:
  failurePolicy: Fail
{{- end }}

{{/* The part of a spec that selects one server's updates. Takes a dict of root, server and resource. */}}
{{- define "shardgate.updatesBy" -}}
matchConstraints:
  resourceRules:
    - {apiGroups: [""], apiVersions: [v1], resources: [{{ .resource }}], operations: [UPDATE]}
matchConditions:
  - name: from-the-{{ .server }}
    expression: request.userInfo.username == 'system:serviceaccount:{{ .root.Release.Namespace }}:shardgate-{{ .server }}'
variables:
  - {name: new, expression: dyn(object)}
  - {name: old, expression: dyn(oldObject)}
{{- end }}

{{/* The part of a spec that selects the evictions of the given user. */}}
{{- define "shardgate.evictionsBy" -}}
matchConstraints:
  resourceRules:
    - {apiGroups: [""], apiVersions: [v1], resources: [pods/eviction], operations: [CREATE]}
matchConditions:
  - name: from-the-webhook
    expression: request.userInfo.username == '{{ . }}'
{{- end }}

{{/* This CEL is true if the old and new metadata differ only in labels and in the given annotations. */}}
{{- define "shardgate.sameMetadata" -}}
['finalizers', 'ownerReferences'].all(key, variables.new.metadata[?key] == variables.old.metadata[?key]) &&
[variables.new, variables.old].all(it, it.metadata.?annotations.orValue({}).all(key, key in {{ toJson . }} ||
  variables.new.metadata.?annotations[?key] == variables.old.metadata.?annotations[?key]))
{{- end }}

{{/*
This CEL is true if a Node changes only in some amounts and annotations. Takes a list of the CEL that holds for those
amounts, which can read `key` and `name`, and then the annotations.
*/}}
{{- define "shardgate.onlyAmountsChange" -}}
{{ include "shardgate.sameMetadata" (rest .) }} &&
variables.new.metadata.?labels == variables.old.metadata.?labels &&
[variables.new.status, variables.old.status].all(status, status.all(key,
  key in ['capacity', 'allocatable'] ?
    status[key].all(name, variables.new.status[?key][?name] == variables.old.status[?key][?name] ||
      {{ first . }}) :
    variables.new.status[?key] == variables.old.status[?key]))
{{- end }}
