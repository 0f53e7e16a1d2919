# Requests one of the ten replicas of an AMD device.
apiVersion: v1
kind: Pod
metadata:
  name: amd
spec:
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "trap exit TERM; sleep 3600 & wait"]
      resources:
        limits:
          amd.com/gpu.shared: 1
