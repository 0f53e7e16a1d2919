# Rendered from chart/ by `make manifests`. Edit the chart, not this file.
apiVersion: v1
kind: Namespace
metadata:
  name: shardgate-system
  labels:
    # The plugin mounts host paths.
    pod-security.kubernetes.io/enforce: privileged
---
# A reservation is a pod that holds one whole `dynamic` device, so that slices may use it; see docs/dynamic.md.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: shardgate-reservation
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
description: Keeps other pods from preempting the pods that hold devices for Shardgate's slices.
value: 1000000000
preemptionPolicy: Never
---
# GKE admits a pod of a critical class only where a quota names that class. This one limits nothing.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: shardgate-critical-pods
  namespace: shardgate-system
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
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
    app.kubernetes.io/version: 0.3.0-dev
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
    app.kubernetes.io/version: 0.3.0-dev
---
# It has no permissions.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: shardgate-reservation
  namespace: shardgate-system
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: shardgate-webhook
  namespace: shardgate-system
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: shardgate
  namespace: shardgate-system
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
  annotations:
    # While this is false, the webhook refuses an edit that sets `reclaimIdle`.
    shardgate.dev/usage: "false"
data:
  config.yaml: |
    version: 1
---
# The webhook copies each good configuration here. A server that starts during a bad one reads the copy.
apiVersion: v1
kind: ConfigMap
metadata:
  name: shardgate-last-good
  namespace: shardgate-system
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
---
# The webhook lists here each vendor that a Node has ever shown, so that it guards pods while a pool has no node.
apiVersion: v1
kind: ConfigMap
metadata:
  name: shardgate-vendors
  namespace: shardgate-system
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
---
# Bind a scraper to this role, with a ClusterRoleBinding, to let it read the status and the metrics that name pods.
# The API server serves no such resource, so the role opens nothing else.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: shardgate-ops-reader
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
rules:
  - apiGroups: [shardgate.dev]
    resources: [ops]
    verbs: [get]
