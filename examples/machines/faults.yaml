# Made up. One healthy GPU among others that cannot be offered, each for its own reason.
version: 1
driver_version: 580.65.06
cuda_version: "13.0"
gpus:
  - &a100 {name: NVIDIA A100-SXM4-40GB, memory: 40960MiB, reserved: 518MiB, pci_bus_id: "0000:07:00.0"}
  - {<<: *a100, pci_bus_id: "0000:0f:00.0", fault: lost}
  - {<<: *a100, pci_bus_id: "0000:47:00.0", fault: reset-required}
  - {<<: *a100, pci_bus_id: "0000:4e:00.0", xids: [13, 48]}
  - {<<: *a100, pci_bus_id: "0000:87:00.0", driver: vfio-pci}
