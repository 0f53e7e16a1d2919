# For `promtool test rules`: each alert is silent while all is well, and fires on its fault.
rule_files: [../manifests/chart/files/alerts.yaml, ../manifests/chart/files/rules.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="shardgate-webhook"}', values: 1x20 0x20}
      - {series: 'up{job="shardgate-plugin",node="n"}', values: 1x20 0x20}
      - {series: 'shardgate_webhook_review_duration_seconds_bucket{le="0.25"}', values: 0+10x20 200x20}
      - {series: 'shardgate_webhook_review_duration_seconds_bucket{le="1"}', values: 0+10x41}
      - {series: 'shardgate_webhook_review_duration_seconds_bucket{le="+Inf"}', values: 0+10x41}
      - {series: shardgate_webhook_certificate_expiry_timestamp_seconds, values: 606100x41}
      - {series: shardgate_webhook_registered, values: 1x20 0x20}
      - {series: shardgate_webhook_planner_failing, values: 0x20 1x20}
      - {series: shardgate_webhook_config_accepted, values: 1x20 0x20}
      - {series: 'shardgate_plugin_config_accepted{node="n"}', values: 1x20 0x20}
      - {series: 'shardgate_plugin_registered{node="n"}', values: 1x20 0x20}
      # The reason changes, and the alert must not start counting anew.
      - {series: 'shardgate_plugin_device_healthy{node="n",index="0"}', values: 1x20 stale}
      - {series: 'shardgate_plugin_device_healthy{node="n",index="0",reason="a"}', values: _x21 0x16 stale}
      - {series: 'shardgate_plugin_device_healthy{node="n",index="0",reason="b"}', values: _x38 0x3}
      - {series: 'shardgate_plugin_allocations_total{node="n",outcome="granted"}', values: 0+1x41}
      - {series: 'shardgate_plugin_allocations_total{node="n",outcome="refused"}', values: 0x35 1x5}
      - {series: 'shardgate_plugin_container_overrun{node="n",pod="p"}', values: 0x20 1x20}
      - {series: 'shardgate_plugin_container_idle_seconds{node="n",namespace="a",pod="p"}', values: 13000+60x41}
      - {series: 'shardgate_plugin_container_device_fraction{node="n",namespace="a",pod="p"}', values: 0.5x41}
      # Nothing is known of this pod's second device, so it may be busy.
      - {series: 'shardgate_plugin_container_idle_seconds{node="n",namespace="a",pod="q",index="0"}', values: 13000+60x41}
      - {series: 'shardgate_plugin_container_device_fraction{node="n",namespace="a",pod="q",index="0"}', values: 1x41}
      - {series: 'shardgate_plugin_container_device_fraction{node="n",namespace="a",pod="q",index="1"}', values: 1x41}
      # Half a device for half an hour.
      - {series: 'shardgate_plugin_container_device_fraction{node="n",namespace="b",pod="p"}', values: _x5 0.5x29 stale}
    promql_expr_test:
      - expr: namespace:shardgate_device_hours:1h{namespace="b"}
        eval_time: 40m
        exp_samples: [{labels: 'namespace:shardgate_device_hours:1h{namespace="b"}', value: 0.25}]
      - {expr: count(ALERTS), eval_time: 20m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="ShardgateWebhookDown"}', value: 1}
          - {labels: '{alertname="ShardgateWebhookNotRegistered"}', value: 1}
          - {labels: '{alertname="ShardgatePlannerFailing"}', value: 1}
          - {labels: '{alertname="ShardgateWebhookSlow"}', value: 1}
          - {labels: '{alertname="ShardgateCertificateExpiring"}', value: 1}
          - {labels: '{alertname="ShardgateWebhookConfigRejected"}', value: 1}
          - {labels: '{alertname="ShardgatePluginDown"}', value: 1}
          - {labels: '{alertname="ShardgatePluginNotRegistered"}', value: 1}
          - {labels: '{alertname="ShardgatePluginConfigRejected"}', value: 1}
          - {labels: '{alertname="ShardgateDeviceUnhealthy"}', value: 1}
          - {labels: '{alertname="ShardgateAllocationsRefused"}', value: 1}
          - {labels: '{alertname="ShardgateSliceOverrun"}', value: 1}
          - {labels: '{alertname="ShardgateHolderIdle"}', value: 1}