---
# The servers ask the API server who has sent a token, and whether that user has the role above.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: shardgate-ops-reviewer
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
rules:
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: shardgate-plugin
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
rules:
  # The plugin reads, taints, labels and annotates its own Node. A ValidatingAdmissionPolicy allows no other change.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch]
  # It zeroes the counts of devices that its Node has kept from before a reimage. A policy allows no other change.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  # The plugin reads pods to name the holders of shards, and to learn when they have ended. It writes on
  # each holder which devices it has, and a ValidatingAdmissionPolicy allows no other change.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, patch]
  # For `mode: dynamic`. A device may still be draining after its rule is gone, so these do not depend on the rules.
  # A ValidatingAdmissionPolicy limits the plugin to its own node's slice.
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  # For the Events on its Node, and on a pod whose device fails or whose slice overruns.
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: shardgate-webhook
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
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
  # A quota on devices cannot count a claim, so the webhook refuses claims beside one.
  - apiGroups: [""]
    resources: [resourcequotas]
    verbs: [list, watch]
  # The labels of a namespace pick its overrides.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  # Warnings about a controller's pods become Events on its Deployment or CronJob. The planner writes its own on pods.
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
  - apiGroups: [apps, batch]
    resources: [replicasets, jobs]
    verbs: [get]
  # For the counter of `admission.memoryQuota`, and the planner's holds. A ValidatingAdmissionPolicy allows no other change.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  # For `mode: dynamic`. A ValidatingAdmissionPolicy lets the webhook write only its own templates.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaimtemplates]
    verbs: [get, list, watch, create, patch, delete]
  # The planner reads what pods wait for, and where they could run. Another policy limits what it deletes.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, delete]
  # For `admission.preemption` and `admission.reclaimIdle`. Two policies limit it to accelerator pods.
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [list, watch]
  # It replaces a waiting percentage's claim when a new size of device joins. A policy allows no other write.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get, list, watch, create, delete]
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses]
    resourceNames: [gpu.shardgate.dev]
    verbs: [list, watch, create, patch]
  # The webhook reports a missing registration, and publishes its CA if it issues its own.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [shardgate]
    verbs: [get, list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: shardgate-ops-reviewer
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: shardgate-ops-reviewer}
subjects:
  - {kind: ServiceAccount, name: shardgate-plugin, namespace: "shardgate-system"}
  - {kind: ServiceAccount, name: shardgate-webhook, namespace: "shardgate-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: shardgate-plugin
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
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
    app.kubernetes.io/version: 0.3.0-dev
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
    app.kubernetes.io/version: 0.3.0-dev
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [shardgate]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [shardgate-last-good]
    verbs: [get]
---
# OpenShift's default constraints forbid host paths and the host's network. On other platforms this role has no effect.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: shardgate-plugin-scc
  namespace: shardgate-system
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
rules:
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [privileged]
    verbs: [use]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: shardgate-webhook
  namespace: shardgate-system
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [shardgate-last-good, shardgate-vendors]
    verbs: [list, watch, patch]
  # To see whether an edit of a Node's labels would stop its plugin.
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [shardgate-plugin]
    verbs: [get]
  # For reservations. ValidatingAdmissionPolicies let the webhook write no other pod.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, patch]
  - apiGroups: [""]
    resources: [pods/resize]
    verbs: [patch]
  - apiGroups: [""]
    resources: [podtemplates]
    resourceNames: [shardgate-reservation]
    verbs: [list, watch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [shardgate-planner]
    verbs: [get, create, patch, update]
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
    app.kubernetes.io/version: 0.3.0-dev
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
    app.kubernetes.io/version: 0.3.0-dev
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: shardgate-plugin-scc}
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
    app.kubernetes.io/version: 0.3.0-dev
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
    app.kubernetes.io/version: 0.3.0-dev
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
    app.kubernetes.io/version: 0.3.0-dev
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: shardgate
      app.kubernetes.io/component: plugin
  updateStrategy:
    type: RollingUpdate
    # The new pod gets ready beside the old one, which keeps serving if it never does.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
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
      # The plugin takes at most 59 s to hand over.
      terminationGracePeriodSeconds: 60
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
          image: "shardgate:0.3.0-dev"
          imagePullPolicy: IfNotPresent
          command: [shardgate-plugin, supervise]
          env:
            - {name: SHARDGATE_CONFIG, value: /etc/shardgate/config.yaml}
            - {name: SHARDGATE_CONFIG_MAP, value: shardgate}
            - {name: SHARDGATE_HANDOVER_WAIT, value: 10s}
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
              cpu: 0
              memory: 0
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
            - {name: registry, mountPath: /var/lib/kubelet/plugins_registry}
            - {name: cdi, mountPath: /var/run/cdi}
            - {name: state, mountPath: /var/lib/shardgate}
            - {name: dev, mountPath: /dev}
      volumes:
        - {name: config, configMap: {name: shardgate}}
        - {name: host, hostPath: {path: /, type: Directory}}
        - {name: plugins, hostPath: {path: "/var/lib/kubelet/device-plugins", type: Directory}}
        - {name: registry, hostPath: {path: "/var/lib/kubelet/plugins_registry", type: DirectoryOrCreate}}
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
    app.kubernetes.io/version: 0.3.0-dev
spec:
  replicas: 2
  # kube-proxy routes to a replica up to a second after it is ready, and `helm --wait` should cover that.
  minReadySeconds: 2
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
      # After an outage of the API server, an ending replica serves on for up to 130 s.
      terminationGracePeriodSeconds: 145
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
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: webhook
          image: "shardgate:0.3.0-dev"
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
              memory: 512Mi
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
    app.kubernetes.io/version: 0.3.0-dev
  annotations:
    admissions.enforcer/disabled: "true"
webhooks:
  - name: pods.shardgate.dev
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    timeoutSeconds: 5
    # Warnings about a controller's pod become Events, and a valid pod gets its claims' templates.
    sideEffects: NoneOnDryRun
    reinvocationPolicy: IfNeeded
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
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: shardgate
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
  annotations:
    admissions.enforcer/disabled: "true"
webhooks:
  - name: pods.shardgate.dev
    admissionReviewVersions: [v1]
    failurePolicy: Fail
    timeoutSeconds: 5
    # Warnings about a controller's pod become Events, and a valid pod gets its claims' templates.
    sideEffects: NoneOnDryRun
    clientConfig:
      service: {name: shardgate-webhook, namespace: "shardgate-system", path: /validate}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE, UPDATE], scope: Namespaced}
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
      # No other update reaches the webhook, so none can be blocked while it is down.
      - name: could-add-a-device
        expression: |-
          request.operation == 'CREATE' || request.?subResource.orValue('') != '' ||
          object.metadata.?annotations.orValue({}).exists(key, key.matches('^(cdi[.]k8s[.]io|nvidia[.]cdi[.]k8s[.]io)(/|$)') &&
            object.metadata.?annotations[?key] != oldObject.metadata.?annotations[?key])
      - name: kind-of-pod
        expression: |-
          [object.spec.?containers.orValue([]), object.spec.?initContainers.orValue([])].exists(list,
            dyn(list) != null && list.exists(c,
              [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(asked,
                asked.exists(name, name.contains('/') && asked[name] != '0' &&
                  name.matches('^((nvidia[.]com/gpu|amd[.]com/gpu|huawei[.]com/npu|cambricon[.]com/mlu|hygon[.]com/dcu|iluvatar[.]com/gpu|metax-tech[.]com/gpu|mthreads[.]com/gpu|alibabacloud[.]com/ppu)([.][^/]*|[0-9]*)|nvidia[.]com/mig-[^/]*|nvidia[.]com/gpumem|nvidia[.]com/gpucores|nvidia[.]com/gpumem-percentage|amd[.]com/gpumem|amd[.]com/gpucores|amd[.]com/gpumem-percentage|huawei[.]com/vnpu-[^/]*)$'))))) ||
          object.spec.?resourceClaims.orValue([]).exists(claim,
            has(claim.resourceClaimTemplateName) && claim.resourceClaimTemplateName.startsWith('shardgate-')) ||
          object.metadata.?annotations.orValue({}).exists(key, key in ["nvidia.com/devices","amd.com/devices","huawei.com/devices","cambricon.com/devices","hygon.com/devices","iluvatar.ai/devices","metax-tech.com/devices","mthreads.com/devices","alibabacloud.com/devices","gpustack.ai/devices"]) ||
          [object.spec.?containers.orValue([]), object.spec.?initContainers.orValue([]), object.spec.?ephemeralContainers.orValue([])].exists(list,
            dyn(list) != null && list.exists(c, (
              object.spec.?runtimeClassName.orValue('').matches('^(nvidia|amd|ascend|cambricon|iluvatar|mthreads|nvidia-.*)$') ||
              object.metadata.?annotations.orValue({}).exists(key, key.matches('^(cdi[.]k8s[.]io|nvidia[.]cdi[.]k8s[.]io)(/|$)')) ||
              c.?env.orValue([]).exists(e, (e.?name.orValue('') in ["AMD_VISIBLE_DEVICES","ASCEND_VISIBLE_DEVICES","CAMBRICON_VISIBLE_DEVICES","HYGON_VISIBLE_DEVICES","IX_VISIBLE_DEVICES","MTHREADS_VISIBLE_DEVICES","NVIDIA_GDRCOPY","NVIDIA_GDS","NVIDIA_IMEX_CHANNELS","NVIDIA_MIG_CONFIG_DEVICES","NVIDIA_MIG_MONITOR_DEVICES","NVIDIA_MOFED","NVIDIA_NVSWITCH","NVIDIA_VISIBLE_DEVICES"] ||
                e.?name.orValue('').matches('^(DOCKER_RESOURCE_|NVIDIA_GPU_MEMORY_)')) &&
                (has(e.valueFrom) || !(e.?value.orValue('') in ['', 'void']))) ||
              c.?volumeMounts.orValue([]).exists(m, m.?mountPath.orValue('').matches('nvidia-container-devices'))) &&
              !c.?securityContext.?privileged.orValue(false) &&
              !object.spec.?volumes.orValue([]).exists(v, v.?hostPath.?path.orValue('').matches(
                '^(/var/lib/kubelet|/var/lib/k0s/kubelet|/var/snap/microk8s/common/var/lib/kubelet)(/(pod-resources|device-plugins)(/.*)?|/)?$') &&
                c.?volumeMounts.orValue([]).exists(m, m.?name == v.?name))))
  - name: config.shardgate.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    # A webhook that is down must not block the edit that would repair it.
    failurePolicy: Ignore
    timeoutSeconds: 5
    clientConfig:
      service: {name: shardgate-webhook, namespace: "shardgate-system", path: /validate-config}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [configmaps], operations: [CREATE, UPDATE], scope: Namespaced}
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: "shardgate-system"}
    matchConditions:
      - name: ours
        expression: object.metadata.?name.orValue('') == 'shardgate'
      # An upgrade stores the ConfigMap first, and it may have keys that this release does not know.
      - name: of-this-release
        expression: |-
          object.metadata.?labels[?'app.kubernetes.io/version'].orValue('0.3.0-dev') == '0.3.0-dev'
  # These two refuse an edit that would take the plugin off a node where pods have claims.
  - name: nodes.shardgate.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 5
    clientConfig:
      service: {name: shardgate-webhook, namespace: "shardgate-system", path: /validate-departure}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE], scope: Cluster}
    matchConditions:
      - name: labels-of-a-node-with-a-reserved-device
        expression: |-
          object.metadata.?labels != oldObject.metadata.?labels &&
          oldObject.metadata.?annotations[?'shardgate.dev/dynamic-devices'].orValue('').contains('"state":"reserved"')
  - name: plugin.shardgate.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 5
    clientConfig:
      service: {name: shardgate-webhook, namespace: "shardgate-system", path: /validate-departure}
    rules:
      - {apiGroups: [apps], apiVersions: [v1], resources: [daemonsets], operations: [UPDATE, DELETE], scope: Namespaced}
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: "shardgate-system"}
    matchConditions:
      - name: could-stop-a-plugin
        expression: |-
          oldObject.metadata.name == 'shardgate-plugin' && (object == null ?
            dyn(request.options).?propagationPolicy.orValue('') != 'Orphan' :
            ['nodeSelector', 'affinity'].exists(key, object.spec.template.spec[?key] != oldObject.spec.template.spec[?key]))
