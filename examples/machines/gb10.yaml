# Made up. A GPU that shares the system's memory: it is offered only once `shared_memory` is set.
version: 1
driver_version: 580.65.06
cuda_version: "13.0"
gpus:
  - {name: NVIDIA GB10, pci_bus_id: "000f:01:00.0", memory: unknown}
