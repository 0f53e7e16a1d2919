# Our figures under the names and units that other projects' dashboards read. Load a group only where that
# project's own exporter does not run.
groups:
  - name: shardgate-dcgm
    rules:
      - record: DCGM_FI_DEV_GPU_UTIL
        expr: |-
          label_replace(label_replace(label_replace(
            shardgate_plugin_device_utilization_ratio{vendor="nvidia"} * 100,
          "gpu", "$1", "index", "(.*)"), "UUID", "$1", "device", "(.*)"), "Hostname", "$1", "node", "(.*)")
      - record: DCGM_FI_DEV_FB_USED
        expr: |-
          label_replace(label_replace(label_replace(
            shardgate_plugin_device_memory_used_bytes{vendor="nvidia"} / 2^20,
          "gpu", "$1", "index", "(.*)"), "UUID", "$1", "device", "(.*)"), "Hostname", "$1", "node", "(.*)")
      - record: DCGM_FI_DEV_FB_FREE
        expr: |-
          label_replace(label_replace(label_replace(
            (shardgate_plugin_device_memory_total_bytes{vendor="nvidia"} - shardgate_plugin_device_memory_used_bytes) / 2^20,
          "gpu", "$1", "index", "(.*)"), "UUID", "$1", "device", "(.*)"), "Hostname", "$1", "node", "(.*)")
      - record: DCGM_FI_PROF_GR_ENGINE_ACTIVE
        expr: |-
          label_replace(label_replace(label_replace(
            shardgate_plugin_container_utilization_ratio{vendor="nvidia"},
          "gpu", "$1", "index", "(.*)"), "UUID", "$1", "device", "(.*)"), "Hostname", "$1", "node", "(.*)")
  - name: shardgate-hami
    rules:
      - record: hami_gpu_memory_limit_bytes
        expr: |-
          label_replace(label_replace(
            shardgate_plugin_device_memory_total_bytes,
          "device_index", "$1", "index", "(.*)"), "device_uuid", "$1", "device", "(.*)")
      - record: hami_gpu_memory_allocated_bytes
        expr: |-
          label_replace(label_replace(
            shardgate_plugin_device_memory_reserved_bytes,
          "device_index", "$1", "index", "(.*)"), "device_uuid", "$1", "device", "(.*)")
      # HAMi has this one from 0 to 1, and its other ratios in percent.
      - record: hami_node_gpu_memory_allocated_ratio
        expr: |-
          label_replace(label_replace(
            shardgate_plugin_device_memory_reserved_bytes / shardgate_plugin_device_memory_total_bytes,
          "device_index", "$1", "index", "(.*)"), "device_uuid", "$1", "device", "(.*)")
      - record: hami_gpu_core_allocated_ratio
        expr: |-
          label_replace(label_replace(
            shardgate_plugin_device_cores_reserved_ratio * 100,
          "device_index", "$1", "index", "(.*)"), "device_uuid", "$1", "device", "(.*)")
      - record: hami_gpu_shared_count
        expr: |-
          label_replace(label_replace(
            sum without (resource) (shardgate_plugin_shards_held),
          "device_index", "$1", "index", "(.*)"), "device_uuid", "$1", "device", "(.*)")
      - record: hami_host_gpu_memory_used_bytes
        expr: |-
          label_replace(label_replace(
            shardgate_plugin_device_memory_used_bytes,
          "device_index", "$1", "index", "(.*)"), "device_uuid", "$1", "device", "(.*)")
      - record: hami_host_gpu_utilization_ratio
        expr: |-
          label_replace(label_replace(
            shardgate_plugin_device_utilization_ratio * 100,
          "device_index", "$1", "index", "(.*)"), "device_uuid", "$1", "device", "(.*)")
      - record: hami_vgpu_memory_used_bytes
        expr: |-
          label_replace(shardgate_plugin_container_memory_used_bytes, "device_uuid", "$1", "device", "(.*)")
      - record: hami_vgpu_memory_limit_bytes
        expr: |-
          label_replace(shardgate_plugin_container_memory_limit_bytes, "device_uuid", "$1", "device", "(.*)")
      - record: hami_container_device_utilization_ratio
        expr: |-
          label_replace(shardgate_plugin_container_utilization_ratio * 100, "device_uuid", "$1", "device", "(.*)")
