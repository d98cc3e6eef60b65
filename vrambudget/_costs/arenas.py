"""What a provider's allocator holds in order to serve one run's buffers. It is more than what is live."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._sizes import KIB, MIB

# The WebGPU provider's buffer sizes.
_SMALL_BUCKETS = (64, 128, 256, 512, *(KIB << power for power in range(1, 14)))
_BUCKETS = np.array([*_SMALL_BUCKETS, *(int(mib * MIB) for mib in (12, 16, 25, 32, 42.1875, 56.25, 64, 128, 160))])
_ARENA_GRAIN, _ARENA_DEAD_BYTES, _ARENA_RUNS = 256, 128 * MIB, 3
_ARENA_MARGIN, _ARENA_LEAST = 1.05, 1.5  # Times the replay, and times what is live.


class Buffer(NamedTuple):
    """GPU memory that is live from one step to another, both included."""

    first: int
    last: int
    size_bytes: int
    least_bytes: int  # Its size for the smallest inputs.


def live_bytes(buffers: Sequence[Buffer]) -> NDArray[np.int64]:
    """Return what is live at each step."""
    first, last, size, _ = _columns(buffers)
    return _running_total(first, last, size)


def exact(buffers: Sequence[Buffer]) -> int:
    """An allocator that wastes nothing."""
    return int(live_bytes(buffers).max())


def arena(buffers: Sequence[Buffer]) -> int:
    """ONNX Runtime's arena, with a margin.

    Fusions and smaller inputs change the order of requests. A small buffer may then split the region that the largest
    needs, which takes a new one.
    """
    largest = max((buffer.size_bytes for buffer in buffers), default=0)
    return int(max(replay_arena(buffers) * _ARENA_MARGIN + largest, exact(buffers) * _ARENA_LEAST))


def buckets(buffers: Sequence[Buffer]) -> int:
    """WebGPU rounds each buffer up to a fixed size, and keeps it for the next request of that size.

    So each size holds as many buffers as were ever live at once, and smaller inputs fill the smaller sizes as well.
    """
    first, last, size, least = _columns(buffers)
    largest, smallest = np.searchsorted(_BUCKETS, size), np.searchsorted(_BUCKETS, least)
    # A buffer above all sizes is released, but lasts until the GPU has caught up, which may be during the next run.
    held = 2 * int(size[largest == len(_BUCKETS)].sum())
    for index, bucket in enumerate(_BUCKETS.tolist()):
        inside = (smallest <= index) & (index <= largest)
        held += bucket * int(_running_total(first[inside], last[inside], np.ones(inside.sum(), np.int64)).max())
    return held


def replay_arena(buffers: Sequence[Buffer]) -> int:
    """Return what the arena holds after a few runs, when it grows by just what is asked for (`kSameAsRequested`)."""
    events = [(buffer.first, False, index) for index, buffer in enumerate(buffers) if buffer.size_bytes]
    events += [(buffer.last, True, index) for index, buffer in enumerate(buffers) if buffer.size_bytes]
    events.sort()
    sizes = [-(-buffer.size_bytes // _ARENA_GRAIN) * _ARENA_GRAIN for buffer in buffers]
    pool = _Arena()
    taken: dict[int, tuple[int, int]] = {}
    for _ in range(_ARENA_RUNS):
        before = pool.held_bytes
        for _, ends, index in events:
            if ends:
                pool.release(*taken[index])
            else:
                taken[index] = pool.take(sizes[index])
        if pool.held_bytes == before:
            break
    return pool.held_bytes


class _Arena:
    """Best fit, with free neighbours joined within a region. Regions lie a byte apart, so they are never joined."""

    def __init__(self) -> None:
        self.held_bytes = self._top = 0
        self._free: list[tuple[int, int]] = []  # Size and address, in order.
        self._size_at: dict[int, int] = {}
        self._start_before: dict[int, int] = {}

    def take(self, size: int) -> tuple[int, int]:
        at = bisect.bisect_left(self._free, (size, 0))
        if at == len(self._free):
            self.held_bytes += size
            self._top += size + 1
            return self._top - size, size
        found, address = self._free[at]
        self._remove(address)
        if found < 2 * size and found - size < _ARENA_DEAD_BYTES:
            return address, found
        self._add(address + size, found - size)
        return address, size

    def release(self, address: int, size: int) -> None:
        if address + size in self._size_at:
            size += self._remove(address + size)
        if address in self._start_before:
            address = self._start_before[address]
            size += self._remove(address)
        self._add(address, size)

    def _add(self, address: int, size: int) -> None:
        bisect.insort(self._free, (size, address))
        self._size_at[address], self._start_before[address + size] = size, address

    def _remove(self, address: int) -> int:
        size = self._size_at.pop(address)
        del self._start_before[address + size], self._free[bisect.bisect_left(self._free, (size, address))]
        return size


def _columns(buffers: Sequence[Buffer]) -> NDArray[np.int64]:
    return np.array(buffers, np.int64).reshape(-1, 4).T


def _running_total(first: NDArray[np.int64], last: NDArray[np.int64], size: NDArray[np.int64]) -> NDArray[np.int64]:
    change = np.zeros(last.max(initial=0) + 2, np.int64)
    np.add.at(change, first, size)
    np.subtract.at(change, last + 1, size)
    return change.cumsum()[:-1]
