# A pod as it is written for NVIDIA's own plugin. It needs a preset, or a rule that offers nvidia.com/gpu.
# The webhook removes the privilege.
apiVersion: v1
kind: Pod
metadata:
  name: plain
spec:
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "trap exit TERM; sleep 3600 & wait"]
      securityContext:
        privileged: true
      resources:
        limits:
          nvidia.com/gpu: 1
