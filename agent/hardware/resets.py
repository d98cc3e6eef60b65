"""The GPUs that await a reset, on disk. NVML never repeats an Xid, so a restarted agent would take them for healthy."""

import contextlib
import json
import logging
from collections.abc import Collection
from pathlib import Path

_log = logging.getLogger(__name__)
_VERSION = 1


class ResetRecord:
    def __init__(self, state_dir: Path, procfs: Path) -> None:
        self._path = state_dir / "awaiting-reset.json"
        self._boot_id = ""
        with contextlib.suppress(OSError):
            self._boot_id = (procfs / "sys/kernel/random/boot_id").read_text().strip()
        self._saved: dict[str, int] = {}
        self._failing = False

    def load(self, xids: Collection[int]) -> dict[str, int]:
        """Return the Xid of each GPU that awaits a reset, by UUID. A reboot resets them all."""
        try:
            record = json.loads(self._path.read_bytes())
            if record["version"] == _VERSION and record["boot_id"] == self._boot_id:
                self._saved = {uuid: xid for uuid, xid in record["xids"].items() if xid in xids}
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            pass
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            _log.warning("ignoring %s, which cannot be read: %r", self._path, error)
        return self._saved

    def save(self, xids: dict[str, int]) -> None:
        if xids == self._saved:
            return
        draft = self._path.with_suffix(".tmp")
        try:
            draft.write_text(json.dumps({"version": _VERSION, "boot_id": self._boot_id, "xids": xids}))
            draft.replace(self._path)  # no sync: the record means nothing after a reboot
        except OSError as error:
            if not self._failing:
                _log.warning("cannot write %s (%s): a restart would forget GPU faults", self._path, error.strerror)
            self._failing = True
        else:
            self._saved, self._failing = xids, False
