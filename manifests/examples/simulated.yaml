# Chart values for a node without accelerators, as `make demo` uses them.
# The node needs the device nodes that the inventory's numbers name; any character device will do.
config:
  admission:
    gracePeriod: {default: 120}
  devices:
    # The node has no vendor runtime to read a variable, so the devices are injected by CDI.
    - match: {vendor: nvidia, index: [2]}
      mode: whole
      allocation: cdi
    - allocation: cdi

plugin:
  inventory:
    - {manufacturer: nvidia, index: 0, name: Simulated, uuid: GPU-sim-0, memory: 81920, appendix: {minor_number: 0}}
    - {manufacturer: nvidia, index: 1, name: Simulated, uuid: GPU-sim-1, memory: 81920, appendix: {minor_number: 1}}
    - {manufacturer: nvidia, index: 2, name: Simulated, uuid: GPU-sim-2, memory: 81920, appendix: {minor_number: 2}}
    - {manufacturer: amd, index: 0, name: Simulated, uuid: GPU-sim-3, memory: 65536, appendix: {card_id: 1, renderd_id: 128}}
