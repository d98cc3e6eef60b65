# Made up. Eight idle H100s on two NUMA nodes. UUIDs are derived from the bus ids.
version: 1
driver_version: 580.65.06
cuda_version: "13.0"
gpus:
  - &h100 {name: NVIDIA H100 80GB HBM3, memory: 81559MiB, reserved: 480MiB, utilization: 0%,
           pci_bus_id: "0000:18:00.0", numa_node: 0}
  - {<<: *h100, pci_bus_id: "0000:2a:00.0"}
  - {<<: *h100, pci_bus_id: "0000:3a:00.0"}
  - {<<: *h100, pci_bus_id: "0000:5d:00.0"}
  - {<<: *h100, pci_bus_id: "0000:9a:00.0", numa_node: 1}
  - {<<: *h100, pci_bus_id: "0000:ab:00.0", numa_node: 1}
  - {<<: *h100, pci_bus_id: "0000:ba:00.0", numa_node: 1}
  - {<<: *h100, pci_bus_id: "0000:db:00.0", numa_node: 1}
