version: 1
admission:
  dialects: [hami]
  memoryQuota: true
  allowedVariables: [NVIDIA_GDS]
  overrides: [{namespaceSelector: {matchLabels: {trial: "yes"}}, mode: audit}]
node:
  quietPeriod: 1h
  overrun: evict
  integratedMemory: 75%
  xids: {ignore: [94], transient: [48], reset: [119]}
slices:
  half: {memory: 50%}
  small: {memory: 4Gi, cores: 10%}
devices:
  - {match: {vendor: nvidia, mig: false}, mode: sliced, slices: [half, small], enforcer: {library: /lib/libvgpu.so}, allocation: cdi}
  - {match: {vendor: nvidia}, mode: partitioned, naming: vendor, allocation: env}
  - {match: {vendor: ascend, index: 4}, mode: partitioned, partitions: [full]}
  - {match: {vendor: ascend, index: 5}, mode: dynamic, shards: 2, allocation: opaque}
  - {match: {vendor: ascend}, mode: scheduled, shards: 1, scheduler: {name: volcano, slicing: soft}}
  - {match: {vendor: amd, index: 0}, mode: whole}
  - {shards: 2, naming: both}
