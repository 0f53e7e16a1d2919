# Requests one of the ten replicas of an NVIDIA device. The webhook removes the privilege.
# Under a preset, request nvidia.com/gpu instead.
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
