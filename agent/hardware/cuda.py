"""Reading GPUs through CUDA, for what NVML left unanswered. It never creates a context."""

import uuid
from typing import Any

from cuda.bindings import driver

from vrambudget._busid import normalize_bus_id

from .nvml import cuda_version_text
from .report import Device, Report

_ATTRIBUTE = driver.CUdevice_attribute
_NOT_ON_PCI = "0000:00:00.0"  # what a Jetson answers


class _CudaError(Exception):
    pass


def read(bus_ids: list[str]) -> Report:
    """Look each bus id up, then add whatever else CUDA lists."""
    try:
        _call(driver.cuInit, 0)
        report: Report = {"cuda_version": cuda_version_text(_call(driver.cuDriverGetVersion)), "devices": []}
        count = _call(driver.cuDeviceGetCount)
    except (_CudaError, RuntimeError) as error:  # the binding raises where the driver lacks a function
        return {"devices": [], "cuda_error": str(error).partition("\n")[0]}

    lookups: list[tuple[Any, object]] = [(driver.cuDeviceGetByPCIBusId, bus_id.encode()) for bus_id in bus_ids]
    lookups += [(driver.cuDeviceGet, ordinal) for ordinal in range(count)]
    found: dict[int, Device] = {}
    for function, argument in lookups:
        try:
            handle = _call(function, argument)
            found[int(handle)] = found.get(int(handle)) or _describe(handle)
        except (_CudaError, RuntimeError):
            continue  # discovery reports a GPU that no library could read
    report["devices"] = list(found.values())
    return report


def _describe(handle: Any) -> Device:
    name = _text(_call(driver.cuDeviceGetName, 256, handle))
    identifier = uuid.UUID(bytes=bytes(_call(driver.cuDeviceGetUuid, handle).bytes))
    major, minor, integrated = (
        _call(driver.cuDeviceGetAttribute, attribute, handle)
        for attribute in (
            _ATTRIBUTE.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            _ATTRIBUTE.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            _ATTRIBUTE.CU_DEVICE_ATTRIBUTE_INTEGRATED,
        )
    )
    device: Device = {
        "uuid": f"{'MIG' if ' MIG ' in name else 'GPU'}-{identifier}",
        "name": name,
        "capability": [major, minor],
        "discrete": not integrated,
    }
    status, bus_text = driver.cuDeviceGetPCIBusId(32, handle)
    if not int(status) and (bus_id := normalize_bus_id(_text(bus_text))) and bus_id != _NOT_ON_PCI:
        device["pci_bus_id"] = bus_id
    if not integrated:  # there, CUDA's total is the whole of the system's memory
        device["total_bytes"] = _call(driver.cuDeviceTotalMem, handle)
    return device


def _call(function: Any, *arguments: object) -> Any:
    status, *values = function(*arguments)
    if int(status):
        raise _CudaError(f"{function.__name__} gave {status.name}")
    return values[0] if values else None


def _text(buffer: bytes) -> str:
    return buffer.partition(b"\0")[0].decode(errors="replace")
