# For the dra mode: exactly 6500 MiB on a GPU of compute capability 8.0 or higher.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: gpu-6500mi
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.vrambudget.io
            capacity:
              requests:
                memory: 6500Mi
            selectors:
              - cel:
                  expression: device.attributes["gpu.vrambudget.io"].computeCapability.compareTo(semver("8.0.0")) >= 0
---
apiVersion: batch/v1
kind: Job
metadata:
  name: show-claim
spec:
  template:
    spec:
      restartPolicy: Never
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      resourceClaims:
        - {name: gpu, resourceClaimTemplateName: gpu-6500mi}
      containers:
        - name: main
          image: registry.example/vrambudget:0.1.0
          command: [vrambudget, budget]
          resources:
            claims:
              - name: gpu
