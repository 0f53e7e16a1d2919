version: 1
admission:
  mode: enforce
  exemptNamespaces: [kube-system]
  runtimeClass: {map: {example.com/fpga: fpga}, fallback: generic}
  privilege: {action: drop, scope: pod, capabilities: [IPC_LOCK]}
  gracePeriod: {default: 120, min: 5, max: 600}
  visibilityGuard: allPods
  deviceSelection: auto
  rewrite: {nvidia.com/gpu: nvidia.com/gpu.shared}
  overrides: [{namespaces: [team-*], mode: audit}]
node: {quietPeriod: 1h, settlePeriod: 10s, generateCdi: true, labels: true}
slices:
  half: {memory: 50%}
  small: {memory: 4Gi, cores: 10%}
devices:
  - {match: {vendor: nvidia, index: [0]}, mode: sliced, slices: [half, small], enforcer: {library: /lib/libvgpu.so}, allocation: cdi}
  - {match: {vendor: nvidia}, mode: partitioned, naming: vendor, allocation: env}
  - {match: {vendor: ascend, index: 4}, mode: partitioned, partitions: [full]}
  - {match: {vendor: ascend, index: 5}, mode: sliced, slices: [half], enforcer: {policy: elastic}, allocation: opaque}
  - {match: {vendor: ascend}, mode: scheduled, shards: 1, scheduler: {name: volcano, slicing: soft}}
  - {match: {uuid: none, model: "*", nodeLabels: {pool: none}}, mode: hidden}
  - {match: {vendor: amd, index: 0}, mode: whole, resource: amd.com/gpu.large}
  - {shards: 2, naming: both, sameDevice: refuse, placement: pack}
