"""What a container runtime does with CDI device names."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from .pods import Edits, Mount


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", alias_generator=to_camel)


class _Mount(_Strict):
    host_path: str
    container_path: str
    type: str = ""
    options: list[str] = []


class _DeviceNode(_Strict):
    path: str
    host_path: str = ""
    type: str = ""
    major: int = 0
    minor: int = 0
    file_mode: int = 0
    permissions: str = ""
    uid: int = 0
    gid: int = 0


class _Edits(_Strict):
    env: list[str] = []
    mounts: list[_Mount] = []
    device_nodes: list[_DeviceNode] = []
    hooks: list[dict[str, Any]] = []


class _Device(_Strict):
    name: str = Field(pattern=r"^[A-Za-z0-9]([A-Za-z0-9_.:-]*[A-Za-z0-9])?$")
    container_edits: _Edits


class _Spec(_Strict):
    cdi_version: str = Field(pattern=r"^[01]\.[0-9]+\.[0-9]+$")
    kind: str = Field(pattern=r"^[A-Za-z0-9._-]+/[A-Za-z0-9._-]+$")
    devices: list[_Device] = Field(min_length=1)
    container_edits: _Edits = _Edits()


def resolve(names: Iterable[str], folders: Iterable[Path]) -> Edits:
    """Return the edits of the named devices. Later folders win. A file with an unknown field counts as absent."""
    known: dict[str, tuple[_Edits, _Edits]] = {}
    faults: list[str] = []
    for path in _spec_files(folders):
        try:
            spec = _Spec.model_validate(yaml.safe_load(path.read_bytes()))
        except (OSError, yaml.YAMLError, ValidationError) as error:
            faults.append(f"{path.name}: {error}")
            continue
        known |= {f"{spec.kind}={d.name}": (spec.container_edits, d.container_edits) for d in spec.devices}
    edits = Edits()
    for name in names:
        if name not in known:
            raise LookupError("; ".join([f"unresolvable CDI devices {name}", *faults]))
        for part in known[name]:
            edits.env |= dict(entry.split("=", 1) for entry in part.env)
            edits.mounts |= {m.container_path: Mount(Path(m.host_path), "ro" in m.options) for m in part.mounts}
            edits.device_nodes += [node.path for node in part.device_nodes]
    return edits


def _spec_files(folders: Iterable[Path]) -> Iterator[Path]:
    for folder in folders:
        yield from (path for path in sorted(folder.iterdir()) if path.suffix in (".json", ".yaml"))