---
# The webhook adds the device, and the waiting pod's tolerations and choice of nodes. This object owns the reservations.
apiVersion: v1
kind: PodTemplate
metadata:
  name: shardgate-reservation
  namespace: shardgate-system
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
template:
  metadata:
    labels:
      app.kubernetes.io/component: reservation
      app.kubernetes.io/name: shardgate
      sidecar.istio.io/inject: "false"
    annotations:
      cluster-autoscaler.kubernetes.io/safe-to-evict: "true"
      linkerd.io/inject: disabled
  spec:
    priorityClassName: shardgate-reservation
    serviceAccountName: shardgate-reservation
    automountServiceAccountToken: false
    enableServiceLinks: false
    # An evicted reservation holds its device for this long, or until the plugin has retired the device's ID.
    terminationGracePeriodSeconds: 30
    
    securityContext:
      runAsNonRoot: true
      seccompProfile:
        type: RuntimeDefault
    containers:
      - name: reservation
        image: "shardgate:0.3.0-dev"
        imagePullPolicy: IfNotPresent
        command: [shardgate-webhook, hold]
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: shardgate-claims
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        resources: [resourceclaims, resourceclaims/status]
        operations: [CREATE, UPDATE]
    namespaceSelector:
      matchExpressions:
      - key: kubernetes.io/metadata.name
        operator: NotIn
        values:
        - shardgate-system
  matchConditions:
    - name: of-our-class
      expression: |-
        object.spec.?devices.?requests.orValue([]).exists(it, it.?exactly.?deviceClassName.orValue('') == 'gpu.shardgate.dev' ||
          it.?firstAvailable.orValue([]).exists(choice, choice.deviceClassName == 'gpu.shardgate.dev'))
  variables:
    - name: isAudited
      expression: "false"
    - {name: isAdmitted, expression: "'shardgate.dev/admitted' in object.metadata.?labels.orValue({})"}
    - {name: owners, expression: "dyn(object).metadata.?ownerReferences.orValue([]).map(it, it.uid)"}
    # The claim controller and administrators may write a claim's status, and tenants may not.
    - name: isTrusted
      expression: |-
        request.userInfo.username == 'system:serviceaccount:shardgate-system:shardgate-webhook' ||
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
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: shardgate-webhook-claims
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceclaims], operations: [CREATE, DELETE]}
  matchConditions:
    - name: from-the-webhook
      expression: request.userInfo.username == 'system:serviceaccount:shardgate-system:shardgate-webhook'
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
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: shardgate-templates
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        resources: [resourceclaimtemplates]
        operations: [CREATE, UPDATE, DELETE]
  variables:
    - {name: isWebhook, expression: "request.userInfo.username == 'system:serviceaccount:shardgate-system:shardgate-webhook'"}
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
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: shardgate-evictions
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/eviction], operations: [CREATE]}
  matchConditions:
    - name: from-the-webhook
      expression: request.userInfo.username == 'system:serviceaccount:shardgate-system:shardgate-webhook'
  validations:
    - expression: "!(request.namespace in ['shardgate-system'])"
      message: the Shardgate webhook may evict nothing in its own namespace, or in an exempt one
    - expression: |-
        'shardgate.dev/planned' in object.metadata.?labels.orValue({}) &&
        object.?deleteOptions.?preconditions.?uid.hasValue() &&
        dyn(object).deleteOptions.all(key, key in ['preconditions', 'dryRun'])
      message: the Shardgate webhook may evict a pod only by its UID, and with the pod's own grace period
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: shardgate-victims
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: v1, kind: Pod}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/eviction], operations: [CREATE]}
  matchConditions:
    - name: from-the-webhook
      expression: request.userInfo.username == 'system:serviceaccount:shardgate-system:shardgate-webhook'
    - name: of-this-pod
      expression: params.metadata.name == request.name
  validations:
    - expression: |-
        params.spec.?resourceClaims.orValue([]).exists(it, it.?resourceClaimTemplateName.orValue('').startsWith('shardgate-')) ||
        (params.spec.containers + params.spec.?initContainers.orValue([])).exists(it, it.?resources.?limits.orValue({}).exists(name,
          ["nvidia.com/gpu","amd.com/gpu","huawei.com/npu","cambricon.com/mlu","hygon.com/dcu","iluvatar.com/gpu","metax-tech.com/gpu","mthreads.com/gpu","alibabacloud.com/ppu"].exists(base, name in [base, base + '.dynamic'])))
      message: the Shardgate webhook may evict only pods that ask for a slice or a whole device
    - expression: params.spec.?priority.orValue(0) <= 1000000000
      message: the Shardgate webhook may not evict a pod of a system PriorityClass
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: shardgate-plugin-pods
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}
  matchConditions:
    - name: from-the-plugin
      expression: request.userInfo.username == 'system:serviceaccount:shardgate-system:shardgate-plugin'
  variables:
    - {name: new, expression: dyn(object)}
    - {name: old, expression: dyn(oldObject)}
  validations:
    - expression: |-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.spec.?nodeName.orValue('')] &&
        object.spec == oldObject.spec && object.metadata.?labels == oldObject.metadata.?labels &&
        ['finalizers', 'ownerReferences'].all(key, variables.new.metadata[?key] == variables.old.metadata[?key]) &&
        [variables.new, variables.old].all(it, it.metadata.?annotations.orValue({}).all(key, key in ["shardgate.dev/held-devices","shardgate.dev/prepare-again"] ||
          variables.new.metadata.?annotations[?key] == variables.old.metadata.?annotations[?key]))
      message: the Shardgate plugin may change only the list of held devices of pods on its own node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: shardgate-plugin
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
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
        [variables.new, variables.old].all(it, it.metadata.?annotations.orValue({}).all(key, key in ["shardgate.dev/injection","shardgate.dev/dynamic-devices","shardgate.dev/cordon","huawei.com/node-vnpu-register","huawei.com/node-vnpu-handshake","huawei.com/node-npu-topology","vnpu/mutex.lock"] ||
          variables.new.metadata.?annotations[?key] == variables.old.metadata.?annotations[?key])) &&
        (variables.old.metadata.?annotations[?'shardgate.dev/cordon'].orValue('') == '' ||
          variables.new.metadata.?annotations[?'shardgate.dev/cordon'] == variables.old.metadata.?annotations[?'shardgate.dev/cordon']) &&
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
kind: ValidatingAdmissionPolicy
metadata:
  name: shardgate-plugin-slices
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceslices], operations: [CREATE, UPDATE, DELETE]}
  matchConditions:
    - name: from-the-plugin
      expression: request.userInfo.username == 'system:serviceaccount:shardgate-system:shardgate-plugin'
  variables:
    - {name: spec, expression: "dyn(object == null ? oldObject : object).spec"}
  validations:
    - expression: |-
        variables.spec.driver == 'gpu.shardgate.dev' && variables.spec.pool.name == variables.spec.?nodeName.orValue('') &&
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [variables.spec.pool.name]
      message: the Shardgate plugin may write only the ResourceSlice of gpu.shardgate.dev on its own node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: shardgate-plugin-status
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes/status], operations: [UPDATE]}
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
        [variables.new, variables.old].all(it, it.metadata.?annotations.orValue({}).all(key, key in [] ||
          variables.new.metadata.?annotations[?key] == variables.old.metadata.?annotations[?key])) &&
        variables.new.metadata.?labels == variables.old.metadata.?labels &&
        [variables.new.status, variables.old.status].all(status, status.all(key,
          key in ['capacity', 'allocatable'] ?
            status[key].all(name, variables.new.status[?key][?name] == variables.old.status[?key][?name] ||
              variables.new.status[?key][?name].orValue('') == '0' && name.split('/')[0] in ["nvidia.com","amd.com","huawei.com","cambricon.com","hygon.com","iluvatar.com","metax-tech.com","mthreads.com","alibabacloud.com"]) :
            variables.new.status[?key] == variables.old.status[?key]))
      message: in a Node's status, the Shardgate plugin may only zero the vendors' resources
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: shardgate-reservations
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  matchConditions:
    - name: from-the-webhook-or-like-a-reservation
      expression: |-
        request.userInfo.username == 'system:serviceaccount:shardgate-system:shardgate-webhook' ||
        object.spec.?priorityClassName.orValue('') == 'shardgate-reservation' ||
        object.metadata.?name.orValue('').startsWith('shardgate-reservation')
  variables:
    - {name: spec, expression: dyn(object).spec}
    - {name: container, expression: "variables.spec.containers[0]"}
  validations:
    - expression: request.userInfo.username == 'system:serviceaccount:shardgate-system:shardgate-webhook'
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
        variables.container.?env.orValue([]).all(it, it.name.lowerAscii().endsWith('_proxy') && !has(it.valueFrom)) &&
        !variables.container.?securityContext.?allowPrivilegeEscalation.orValue(true) &&
        !variables.container.securityContext.?privileged.orValue(false) &&
        !variables.container.securityContext.?capabilities.?add.hasValue()
      message: the Shardgate webhook may create no pod but a reservation, as the PodTemplate shardgate-reservation describes it
    - expression: |-
        variables.container.image == "shardgate:0.3.0-dev"
      message: >-
        a reservation must have the image that the ValidatingAdmissionPolicy shardgate-reservations names; if you have
        changed the image in the manifests, change it there too
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: shardgate-webhook-pods
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods, pods/resize], operations: [UPDATE, DELETE]}
  matchConditions:
    - name: from-the-webhook
      expression: request.userInfo.username == 'system:serviceaccount:shardgate-system:shardgate-webhook'
  variables:
    - {name: new, expression: dyn(object)}
    - {name: old, expression: dyn(oldObject)}
    - {name: isReservation, expression: "variables.old.spec.?priorityClassName.orValue('') == 'shardgate-reservation'"}
  validations:
    - expression: |-
        request.operation != 'UPDATE' || variables.isReservation &&
        (request.?subResource.orValue('') == 'resize' || variables.new.spec == variables.old.spec) &&
        variables.new.metadata.?labels == variables.old.metadata.?labels &&
        ['finalizers', 'ownerReferences'].all(key, variables.new.metadata[?key] == variables.old.metadata[?key]) &&
        [variables.new, variables.old].all(it, it.metadata.?annotations.orValue({}).all(key, key in ["shardgate.dev/released"] ||
          variables.new.metadata.?annotations[?key] == variables.old.metadata.?annotations[?key]))
      message: the Shardgate webhook may only resize and release its reservations
    - expression: |-
        request.operation != 'DELETE' || variables.isReservation ||
        variables.old.status.phase == 'Pending' && has(variables.old.spec.resourceClaims) &&
        variables.old.metadata.?ownerReferences.orValue([]).exists(it, it.?controller.orValue(false))
      message: the Shardgate webhook may delete only its reservations, and Pending pods that have a claim and a controller
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: shardgate-webhook
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes/status], operations: [UPDATE]}
  matchConditions:
    - name: from-the-webhook
      expression: request.userInfo.username == 'system:serviceaccount:shardgate-system:shardgate-webhook'
  variables:
    - {name: new, expression: dyn(object)}
    - {name: old, expression: dyn(oldObject)}
  validations:
    - expression: |-
        ['finalizers', 'ownerReferences'].all(key, variables.new.metadata[?key] == variables.old.metadata[?key]) &&
        [variables.new, variables.old].all(it, it.metadata.?annotations.orValue({}).all(key, key in ["shardgate.dev/holds"] ||
          variables.new.metadata.?annotations[?key] == variables.old.metadata.?annotations[?key])) &&
        variables.new.metadata.?labels == variables.old.metadata.?labels &&
        [variables.new.status, variables.old.status].all(status, status.all(key,
          key in ['capacity', 'allocatable'] ?
            status[key].all(name, variables.new.status[?key][?name] == variables.old.status[?key][?name] ||
              name == 'shardgate.dev/gpu-memory-mib') :
            variables.new.status[?key] == variables.old.status[?key]))
      message: the Shardgate webhook may change only the amount of shardgate.dev/gpu-memory-mib, and its holds
