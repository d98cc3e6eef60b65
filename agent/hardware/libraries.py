"""Finding the driver's libraries where the dynamic loader would not look."""

import contextlib
import ctypes
from pathlib import Path

NVML, CUDA = "libnvidia-ml.so.1", "libcuda.so.1"

_UNDER_A_ROOT = (
    "usr/lib64",
    "usr/lib/x86_64-linux-gnu",
    "usr/lib/aarch64-linux-gnu",
    "lib64",
    "usr/lib/wsl/lib",
    "usr/lib",
    "lib",
    ".",
)
_OFF_THE_PATH = ("/usr/lib/wsl/lib", "/usr/local/nvidia/lib64")  # WSL2, GKE
_MAX_LINKS = 8


def preload(name: str, driver_root: Path | None) -> bool:
    """Load a library, and say whether it was found. A binding that then asks for it by name gets this copy."""
    rooted = [_follow(driver_root / folder / name, driver_root) for folder in _UNDER_A_ROOT] if driver_root else []
    for path in (*rooted, name, *(f"{folder}/{name}" for folder in _OFF_THE_PATH)):
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(path))
            return True
    return False


def _follow(path: Path, root: Path) -> Path:
    """Follow links as the host would: an absolute one starts from `root`."""
    with contextlib.suppress(OSError):
        for _ in range(_MAX_LINKS):
            target = path.readlink()
            path = root / target.relative_to("/") if target.is_absolute() else path.parent / target
    return path
