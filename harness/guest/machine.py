"""Booting the guest under software emulation, and running commands in it."""

import io
import shlex
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ..children import child, free_ports, wait_for
from ..controlplane import CommandError
from ..tools import CACHE, program
from . import disk

HOST_LOOPBACK = "10.0.2.2"  # the host's 127.0.0.1, as QEMU's user network shows it to the guest
ADDRESS = "10.0.2.15"
LOGS = CACHE / "guest" / "logs"

_KERNEL_OPTIONS = (
    "root=/dev/nvme0n1 rw console=ttyS0 net.ifnames=0 panic=-1 tsc=reliable mitigations=off init_on_alloc=0 norandmaps"
)
# Both image stores lie on the disk that is kept, since hashing and unpacking a layer takes minutes when emulated.
_MOUNT = """
modprobe virtio_blk
mount --mkdir --read-only /dev/vda /inputs
mount --mkdir /dev/vdb /var/lib/containers
mkdir -p /var/lib/containers/containerd
mount --mkdir --bind /var/lib/containers/containerd /var/lib/containerd
"""


class Guest:
    def __init__(self, directory: Path, ssh_port: int) -> None:
        options = {
            "BatchMode": "yes",
            "ConnectTimeout": "30",
            "ControlMaster": "auto",
            "ControlPath": directory / "ssh",
            "ControlPersist": "600",
            "HostKeyAlias": "guest",
            "IdentitiesOnly": "yes",
            "IdentityFile": disk.system() / "key",
            "UserKnownHostsFile": disk.system() / "known_hosts",
        }
        self.ssh = [program("ssh", disk.APT_REMEDY), "-F", "none", "-p", str(ssh_port), "root@127.0.0.1"]
        self.ssh += [f'-o{name}="{value}"' for name, value in options.items()]

    def run(self, script: str, stdin: bytes = b"") -> str:
        """Run shell commands as root, stop at the first that fails, and return their output."""
        command = [*self.ssh, shlex.join(["bash", "-euo", "pipefail", "-c", script])]
        result = subprocess.run(command, input=stdin, capture_output=True)
        if result.returncode:
            raise CommandError(f"{script}\n{(result.stdout + result.stderr).decode(errors='replace')[-4000:]}")
        return result.stdout.decode()

    def write(self, files: Mapping[str, str | bytes]) -> None:
        """Write files by absolute path, making their directories."""
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for path, content in files.items():
                data = content.encode() if isinstance(content, str) else content
                entry = tarfile.TarInfo(path.lstrip("/"))
                entry.size = len(data)
                tar.addfile(entry, io.BytesIO(data))
        self.run("tar -C / -x --touch", archive.getvalue())

    def answers(self) -> bool:
        return subprocess.run([*self.ssh, "true"], stdin=subprocess.DEVNULL, capture_output=True).returncode == 0


@contextmanager
def boot() -> Iterator[Guest]:
    """Boot from the cached disk, which stays as it is."""
    qemu = program("qemu-system-x86_64", disk.APT_REMEDY)
    system = disk.system()
    LOGS.mkdir(exist_ok=True)
    console = LOGS / "console.log"
    console.write_text("")
    with tempfile.TemporaryDirectory(prefix="vb-guest-") as name:
        directory = Path(name)
        disk.make_inputs(directory / "inputs.img")
        (ssh_port,) = free_ports(1)
        command = [
            # One CPU: on a busy host, two spend most of their time waiting for each other.
            # Nehalem has no AVX, which is slower to emulate than the plain code that programs fall back on.
            *(qemu, "-accel", "tcg,thread=single", "-cpu", "Nehalem", "-smp", "1", "-m", "4096"),
            *("-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot", "-kernel", f"{system}/vmlinuz"),
            *("-append", _KERNEL_OPTIONS),
            *("-drive", f"file={system}/root.img,format=raw,if=none,id=root,snapshot=on"),
            *("-device", "nvme,drive=root,serial=root"),
            *("-drive", f"file={directory}/inputs.img,format=raw,if=virtio,readonly=on"),
            *("-drive", f"file={system}/layers.img,format=raw,if=virtio"),
            *("-nic", f"user,model=virtio-net-pci,ipv6=off,hostfwd=tcp:127.0.0.1:{ssh_port}-:22"),
        ]
        with child(command, console) as process:
            guest = Guest(directory, ssh_port)

            def booted() -> bool:
                if process.poll() is not None:
                    raise CommandError(f"QEMU exited: {console.read_text(errors='replace')[-2000:]}")
                return guest.answers()

            wait_for(booted, f"the guest to boot (see {console})", timeout_seconds=900, every_seconds=2)
            guest.run(_MOUNT)
            yield guest
