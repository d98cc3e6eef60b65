# k3s, with NVIDIA's container toolkit on the GPU nodes. Only rendered and checked by an API server: not run.
# Workloads need `runtimeClassName: nvidia` too. Other nodes lack that runtime, so label the GPU nodes:
#   kubectl label node NAME nvidia.com/gpu.present=true
runtimeClassName: nvidia
nodeSelector:
  nvidia.com/gpu.present: "true"
