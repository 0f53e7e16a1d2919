# These alerts expect the jobs shardgate-webhook and shardgate-plugin and a `node` label, as the ServiceMonitor sets them.
groups:
  - name: shardgate-webhook
    rules:
      - alert: ShardgateWebhookDown
        expr: absent(up{job="shardgate-webhook"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No replica of the webhook is up"
          description: "Accelerator pods cannot be created. Run `kubectl shardgate doctor`."
      - alert: ShardgateWebhookNotRegistered
        expr: max(shardgate_webhook_registered) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The webhook's MutatingWebhookConfiguration is missing"
          description: "Accelerator pods are admitted without their guards. Apply the chart again."
      - alert: ShardgateWebhookSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(shardgate_webhook_review_duration_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Reviews take over 250 ms"
          description: "The webhook may be short of CPU. Raise webhook.resources."
      - alert: ShardgateCertificateExpiring
        expr: min(shardgate_webhook_certificate_expiry_timestamp_seconds) - time() < 7 * 86400
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The webhook's certificate expires within a week"
          description: "The certificate should have been renewed by now. Run `kubectl shardgate doctor`."
      - alert: ShardgateWebhookConfigRejected
        expr: min(shardgate_webhook_config_accepted) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The webhook has rejected the configuration"
          description: "The webhook keeps the last good configuration. Run `kubectl shardgate doctor`."
      - alert: ShardgatePlannerFailing
        expr: max(shardgate_webhook_planner_failing) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Devices cannot be reserved for slices, or given back"
          description: "Run `kubectl shardgate doctor`."
  - name: shardgate-plugin
    rules:
      - alert: ShardgatePluginDown
        expr: up{job="shardgate-plugin"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The plugin on {{ $labels.node }} is down"
          description: "The node offers no devices. Run `kubectl shardgate doctor`."
      - alert: ShardgatePluginNotRegistered
        expr: shardgate_plugin_registered == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.resource }} is not registered on {{ $labels.node }}"
          description: "Check that the kubelet runs. Run `kubectl shardgate doctor`."
      - alert: ShardgatePluginConfigRejected
        expr: shardgate_plugin_config_accepted == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The plugin on {{ $labels.node }} has rejected the configuration"
          description: "The plugin keeps serving the last good configuration. Run `kubectl shardgate doctor`."
      - alert: ShardgateDeviceUnhealthy
        expr: min by (node, vendor, index) (shardgate_plugin_device_healthy) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.vendor }} {{ $labels.index }} on {{ $labels.node }} is unhealthy"
          description: "`kubectl shardgate status` gives the reason, and lists the pods on the device."
      - alert: ShardgateAllocationsRefused
        expr: increase(shardgate_plugin_allocations_total{outcome="refused"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Pods have failed on {{ $labels.node }} because the plugin could not allocate {{ $labels.resource }}"
          description: "The plugin's log and the pods' status say why."
      - alert: ShardgateSliceOverrun
        expr: max by (node, namespace, pod, container) (shardgate_plugin_container_overrun) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} keeps using more device memory than it asked for"
          description: "Its neighbours may run out. `kubectl shardgate top -A` shows how much it uses."
      - alert: ShardgateHolderIdle
        expr: |-
          min by (node, namespace, pod) (shardgate_plugin_container_idle_seconds) > 4 * 3600
          and sum by (node, namespace, pod) (shardgate_plugin_container_device_fraction) >= 0.25
          unless on (node, namespace, pod) (
            shardgate_plugin_container_device_fraction unless shardgate_plugin_container_idle_seconds
          )
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} has left its devices idle for four hours"
          description: "`kubectl shardgate top -A --idle 4h` lists such pods, the largest first."
