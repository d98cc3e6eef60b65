"""The library's one door to NVML. It never starts CUDA, so a process may still fork afterwards."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import pynvml

from ._busid import normalize_bus_id
from ._log import warn_once

_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


class Gpu(NamedTuple):
    """A GPU or MIG instance. What the driver would not say is None."""

    uuid: str
    name: str | None
    pci_bus_id: str | None
    compute_capability: str | None
    total_bytes: int | None
    free_bytes: int | None


def all_gpus() -> list[Gpu]:
    """Return what this container may open, in bus order. MIG instances stand in their parent's place."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value not in _NO_DRIVER:
            warn_once(f"The NVIDIA driver does not answer ({error}), so no GPU is seen: check nvidia-smi")
        return []
    try:
        count = _ask(pynvml.nvmlDeviceGetCount) or 0
        handles = [_ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]
        return [gpu for handle in handles if handle is not None for gpu in _read(handle)]
    finally:
        _ask(pynvml.nvmlShutdown)


def visible_gpus() -> list[Gpu]:
    """Return the GPUs that `CUDA_VISIBLE_DEVICES` leaves, which NVML itself ignores."""
    return select_visible(all_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES"))


def select_visible(gpus: Sequence[Gpu], setting: str | None) -> list[Gpu]:
    """Apply CUDA's rules: entries are indices or unique UUID prefixes, and the first bad one ends the list."""
    if setting is None:
        return list(gpus)
    chosen: list[Gpu] = []
    for entry in map(str.strip, setting.split(",")):
        if re.fullmatch("[0-9]{1,6}", entry):
            matches = gpus[int(entry) : int(entry) + 1]
            if len({gpu.name for gpu in gpus}) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
                warn_once("An index in CUDA_VISIBLE_DEVICES is ambiguous among unlike GPUs: give a UUID there")
        else:
            matches = [gpu for gpu in gpus if entry and gpu.uuid.lower().startswith(entry.lower())]
        if len(matches) != 1 or matches[0] in chosen:
            break
        chosen += matches
    return chosen


def _read(handle: object) -> Iterator[Gpu]:
    pci = _ask(pynvml.nvmlDeviceGetPciInfo, handle)
    capability = _ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    for device in _instances(handle):
        if uuid := _ask(pynvml.nvmlDeviceGetUUID, device):
            # Both versions of the call give the same `free`, and every driver has the first.
            memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, device)
            yield Gpu(
                uuid,
                _ask(pynvml.nvmlDeviceGetName, device),
                None if pci is None else normalize_bus_id(pci.busId),
                None if capability is None else "{}.{}".format(*capability),
                None if memory is None else memory.total,
                None if memory is None else memory.free,
            )


def _instances(handle: object) -> list[object]:
    mode = _ask(pynvml.nvmlDeviceGetMigMode, handle)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return [handle]
    slots = range(_ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0)
    found = (_ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots)
    return [instance for instance in found if instance is not None]


def _ask(call: Callable[..., Any], *arguments: object) -> Any:
    with contextlib.suppress(pynvml.NVMLError):
        return call(*arguments)
    return None
