# An inference server as the API server shows it to a webhook, with its defaults filled in.
apiVersion: v1
kind: Pod
metadata:
  generateName: inference-6d5f8c7b9d-
  labels: {app.kubernetes.io/name: inference, app.kubernetes.io/instance: chat, pod-template-hash: 6d5f8c7b9d}
  annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000", padding: ""}
  managedFields:
    - manager: kube-controller-manager
      operation: Update
      apiVersion: v1
      time: "2026-01-01T00:00:00Z"
      fieldsType: FieldsV1
      fieldsV1:
        f:metadata:
          f:annotations: {.: {}, f:prometheus.io/port: {}, f:prometheus.io/scrape: {}}
          f:generateName: {}
          f:labels: {.: {}, f:app.kubernetes.io/instance: {}, f:app.kubernetes.io/name: {}, f:pod-template-hash: {}}
        f:spec:
          f:containers:
            k:{"name":"server"}:
              .: {}
              f:args: {}
              f:env:
                .: {}
                k:{"name":"MODEL_CACHE"}: {.: {}, f:name: {}, f:value: {}}
                k:{"name":"LOG_LEVEL"}: {.: {}, f:name: {}, f:value: {}}
                k:{"name":"POD_NAME"}: {.: {}, f:name: {}, f:valueFrom: {.: {}, f:fieldRef: {}}}
                k:{"name":"TOKEN"}: {.: {}, f:name: {}, f:valueFrom: {.: {}, f:secretKeyRef: {}}}
              f:image: {}
              f:imagePullPolicy: {}
              f:name: {}
              f:ports: {.: {}, 'k:{"containerPort":8000,"protocol":"TCP"}': {.: {}, f:containerPort: {}, f:name: {}, f:protocol: {}}}
              f:readinessProbe: {.: {}, f:failureThreshold: {}, f:httpGet: {.: {}, f:path: {}, f:port: {}, f:scheme: {}}, f:periodSeconds: {}}
              f:resources:
                .: {}
                f:limits: {.: {}, f:memory: {}, f:nvidia.com/gpu.shared: {}}
                f:requests: {.: {}, f:cpu: {}, f:memory: {}, f:nvidia.com/gpu.shared: {}}
              f:securityContext: {.: {}, f:privileged: {}}
              f:volumeMounts: {.: {}, 'k:{"mountPath":"/models"}': {.: {}, f:mountPath: {}, f:name: {}}}
          f:dnsPolicy: {}
          f:restartPolicy: {}
          f:schedulerName: {}
          f:terminationGracePeriodSeconds: {}
          f:volumes: {.: {}, 'k:{"name":"models"}': {.: {}, f:name: {}, f:persistentVolumeClaim: {}}}
spec:
  containers:
    - name: server
      image: example.com/inference/server:1.8.3
      imagePullPolicy: IfNotPresent
      args: [--model=/models/chat-8b, --port=8000, --max-batch=32]
      ports: [{name: http, containerPort: 8000, protocol: TCP}]
      env:
        - {name: MODEL_CACHE, value: /models/cache}
        - {name: LOG_LEVEL, value: info}
        - {name: POD_NAME, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: metadata.name}}}
        - {name: TOKEN, valueFrom: {secretKeyRef: {name: inference, key: token}}}
      resources:
        limits: {memory: 24Gi, nvidia.com/gpu.shared: "1"}
        requests: {cpu: "4", memory: 24Gi, nvidia.com/gpu.shared: "1"}
      readinessProbe: {httpGet: {path: /health, port: http, scheme: HTTP}, periodSeconds: 10, failureThreshold: 3}
      securityContext: {privileged: true}
      terminationMessagePath: /dev/termination-log
      terminationMessagePolicy: File
      volumeMounts:
        - {name: models, mountPath: /models}
        - {name: kube-api-access-x7k2p, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
  volumes:
    - {name: models, persistentVolumeClaim: {claimName: models}}
    - name: kube-api-access-x7k2p
      projected:
        defaultMode: 420
        sources:
          - serviceAccountToken: {expirationSeconds: 3607, path: token}
          - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
          - downwardAPI: {items: [{path: namespace, fieldRef: {apiVersion: v1, fieldPath: metadata.namespace}}]}
  tolerations:
    - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 300}
    - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 300}
  dnsPolicy: ClusterFirst
  enableServiceLinks: true
  restartPolicy: Always
  schedulerName: default-scheduler
  serviceAccountName: default
  terminationGracePeriodSeconds: 30
