# A card of its own, and ten minutes to save a checkpoint. Needs a `mode: whole` rule.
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
