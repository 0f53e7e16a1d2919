preset: dynamic
config:
  admission: {memoryQuota: true}
  slices: {half: {memory: 50%, cores: 50%}}
  devices:
    - {match: {index: 0}, mode: whole, allocation: cdi}
    - {match: {index: 1}, mode: shared, shards: 4}
    - {match: {index: 2}, mode: sliced, slices: [half, half], allocation: cdi}
plugin:
  inventory:
    - {manufacturer: nvidia, index: 0, name: Simulated, uuid: GPU-sim-0, memory: 16384, appendix: {minor_number: 0}}
    - {manufacturer: nvidia, index: 1, name: Simulated, uuid: GPU-sim-1, memory: 16384, appendix: {minor_number: 1}}
    - {manufacturer: nvidia, index: 2, name: Simulated, uuid: GPU-sim-2, memory: 16384, appendix: {minor_number: 2}}
    - {manufacturer: nvidia, index: 3, name: Simulated, uuid: GPU-sim-3, memory: 16384, appendix: {minor_number: 3}}
