"""The grant file: what the agent writes and the container reads. Standard library only, to keep imports quick."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from ._sizes import MIB

VERSION = 1
FILE_VARIABLE = "VRAMBUDGET_GRANT_FILE"
BYTES_VARIABLE = "VRAMBUDGET_GRANT_BYTES"
FRACTION_VARIABLE = "VRAMBUDGET_GRANT_FRACTION"

# What a CUDA context costs each process: about 520 MiB on an H100, and less on smaller GPUs.
CUDA_CONTEXT_BYTES = 528 * MIB


class Device(NamedTuple):
    """A GPU or MIG instance, and the memory that may be held on it."""

    uuid: str | None
    pci_bus_id: str | None
    compute_capability: str | None
    bytes: int


def dump_grant(devices: Iterable[Device]) -> str:
    """Return the text of a grant file."""
    entries = [
        {
            "uuid": device.uuid,
            "pci_bus_id": device.pci_bus_id,
            "compute_capability": device.compute_capability,
            "resources": [{"kind": "memory_bytes", "value": device.bytes}],
        }
        for device in devices
    ]
    return json.dumps({"version": VERSION, "devices": entries}) + "\n"
