# Three replicas with 4 GiB each. They share a GPU where they fit on one.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: embedder
spec:
  replicas: 3
  selector:
    matchLabels: {app: embedder}
  template:
    metadata:
      labels: {app: embedder}
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: main
          image: registry.example/vrambudget:0.1.0  # your server goes here
          command: [sh, -c, vrambudget budget && exec sleep infinity]
          resources:
            limits:
              vrambudget.io/gpu-memory-gib: 4
