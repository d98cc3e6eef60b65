"""A real second device with no GPU: ONNX Runtime's WebGPU provider on a software Vulkan adapter.

The adapter is slower than the CPU, so it proves placement and memory, never speed. Its memory is the sum of its live
storage buffers, which `loader.c` counts and caps.
"""

import contextlib
import ctypes
import functools
import gc
import os
from collections.abc import Iterator
from pathlib import Path

from harness import tools
from harness.native import shared_library

PROVIDER = "WebGpuExecutionProvider"

_PREFIX = tools.TOOLS / "vulkan"
_LOADER = "libvulkan.so.1"
_SOURCE = Path(__file__).with_name("loader.c")
_NO_CAP = 2**64 - 1


def adapter_env() -> dict[str, str] | None:
    """Return the variables that show the adapter to a new process, or None if it is not installed."""
    drivers = sorted(_PREFIX.glob("share/vulkan/icd.d/lvp_icd*.json"))
    if not drivers:
        return None
    # A folder with the loader alone: the prefix's other libraries must not shadow the system's.
    folder = _PREFIX / "loader"
    folder.mkdir(exist_ok=True)
    tools.CACHE.mkdir(exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (folder / _LOADER).symlink_to(Path("..", "lib", _LOADER))
    return {
        "LD_LIBRARY_PATH": _library_path(folder),
        "VK_ICD_FILENAMES": str(drivers[0]),
        "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1",
        "ORT_DISABLE_TELEMETRY": "1",
        "MESA_SHADER_CACHE_DIR": str(tools.CACHE / "shaders"),
    }


def counted_env(cap_bytes: int | None = None) -> dict[str, str]:
    """As `adapter_env`, with the adapter's memory counted and perhaps capped. Needs a C compiler."""
    env = adapter_env() or tools.missing("The software Vulkan adapter")
    env["LD_LIBRARY_PATH"] = _library_path(shared_library(_SOURCE, _LOADER).parent)
    env["COUNTED_VULKAN_LOADER"] = str(_PREFIX / "lib" / _LOADER)
    if cap_bytes is not None:
        env["COUNTED_VULKAN_CAP_BYTES"] = str(cap_bytes)
    return env


class DeviceMemory:
    """This process's storage buffers on the adapter."""

    def __init__(self, loader: ctypes.CDLL) -> None:
        self._held, self._peak, self._refusals, self._cap = (
            ctypes.c_uint64.in_dll(loader, name) for name in ("held_bytes", "peak_bytes", "refusals", "cap_bytes")
        )

    @property
    def held_bytes(self) -> int:
        return self._held.value

    @property
    def peak_bytes(self) -> int:
        return self._peak.value

    @property
    def refusals(self) -> int:
        """How many buffers the cap has refused."""
        return self._refusals.value

    @contextlib.contextmanager
    def measure(self, cap_bytes: int | None = None) -> Iterator["DeviceMemory"]:
        """Count the peak and the refusals afresh, under a cap on all that the process holds."""
        gc.collect()
        before = self._cap.value
        self._peak.value, self._refusals.value = self.held_bytes, 0
        self._cap.value = _NO_CAP if cap_bytes is None else cap_bytes
        try:
            yield self
        finally:
            self._cap.value = before


@functools.cache
def activate() -> DeviceMemory:
    """Show the counted adapter to this process and register the provider. Call it before any use of WebGPU."""
    env = counted_env()
    del env["LD_LIBRARY_PATH"]
    os.environ.update(env)
    # Once loaded, it answers to its soname, so the provider finds it with no search path.
    memory = DeviceMemory(ctypes.CDLL(str(shared_library(_SOURCE, _LOADER))))

    import onnxruntime
    import onnxruntime_ep_webgpu

    if all(device.ep_name != PROVIDER for device in onnxruntime.get_ep_devices()):
        onnxruntime.register_execution_provider_library(PROVIDER, onnxruntime_ep_webgpu.get_library_path())
    return memory


def _library_path(folder: Path) -> str:
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
