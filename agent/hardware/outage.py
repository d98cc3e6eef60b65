"""What it means when NVML does not start, and what helps."""

import os

from .report import DRIVER_NOT_LOADED, LIBRARY_NOT_FOUND, UNKNOWN_ERROR, VERSION_MISMATCH
from .sysfs import Scan

_CAUSES = {
    LIBRARY_NOT_FOUND: (
        "libnvidia-ml.so.1 was not found",
        "Install the NVIDIA driver. In a container, use the nvidia runtime class or set driver_root",
    ),
    DRIVER_NOT_LOADED: (
        "the NVIDIA kernel module is not loaded",
        "Wait for the driver to come up, or run `modprobe nvidia` on the node",
    ),
    VERSION_MISMATCH: (
        "the NVIDIA library and kernel module are different versions",
        "After a driver upgrade, recreate this container. If that does not help, reboot the node",
    ),
    UNKNOWN_ERROR: (
        "NVML gives an unknown error, as when a container has lost its devices to `systemctl daemon-reload`",
        "Recreate this container",
    ),
}


def explain(code: int) -> tuple[str, str]:
    """Return the cause and the remedy."""
    return _CAUSES.get(code, (f"NVML fails to start with error {code}", "Run nvidia-smi on the node to see why"))


def in_pod() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ


def needs_new_container(code: int, first_code: int | None, scan: Scan, has_driver_root: bool) -> bool:
    """Devices and libraries are put into a container once, when it is made. A `driver_root` mount follows the host."""
    if code == VERSION_MISMATCH:
        # A container that was born with the mismatch already has the host's libraries: only a reboot helps.
        return not has_driver_root and first_code != VERSION_MISMATCH
    if code == LIBRARY_NOT_FOUND:
        return in_pod() and not has_driver_root and any(gpu.driver == "nvidia" for gpu in scan.gpus)
    return code == UNKNOWN_ERROR
