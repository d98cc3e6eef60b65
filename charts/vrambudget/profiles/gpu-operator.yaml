# Nodes managed by NVIDIA's GPU Operator. Only rendered and checked by an API server: not run.
# Its runtime brings the driver into the agent. Workloads need `runtimeClassName: nvidia` too, unless that is the
# nodes' default runtime: the CDI names that the Operator's own workloads use come from its device plugin, which is
# off wherever vrambudget grants memory.
runtimeClassName: nvidia
nodeSelector:
  nvidia.com/gpu.present: "true"