---
# The stock `edit` role may write claims and their templates. This policy lets a tenant have our devices only through
# a template that the webhook has made for a pod that it has guarded and charged.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: shardgate-claims
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
spec:
  policyName: shardgate-claims
  validationActions: [Deny]
---
# RBAC would let the webhook create and delete any claim. It only swaps one of ours for a wider one.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: shardgate-webhook-claims
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
spec:
  policyName: shardgate-webhook-claims
  validationActions: [Deny]
---
# Only the webhook may write our templates, and it may write no others.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: shardgate-templates
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
spec:
  policyName: shardgate-templates
  validationActions: [Deny]
---
# RBAC would let the webhook evict any pod, with no grace period. This policy judges the Eviction, and the next one its pod.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: shardgate-evictions
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
spec:
  policyName: shardgate-evictions
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: shardgate-victims
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
spec:
  policyName: shardgate-victims
  validationActions: [Deny]
  # An Eviction only names its pod, so the policy runs for each pod of the namespace. The label spares other evictions
  # that cost.
  paramRef: {selector: {}, parameterNotFoundAction: Deny}
  matchResources:
    objectSelector:
      matchExpressions: [{key: shardgate.dev/planned, operator: Exists}]
---
# RBAC would let the plugin change any pod. This policy limits it to its own annotations, on its own node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: shardgate-plugin-pods
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
spec:
  policyName: shardgate-plugin-pods
  validationActions: [Deny]
