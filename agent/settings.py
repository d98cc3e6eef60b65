"""Every setting of the agent, with its default."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from vrambudget._sizes import GIB, MIB, Share

from .model import Capability, Mode


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    mode: Mode = "auto"
    node_name: str | None = None
    listen: str = "0.0.0.0:9484"

    interval_seconds: float = 5
    driver_timeout_seconds: float = 10
    stale_after_seconds: float = 30
    settle_seconds: float = 30
    overrun_grace_seconds: float = 60

    headroom: int | Share = 256 * MIB
    unit: int = GIB
    min_compute_capability: Capability = Capability(8, 0)
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    ignored_xids: frozenset[int] = frozenset({13, 31, 43, 45, 68, 109})

    inject: Literal["envvar", "volume-mounts", "cdi", "device-nodes"] = "envvar"
    driver_root: Path | None = None
    host_driver_root: Path | None = None

    simulate: Path | None = None
    sysfs: Path = Path("/sys")
    procfs: Path = Path("/proc")
    state_dir: Path = Path("/var/lib/vrambudget")
    device_plugin_dir: Path = Path("/var/lib/kubelet/device-plugins")
    pod_resources_socket: Path = Path("/var/lib/kubelet/pod-resources/kubelet.sock")
    plugin_registry_dir: Path = Path("/var/lib/kubelet/plugins_registry")
    dra_plugin_dir: Path = Path("/var/lib/kubelet/plugins/gpu.vrambudget.io")
    cdi_dir: Path = Path("/var/run/cdi")
    static_cdi_dir: Path = Path("/etc/cdi")
