# Made up. Two GPUs that can be offered, one of them partly in use, and a T4 that is too old.
version: 1
driver_version: 580.65.06
cuda_version: "13.0"
gpus:
  - name: NVIDIA A10
    uuid: GPU-0a100000-0000-4000-8000-000000000001
    pci_bus_id: "0000:3b:00.0"
    compute_capability: "8.6"
    memory: 23028MiB
    reserved: 435MiB
    numa_node: 0
    utilization: 35%
    processes:
      - {pid: 4194001, memory: 5GiB}
  - name: NVIDIA L40S
    uuid: GPU-0a100000-0000-4000-8000-000000000002
    pci_bus_id: "0000:5e:00.0"
    compute_capability: "8.9"
    memory: 46068MiB
    reserved: 609MiB
    numa_node: 0
    utilization: 0%
  - name: Tesla T4
    uuid: GPU-0a100000-0000-4000-8000-000000000003
    pci_bus_id: "0000:af:00.0"
    compute_capability: "7.5"
    memory: 15360MiB
    reserved: 448MiB
    numa_node: 1
    utilization: 0%
