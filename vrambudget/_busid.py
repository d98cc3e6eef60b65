"""PCI bus ids, which sysfs, NVML and CUDA each spell in their own way."""

import re

_BUS_ID = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}):([01][0-9a-f])\.([0-7])", re.IGNORECASE | re.ASCII)


def bus_order(text: str) -> tuple[int, ...] | None:
    """Return domain, bus, device and function, or None if `text` is no bus id. As in lspci, no domain means 0."""
    match = _BUS_ID.fullmatch(text.strip())
    return tuple(int(part or "0", 16) for part in match.groups()) if match else None


def normalize_bus_id(text: str) -> str | None:
    """Return sysfs's spelling, `0000:3b:00.0`, or None if `text` is no bus id. A long domain is never cut."""
    parts = bus_order(text)
    return None if parts is None else "{:04x}:{:02x}:{:02x}.{:x}".format(*parts)
