apiVersion: v2
name: vrambudget
description: Share GPUs by memory, on the stock Kubernetes scheduler
type: application
version: 0.1.0
appVersion: 0.1.0
# The admission policies, and the node name in a pod's token that they rely on, are there from 1.30.
kubeVersion: ">=1.30.0-0"
keywords: [gpu, nvidia, device-plugin, dra]
