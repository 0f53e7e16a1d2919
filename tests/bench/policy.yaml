# The three basic mutations, inside the API server. It is as cheap as one can be that picks its pods.
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicy
metadata:
  name: policy
spec:
  matchConstraints:
    namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: policy}}
    resourceRules: [{apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}]
  matchConditions:
    - name: accelerator-pod
      expression: object.spec.containers.exists(c, 'nvidia.com/gpu.shared' in c.resources.?limits.orValue({}))
  reinvocationPolicy: Never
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
