apiVersion: v2
name: shardgate
description: Lets many pods share a cluster's GPUs and NPUs safely, on the stock scheduler
type: application
version: 0.3.0-dev
appVersion: 0.3.0-dev
kubeVersion: ">=1.30.0-0"
keywords: [gpu, npu, device-plugin, admission-webhook]
