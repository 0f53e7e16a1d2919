apiVersion: v1
kind: List
items:
  - apiVersion: v1
    kind: Pod
    metadata: {name: whole}
    spec:
      containers:
        - name: main
          image: debian:13-slim
          resources: {limits: {nvidia.com/gpu: 1}}
  - apiVersion: v1
    kind: Pod
    metadata: {name: shared}
    spec:
      containers:
        - name: main
          image: debian:13-slim
          resources: {limits: {nvidia.com/gpu.shared: 1}}
  - apiVersion: v1
    kind: Pod
    metadata: {name: half}
    spec:
      containers:
        - name: main
          image: debian:13-slim
          resources: {limits: {nvidia.com/gpu.sliced.half: 1}}
  - apiVersion: v1
    kind: Pod
    metadata: {name: amount}
    spec:
      containers:
        - name: main
          image: debian:13-slim
          resources: {limits: {nvidia.com/gpu.sliced: 1, nvidia.com/gpu.sliced.memory-mib: 3000}}
  - apiVersion: v1
    kind: Pod
    metadata: {name: hami}
    spec:
      containers:
        - name: main
          image: debian:13-slim
          resources: {limits: {nvidia.com/gpu: 1, nvidia.com/gpumem: 2000, nvidia.com/gpucores: 20}}