---
# RBAC would let the plugin change anything on any Node. This policy limits it to its own taint, labels
# and annotations, on the Node that it runs on.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: shardgate-plugin
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
spec:
  policyName: shardgate-plugin
  validationActions: [Deny]
---
# RBAC would let the plugin write any ResourceSlice. This policy limits it to our driver's, on its own node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: shardgate-plugin-slices
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
spec:
  policyName: shardgate-plugin-slices
  validationActions: [Deny]
---
# RBAC would let the plugin change all of any Node's status. This policy lets it only zero the vendors' resources, on
# the Node that it runs on.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: shardgate-plugin-status
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
spec:
  policyName: shardgate-plugin-status
  validationActions: [Deny]
---
# This namespace allows privileged pods, so the right to create any pod in it would be root on every node. This policy
# lets the webhook create a reservation and nothing else, and lets nobody else create one.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: shardgate-reservations
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
spec:
  policyName: shardgate-reservations
  validationActions: [Deny]
---
# RBAC would let the webhook change the pods of this namespace, and delete any pod.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: shardgate-webhook-pods
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
spec:
  policyName: shardgate-webhook-pods
  validationActions: [Deny]
---
# RBAC would let the webhook change all of any Node's status. This policy limits it to the memory counter and the holds.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: shardgate-webhook
  labels:
    app.kubernetes.io/name: shardgate
    app.kubernetes.io/version: 0.3.0-dev
spec:
  policyName: shardgate-webhook
  validationActions: [Deny]
