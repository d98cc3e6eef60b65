"""Listening for Xid errors through NVML. Only the helper process imports this."""

import contextlib
from collections.abc import Mapping
from typing import Any

import pynvml

_MAX_EVENTS = 1000  # for one report, so that a storm of Xids cannot make it miss its deadline
_WAIT_MILLISECONDS = 1  # nvml.h does not say what 0 means


class XidListener:
    def __init__(self) -> None:
        self._events: Any = None
        self._uuids: dict[bytes, str] = {}  # by handle, since a GPU that fell off the bus cannot be asked
        self._listening: set[str] = set()
        self._deaf: set[str] = set()

    def listen(self, handles: Mapping[str, Any]) -> list[str]:
        """Listen to these GPUs from now on. Return the UUIDs of those whose Xids cannot be heard."""
        self._listening &= handles.keys()
        self._deaf &= handles.keys()
        while waiting := sorted(handles.keys() - self._listening - self._deaf):
            uuid = waiting[0]
            try:
                self._events = self._events or pynvml.nvmlEventSetCreate()
                pynvml.nvmlDeviceRegisterEvents(handles[uuid], pynvml.nvmlEventTypeXidCriticalError, self._events)
            except pynvml.NVMLError as error:
                self._deaf.add(uuid)
                if error.value == pynvml.NVML_ERROR_UNKNOWN:  # which leaves the whole set in an undefined state
                    self.close()
            else:
                self._listening.add(uuid)
                self._uuids[bytes(handles[uuid])] = uuid
        return sorted(self._deaf)

    def collect(self) -> dict[str, list[int]]:
        """Return the Xids raised since the last call, by UUID. One from no known GPU is charged to them all."""
        xids: dict[str, list[int]] = {}
        for _ in range(_MAX_EVENTS if self._events else 0):
            try:
                event = pynvml.nvmlEventSetWait_v2(self._events, _WAIT_MILLISECONDS)
            except pynvml.NVMLError as error:
                if error.value != pynvml.NVML_ERROR_TIMEOUT:  # one lost GPU fails the wait for all in its set
                    self.close()
                break
            uuid = self._uuids.get(bytes(event.device))
            for suspect in [uuid] if uuid else self._listening:
                xids.setdefault(suspect, []).append(event.eventData)
        return xids

    def close(self) -> None:
        if self._events:
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlEventSetFree(self._events)
        self._events = None
        self._uuids.clear()
        self._listening.clear()
