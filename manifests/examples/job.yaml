# Asks for 6 GiB on one GPU, and prints the budget that the library finds.
apiVersion: batch/v1
kind: Job
metadata:
  name: show-budget
spec:
  template:
    spec:
      restartPolicy: Never
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: main
          image: registry.example/vrambudget:0.1.0  # any image with the library; the agent's has it
          command: [vrambudget, budget]
          resources:
            limits:
              vrambudget.io/gpu-memory-gib: 6  # a plain number: the unit is in the name
