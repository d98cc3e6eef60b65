# Asks for 6 GiB on a node whose GPUs are all Hopper or newer. Labels choose a node; only a claim chooses a GPU.
apiVersion: batch/v1
kind: Job
metadata:
  name: hopper-or-newer
spec:
  template:
    spec:
      restartPolicy: Never
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  # Compute capability is major * 10 + minor, and Gt is strict.
                  - {key: vrambudget.io/gpu.min-compute-capability, operator: Gt, values: ["89"]}
          # This label follows use, so only prefer it: a restarting kubelet ends pods whose required labels changed.
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 50
              preference:
                matchExpressions:
                  - {key: vrambudget.io/largest-grant-gib, operator: Gt, values: ["5"]}
      containers:
        - name: main
          image: registry.example/vrambudget:0.1.0
          command: [vrambudget, budget]
          resources:
            limits:
              vrambudget.io/gpu-memory-gib: 6
