# Recording rules for chargeback.
groups:
  - name: shardgate-chargeback
    rules:
      - record: namespace:shardgate_devices_held:sum
        expr: sum by (namespace, vendor) (shardgate_plugin_container_device_fraction)
      - record: namespace:shardgate_devices_idle:sum
        expr: |-
          sum by (namespace, vendor) (
            shardgate_plugin_container_device_fraction and shardgate_plugin_container_idle_seconds > 0
          )
      # The device-hours of the last hour. A minute in which a namespace held nothing counts as 0.
      - record: namespace:shardgate_device_hours:1h
        expr: sum_over_time(namespace:shardgate_devices_held:sum[1h:1m]) / 60
