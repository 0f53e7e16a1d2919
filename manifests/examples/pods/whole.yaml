# Requests a whole device, and ten minutes to save a checkpoint when it is stopped. It needs a `mode: whole` rule.
apiVersion: v1
kind: Pod
metadata:
  name: whole
  annotations:
    shardgate.dev/grace-period-seconds: "600"
spec:
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "trap exit TERM; sleep 3600 & wait"]
      resources:
        limits:
          nvidia.com/gpu: 1
