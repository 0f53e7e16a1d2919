# The three basic mutations, inside the API server. The benchmark adds the chart's matchConditions.
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicy
metadata:
  name: policy
spec:
  matchConstraints:
    namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: policy}}
    resourceRules: [{apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}]
  reinvocationPolicy: IfNeeded
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: |-
          (has(object.spec.runtimeClassName) ? [] :
            [JSONPatch{op: "add", path: "/spec/runtimeClassName", value: "nvidia"}]) +
          (object.spec.terminationGracePeriodSeconds != 30 ? [] :
            [JSONPatch{op: "add", path: "/spec/terminationGracePeriodSeconds", value: 120}]) +
          object.spec.containers.transformList(i, c, c.?securityContext.?privileged.orValue(false),
            JSONPatch{op: "remove", path: "/spec/containers/" + string(i) + "/securityContext/privileged"})
