"""Compute capabilities for captures, which have none, and the architecture that each capability belongs to."""

import re

from ..model import Capability

# By capability: PCI device ids, then a pattern for product names. The first row that matches wins.
_PRODUCTS = (
    ((6, 0), (0x15F7, 0x15F8, 0x15F9), r"G?P100"),
    ((6, 1), (0x1B38, 0x1BB3, 0x1C30), r"P40?|P[0-9]{3,4}|GTX 10[5-8]0|TITAN Xp"),
    ((7, 0), (0x1DB1, 0x1DB4, 0x1DB5), r"G?V100S?|TITAN V"),
    ((7, 5), (0x1EB8, 0x2184), r"T4G?|T[0-9]{3,4}|GTX 16[0-9]0|RTX 20[6-8]0|Quadro RTX|TITAN RTX|DGX Display"),
    ((8, 0), (0x20B0, 0x20B2, 0x20B5, 0x20B7, 0x20F1), r"A[18]00X?|A30X?"),
    ((8, 6), (0x2204, 0x2235, 0x2236, 0x2237), r"A(2|10[GM]?|16|40)|RTX A[0-9]{3,4}|RTX 30[5-9]0"),
    ((8, 7), (), r"Orin"),
    ((8, 9), (0x2684, 0x26B9, 0x27B8), r"L(4|20|40S?)|RTX 40[5-9]0|Ada"),
    ((9, 0), (0x2321, 0x2330, 0x2335, 0x2342), r"H[18]00|H20|G?H200"),
    ((10, 0), (0x2901, 0x2941), r"G?B200"),
    ((10, 3), (0x31C2,), r"G?B300"),
    ((12, 0), (0x2B85, 0x2BB5), r"RTX 50[5-9]0|RTX PRO"),
    ((12, 1), (0x2E12,), r"GB10"),
)
# The first capability of each architecture.
_ARCHITECTURES = {
    "kepler": (3, 0),
    "maxwell": (5, 0),
    "pascal": (6, 0),
    "volta": (7, 0),
    "turing": (7, 5),
    "ampere": (8, 0),
    "ada-lovelace": (8, 9),
    "hopper": (9, 0),
    "blackwell": (10, 0),
}
_NEWEST_KNOWN_MAJOR = 12


def capability_of(device_id: int | None, name: str) -> Capability | None:
    rows = [row for row in _PRODUCTS if device_id in row[1]]
    rows = rows or [row for row in _PRODUCTS if re.search(rf"\b(?:{row[2]})\b", name, re.IGNORECASE)]
    return Capability(*rows[0][0]) if rows else None


def least_capability_of(architecture: str) -> Capability | None:
    first = _ARCHITECTURES.get(architecture.lower().replace(" ", "-"))
    return Capability(*first) if first else None


def architecture_of(capability: Capability | None) -> str | None:
    if capability is None or capability.major > _NEWEST_KNOWN_MAJOR:
        return None
    return next((name for name, first in reversed(_ARCHITECTURES.items()) if capability >= first), None)
