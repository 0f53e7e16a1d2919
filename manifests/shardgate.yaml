# Rendered from chart/ by `make manifests`. Edit the chart, not this file.
apiVersion: v1
kind: Namespace
metadata:
  name: shardgate-system
  labels:
    # The plugin mounts host paths.
    pod-security.kubernetes.io/enforce: privileged
---
# GKE admits a pod of a critical class only where a quota names that class. This one limits nothing.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: shardgate-critical-pods
  namespace: shardgate-system
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.1.0
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: ["system-node-critical","system-cluster-critical"]}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: shardgate-webhook
  namespace: shardgate-system
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.1.0
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: shardgate
      app.kubernetes.io/component: webhook
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: shardgate-plugin
  namespace: shardgate-system
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.1.0
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: shardgate-webhook
  namespace: shardgate-system
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.1.0
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: shardgate
  namespace: shardgate-system
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.1.0
data:
  config.yaml: |
    version: 1
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: shardgate-plugin
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.1.0
rules:
  # The plugin reads, taints, labels and annotates its own Node. A ValidatingAdmissionPolicy allows no other change.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch]
  # The plugin reads pods to name the holders of shards, and to learn when they have ended.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: shardgate-webhook
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.1.0
rules:
  - apiGroups: [node.k8s.io]
    resources: [runtimeclasses]
    verbs: [list, watch]
  # The webhook reads Nodes to learn which resources they offer.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  # The webhook reads LimitRanges, because their defaults and bounds affect the requests that it renames.
  - apiGroups: [""]
    resources: [limitranges]
    verbs: [list, watch]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [shardgate]
    verbs: [get, list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: shardgate-plugin
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.1.0
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: shardgate-plugin}
subjects:
  - {kind: ServiceAccount, name: shardgate-plugin, namespace: "shardgate-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: shardgate-webhook
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.1.0
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: shardgate-webhook}
subjects:
  - {kind: ServiceAccount, name: shardgate-webhook, namespace: "shardgate-system"}
---
# Both binaries watch the ConfigMap, because its mounted volume can be a minute out of date.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: shardgate-config
  namespace: shardgate-system
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.1.0
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [shardgate]
    verbs: [list, watch]
---
# OpenShift's default constraints forbid host paths and the host's network. On other platforms this role has no effect.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: shardgate-plugin-scc
  namespace: shardgate-system
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.1.0
rules:
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [privileged]
    verbs: [use]
---
# Kubernetes keeps the Events of a Node in this namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: shardgate-plugin-events
  namespace: default
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.1.0
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: shardgate-webhook
  namespace: shardgate-system
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.1.0
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [shardgate-webhook-tls]
    verbs: [get, list, watch, update]
  # RBAC cannot limit `create` to a name.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: shardgate-config
  namespace: shardgate-system
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.1.0
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: shardgate-config}
subjects:
  - {kind: ServiceAccount, name: shardgate-plugin, namespace: "shardgate-system"}
  - {kind: ServiceAccount, name: shardgate-webhook, namespace: "shardgate-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: shardgate-plugin-scc
  namespace: shardgate-system
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.1.0
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: shardgate-plugin-scc}
subjects:
  - {kind: ServiceAccount, name: shardgate-plugin, namespace: "shardgate-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: shardgate-plugin-events
  namespace: default
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.1.0
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: shardgate-plugin-events}
subjects:
  - {kind: ServiceAccount, name: shardgate-plugin, namespace: "shardgate-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: shardgate-webhook
  namespace: shardgate-system
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.1.0
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: shardgate-webhook}
subjects:
  - {kind: ServiceAccount, name: shardgate-webhook, namespace: "shardgate-system"}
