"""A Debian guest under QEMU: the only place where the tests run a kubelet or a container runtime."""
