"""In place of a container runtime: nothing runs, but containers get ids, edits and made-up processes."""

import itertools
import random
import shutil
from pathlib import Path

from . import cdi
from .pods import Container, Edits, Pod

SYSTEMD_CGROUP = (
    "0::/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod{u_id}.slice/cri-containerd-{id}.scope\n"
)


class Runtime:
    def __init__(self, procfs: Path, cdi_folders: tuple[Path, ...], rng: random.Random) -> None:
        self.cgroup = SYSTEMD_CGROUP  # may also use {uid}
        self._procfs, self._cdi_folders, self._rng = procfs, cdi_folders, rng
        self._pids = itertools.count(1000)

    def start(self, container: Container, edits: Edits) -> None:
        """Raise LookupError where a real container would not start, or would find a folder in place of its file."""
        if edits.cdi_devices:
            edits.extend(cdi.resolve(edits.cdi_devices, self._cdi_folders))
        for mount in edits.mounts.values():
            if not mount.host_path.exists():
                raise LookupError(f"the mount source {mount.host_path} does not exist")
        container.env, container.mounts = edits.env, edits.mounts
        container.device_nodes, container.cdi_devices = edits.device_nodes, edits.cdi_devices
        container.id, container.state, container.error = self._rng.randbytes(32).hex(), "running", None
        container.starts += 1

    def stop(self, container: Container) -> None:
        if container.state == "running":
            container.state = "exited"
        while container.pids:
            shutil.rmtree(self._procfs / str(container.pids.pop()))

    def spawn(self, pod: Pod, container: Container) -> int:
        pid = self._process(self.cgroup.format(uid=pod.uid, u_id=pod.uid.replace("-", "_"), id=container.id))
        container.pids.append(pid)
        return pid

    def spawn_foreign(self) -> int:
        return self._process("0::/user.slice/user-1000.slice/session-1.scope\n")

    def _process(self, cgroup: str) -> int:
        pid = next(self._pids)
        folder = self._procfs / str(pid)
        folder.mkdir()
        (folder / "cgroup").write_text(cgroup)
        (folder / "stat").write_text(f"{pid} (python) S{' 0' * 18} {pid}{' 0' * 30}\n")  # field 22 is the start time
        return pid