---
apiVersion: v1
kind: Service
metadata:
  name: shardgate-webhook
  namespace: shardgate-system
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.1.0
spec:
  selector:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/component: webhook
  ports:
    - {name: https, port: 443, targetPort: https}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: shardgate-plugin
  namespace: shardgate-system
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.1.0
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: shardgate
      app.kubernetes.io/component: plugin
  updateStrategy:
    type: RollingUpdate
    # The kubelet drops a new registration when an older one for the same resource ends.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels:
        app.kubernetes.io/component: plugin
        app.kubernetes.io/name: shardgate
    spec:
      serviceAccountName: shardgate-plugin
      priorityClassName: "system-node-critical"
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: shardgate.dev/plugin
                operator: NotIn
                values:
                - paused
      tolerations:
        - {key: shardgate.dev/relayout, operator: Exists}
        - operator: Exists
      containers:
        - name: plugin
          image: "shardgate:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [shardgate-plugin, serve]
          env:
            - {name: SHARDGATE_CONFIG, value: /etc/shardgate/config.yaml}
            - {name: SHARDGATE_CONFIG_MAP, value: shardgate}
            - {name: SHARDGATE_HOST_ROOT, value: /host}
            - {name: SHARDGATE_LOG_LEVEL, value: "info"}
            - {name: SHARDGATE_LOG_FORMAT, value: text}
            - {name: SHARDGATE_OPS_LISTEN, value: "[::]:8081"}
            - {name: SHARDGATE_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          # The default path would put a file into the host's /dev.
          terminationMessagePath: /run/termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          ports:
            - {name: ops, containerPort: 8081}
          readinessProbe:
            httpGet: {path: /readyz, port: ops}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: ops}
            timeoutSeconds: 5
          resources:
            limits:
              memory: 256Mi
            requests:
              cpu: 5m
              memory: 16Mi
          securityContext:
            # The kubelet's directory belongs to root.
            runAsUser: 0
            readOnlyRootFilesystem: true
            # Only a privileged container can open device nodes that no plugin has given it.
            privileged: true
          volumeMounts:
            - {name: config, mountPath: /etc/shardgate, readOnly: true}
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: cdi, mountPath: /var/run/cdi}
            - {name: state, mountPath: /var/lib/shardgate}
            - {name: dev, mountPath: /dev}
      volumes:
        - {name: config, configMap: {name: shardgate}}
        - {name: host, hostPath: {path: /, type: Directory}}
        - {name: plugins, hostPath: {path: "/var/lib/kubelet/device-plugins", type: Directory}}
        - {name: cdi, hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/shardgate, type: DirectoryOrCreate}}
        - {name: dev, hostPath: {path: /dev, type: Directory}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shardgate-webhook
  namespace: shardgate-system
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.1.0
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: shardgate
      app.kubernetes.io/component: webhook
  template:
    metadata:
      labels:
        app.kubernetes.io/component: webhook
        app.kubernetes.io/name: shardgate
    spec:
      serviceAccountName: shardgate-webhook
      priorityClassName: "system-cluster-critical"
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: shardgate
              app.kubernetes.io/component: webhook
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: shardgate
              app.kubernetes.io/component: webhook
      # No user is set, so the pod runs as the image's user or as one that the platform assigns.
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: webhook
          image: "shardgate:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [shardgate-webhook, serve]
          args:
            - --config=/etc/shardgate/config.yaml
            - --config-map=shardgate
            - --log-level=info
            - --log-format=text
            - --shutdown-delay=5s
          env:
            - {name: SHARDGATE_LISTEN, value: "[::]:8443"}
            - {name: SHARDGATE_OPS_LISTEN, value: "[::]:8080"}
          ports:
            - {name: https, containerPort: 8443}
            - {name: ops, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: ops}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: ops}
            timeoutSeconds: 5
          resources:
            limits:
              memory: 128Mi
            requests:
              cpu: 10m
              memory: 32Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/shardgate, readOnly: true}
      volumes:
        - {name: config, configMap: {name: shardgate}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: shardgate
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.1.0
  annotations:
    admissions.enforcer/disabled: "true"
webhooks:
  - name: pods.shardgate.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    timeoutSeconds: 5
    clientConfig:
      service: {name: shardgate-webhook, namespace: "shardgate-system", path: /mutate}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/ephemeralcontainers], operations: [UPDATE], scope: Namespaced}
    namespaceSelector:
      matchExpressions:
      - key: kubernetes.io/metadata.name
        operator: NotIn
        values:
        - shardgate-system
    matchConditions:
      - name: not-a-mirror-pod
        expression: "!('kubernetes.io/config.mirror' in object.metadata.?annotations.orValue({}))"
      - name: kind-of-pod
        expression: |-
          [object.spec.?containers.orValue([]), object.spec.?initContainers.orValue([])].exists(list,
            dyn(list) != null && list.exists(c,
              [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(asked,
                asked.exists(name, name.contains('/') && asked[name] != '0' &&
                  name.matches('^((nvidia[.]com/gpu|amd[.]com/gpu|huawei[.]com/npu|cambricon[.]com/mlu|hygon[.]com/dcu|iluvatar[.]com/gpu|metax-tech[.]com/gpu|mthreads[.]com/gpu|alibabacloud[.]com/ppu)([.][^/]*|[0-9]*)|(nvidia[.]com/mig|huawei[.]com/vnpu)-[^/]*)$'))))) ||
          object.metadata.?annotations.orValue({}).exists(key, key in [
            'gpustack.ai/devices', 'nvidia.com/devices', 'amd.com/devices', 'huawei.com/devices', 'cambricon.com/devices',
            'hygon.com/devices', 'iluvatar.ai/devices', 'metax-tech.com/devices', 'mthreads.com/devices', 'alibabacloud.com/devices'])
---
# RBAC would let the plugin change anything on any Node. This policy limits it to its own taint, labels
# and annotations, on the Node that it runs on.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: shardgate-plugin
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.1.0
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE]}
  matchConditions:
    - name: from-the-plugin
      expression: request.userInfo.username == 'system:serviceaccount:shardgate-system:shardgate-plugin'
  variables:
    - {name: new, expression: dyn(object)}
    - {name: old, expression: dyn(oldObject)}
  validations:
    - expression: |-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.metadata.name]
      message: the Shardgate plugin may change only the Node that it runs on
    - expression: |-
        ['finalizers', 'ownerReferences'].all(key, variables.new.metadata[?key] == variables.old.metadata[?key]) &&
        [variables.new, variables.old].all(it, it.metadata.?annotations.orValue({}).all(key, key in ["shardgate.dev/injection","huawei.com/node-vnpu-register","huawei.com/node-vnpu-handshake","huawei.com/node-npu-topology","vnpu/mutex.lock"] ||
          variables.new.metadata.?annotations[?key] == variables.old.metadata.?annotations[?key])) &&
        ["huawei.com/node-vnpu-register","huawei.com/node-vnpu-handshake","huawei.com/node-npu-topology","vnpu/mutex.lock"].all(key,
          !variables.new.metadata.?annotations[?key].hasValue() ||
          variables.new.metadata.?annotations[?key] == variables.old.metadata.?annotations[?key]) &&
        [variables.new.spec, variables.old.spec].all(spec, spec.all(key,
          key == 'taints' || variables.new.spec[?key] == variables.old.spec[?key])) &&
        variables.new.spec.?taints.orValue([]).filter(t, t.key != 'shardgate.dev/relayout' || t.effect != 'NoSchedule') ==
        variables.old.spec.?taints.orValue([]).filter(t, t.key != 'shardgate.dev/relayout' || t.effect != 'NoSchedule')
      message: the Shardgate plugin may change only the taint shardgate.dev/relayout:NoSchedule
    - expression: |-
        [variables.new, variables.old].all(it, it.metadata.?labels.orValue({}).all(key,
          key.matches('^shardgate[.]dev/(vendor|[a-z]+[.](model|memory-mib|count))$') ||
          variables.new.metadata.?labels[?key] == variables.old.metadata.?labels[?key]))
      message: the Shardgate plugin may change only the labels that describe its devices
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: shardgate-plugin
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.1.0
spec:
  policyName: shardgate-plugin
  validationActions: [Deny]
