# Made up. An H200 split by MIG. The first two devices share GPU instance 2, and so its memory.
version: 1
driver_version: 580.65.06
cuda_version: "13.0"
gpus:
  - name: NVIDIA H200
    pci_bus_id: "0000:4c:00.0"
    memory: 143771MiB
    reserved: 614MiB
    mig:
      - &shared
        name: NVIDIA H200 MIG 1c.3g.71gb
        gpu_instance: 2
        memory: 71424MiB
        processes:
          - {pid: 4194002, memory: 12GiB}
      - {<<: *shared, name: NVIDIA H200 MIG 2c.3g.71gb}
      - {name: NVIDIA H200 MIG 2g.35gb, gpu_instance: 3, memory: 33280MiB, unlisted_used: 16MiB}
      - {name: NVIDIA H200 MIG 1g.18gb, gpu_instance: 9, memory: 16384MiB, unlisted_used: 10MiB}
