# One of ten tickets to an NVIDIA card. The webhook removes the privilege.
# Under a preset, the name is nvidia.com/gpu instead.
apiVersion: v1
kind: Pod
metadata:
  name: shared
spec:
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "trap exit TERM; sleep 3600 & wait"]
      securityContext:
        privileged: true
      resources:
        limits:
          nvidia.com/gpu.shared: 1
