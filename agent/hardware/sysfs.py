"""What the kernel shows of NVIDIA GPUs, with or without a driver."""

import contextlib
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from vrambudget._busid import normalize_bus_id

_NVIDIA, _MICROSOFT = 0x10DE, 0x1414
_GPU_CLASSES = (0x0300, 0x0302)  # VGA and 3D; bridges, audio and USB share the vendor
_WSL_ADAPTER = 0x008E


@dataclass(frozen=True, kw_only=True)
class PciGpu:
    bus_id: str
    driver: str | None = None
    numa_node: int | None = None
    pcie_root: str | None = None

    @property
    def taken(self) -> bool:
        """Whether a driver other than NVIDIA's has it."""
        return self.driver not in (None, "nvidia")


@dataclass(frozen=True)
class Scan:
    gpus: tuple[PciGpu, ...] = ()
    exhaustive: bool = True  # False where a GPU may exist that the PCI bus does not show
    warnings: tuple[str, ...] = ()


class Scanner:
    """A server has hundreds of PCI functions, so each is looked into only once."""

    def __init__(self, sysfs: Path) -> None:
        self.root = sysfs
        self._devices = sysfs / "bus/pci/devices"
        self._seen: dict[str, PciGpu | None] = {}
        self._off_bus = (sysfs / "module/nvgpu").exists()  # Jetson

    def scan(self) -> Scan:
        try:
            entries = sorted(os.listdir(self._devices))  # noqa: PTH208 (a Path for each would treble the cost)
        except OSError as error:
            return Scan((), False, (f"cannot list {self._devices} ({error.strerror}), so only the driver is asked",))
        seen: dict[str, PciGpu | None] = {}
        warnings = []
        exhaustive = True
        for entry in entries:
            try:
                gpu = self._seen[entry] if entry in self._seen else self._inspect(self._devices / entry)
                seen[entry] = gpu and self._with_driver(gpu, entry)
            except _NoBusIdError:
                warnings.append(f"skipped {entry!r} in {self._devices}: it is not a PCI bus id")
            except (OSError, ValueError):
                warnings.append(f"skipped {entry!r} in {self._devices}: its vendor or class cannot be read")
                exhaustive = False
        self._seen = seen
        return Scan(tuple(filter(None, seen.values())), exhaustive and not self._off_bus, tuple(warnings))

    def _inspect(self, link: Path) -> PciGpu | None:
        bus_id = normalize_bus_id(link.name) or normalize_bus_id(Path(os.path.realpath(link)).name)
        if not bus_id:
            raise _NoBusIdError
        vendor = int((link / "vendor").read_bytes(), 16)
        if vendor == _MICROSOFT and _optional_number(link / "device", 16) == _WSL_ADAPTER:
            self._off_bus = True
        if vendor != _NVIDIA or int((link / "class").read_bytes(), 16) >> 8 not in _GPU_CLASSES:
            return None
        path = link.resolve()
        if (path / "physfn").is_symlink():  # a virtual function, kept for a VM
            return None
        root = next((part for part in path.parts if re.fullmatch(r"pci[0-9a-f]{4,8}:[0-9a-f]{2}", part)), None)
        return PciGpu(bus_id=bus_id, numa_node=_optional_number(path / "numa_node"), pcie_root=root)

    def _with_driver(self, gpu: PciGpu, entry: str) -> PciGpu:
        driver = None
        with contextlib.suppress(OSError):
            driver = (self._devices / entry / "driver").readlink().name
        return gpu if driver == gpu.driver else replace(gpu, driver=driver)


class _NoBusIdError(Exception):
    pass


def _optional_number(path: Path, base: int = 10) -> int | None:
    """None also for -1, which `numa_node` holds where there is none."""
    with contextlib.suppress(OSError, ValueError):
        if (number := int(path.read_text(), base)) >= 0:
            return number
    return None
