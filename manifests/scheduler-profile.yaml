# A profile for kube-scheduler's --config that fills one node before it starts on the next.
# docs/performance.md says which workloads it helps, and which it harms.
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
profiles:
  - schedulerName: default-scheduler
    pluginConfig:
      - name: NodeResourcesFit
        args:
          scoringStrategy: {type: MostAllocated}
