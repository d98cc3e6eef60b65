"""The kubelet's DRA manager: the plugin watcher, and preparing and unpreparing claims."""

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc

from vrambudget_agent.proto import dra_pb2 as pb
from vrambudget_agent.proto import dra_pb2_grpc as rpc
from vrambudget_agent.proto import registration_pb2, registration_pb2_grpc

from .pods import Container, Manifest, Pod
from .transport import describe, dial

_INFO_SECONDS = 1
_CALL_SECONDS = 45


class ClaimError(Exception):
    """It delays a pod, and the call is made again."""


def results(claim: Manifest) -> list[Manifest]:
    return list(claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results", []))


class ClaimManager:
    def __init__(self, registry: Path, changed: threading.Condition) -> None:
        self.wipe_seconds = 30.0
        self.wipe_slices: Callable[[str | None], None] = lambda driver: None  # None: of every driver
        self.drivers: dict[str, Path] = {}  # endpoints by name
        self.calls: list[tuple[str, str]] = []  # (method, claim)
        self._registry, self._changed = registry, changed
        self._users: dict[str, set[Pod]] = {}  # by claim UID
        self._devices: dict[str, list[pb.Device]] = {}
        self._prepared: set[str] = set()  # not in the checkpoint, so a restart prepares again

    def start(self) -> None:
        self.wipe_slices(None)
        self._stopping = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def stop(self) -> None:
        self._stopping.set()
        self._watcher.join()
        with self._changed:
            self.drivers.clear()
            self._prepared.clear()

    def _watch(self) -> None:
        seen: dict[tuple[Path, int, int], str | None] = {}  # the driver behind each socket; None if it was refused
        gone_at: dict[str, float] = {}
        while not self._stopping.wait(0.05):
            sockets = set()
            for path in self._registry.iterdir():
                with contextlib.suppress(FileNotFoundError):
                    if path.is_socket() and not path.name.startswith("."):
                        status = path.stat()
                        sockets.add((path, status.st_ino, status.st_mtime_ns))
            for socket in seen.keys() - sockets:
                if driver := seen.pop(socket):
                    gone_at[driver] = time.monotonic()
                    with self._changed:
                        self.drivers.pop(driver, None)
                        self._changed.notify_all()
            for socket in sockets - seen.keys():
                with contextlib.suppress(grpc.RpcError):  # it is tried again
                    seen[socket] = self._register(socket[0])
            for driver, since in list(gone_at.items()):
                if driver in self.drivers:
                    del gone_at[driver]
                elif time.monotonic() - since >= self.wipe_seconds:
                    del gone_at[driver]
                    self.wipe_slices(driver)

    def _register(self, socket: Path) -> str | None:
        with dial(socket, authority=str(socket)) as channel:
            plugin = registration_pb2_grpc.RegistrationStub(channel)
            info = plugin.GetInfo(registration_pb2.Empty(), timeout=_INFO_SECONDS)
            accepted = info.type == "DRAPlugin" and "v1.DRAPlugin" in info.supported_versions
            error = "" if accepted else f"no handler for {info.type} {list(info.supported_versions)}"
            plugin.NotifyRegistrationStatus(registration_pb2.Status(registered=accepted, error=error), timeout=10)
        if not accepted:
            return None
        with self._changed:
            self.drivers[info.name] = Path(info.endpoint or socket)
            self._changed.notify_all()
        return str(info.name)

    def prepare(self, pod: Pod) -> None:
        with self._changed:
            for claim in pod.claims.values():
                if not results(claim):
                    raise ClaimError(f"ResourceClaim {claim['metadata']['name']} is not allocated")
                self._users.setdefault(claim["metadata"]["uid"], set()).add(pod)
            needed = [claim for claim in pod.claims.values() if claim["metadata"]["uid"] not in self._prepared]
        answers = self._call("NodePrepareResources", needed)
        with self._changed:
            for uid, replies in answers.items():
                self._devices[uid] = [device for reply in replies for device in reply.devices]
                self._prepared.add(uid)

    def unprepare(self, pod: Pod) -> None:
        """Unprepare the claims of which this is the last pod, also those whose prepare failed."""
        with self._changed:
            last = []
            for claim in pod.claims.values():
                users = self._users.get(claim["metadata"]["uid"], set())
                if users == {pod}:
                    last.append(claim)
                    self._prepared.discard(claim["metadata"]["uid"])
                else:
                    users.discard(pod)
        for uid in self._call("NodeUnprepareResources", last):
            with self._changed:
                self._users[uid].discard(pod)

    def _call(self, method: str, claims: list[Manifest]) -> dict[str, list[Any]]:
        """Call each driver once with all its claims, and return the replies by claim UID."""
        answers: dict[str, list[Any]] = {}
        for driver in sorted({result["driver"] for claim in claims for result in results(claim)}):
            own = {
                claim["metadata"]["uid"]: pb.Claim(**{k: claim["metadata"][k] for k in ("namespace", "uid", "name")})
                for claim in claims
                if any(result["driver"] == driver for result in results(claim))
            }
            if not (endpoint := self.drivers.get(driver)):
                raise ClaimError(f"DRA driver {driver} is not registered")
            self.calls += [(method, claim.name) for claim in own.values()]
            try:
                with dial(endpoint) as channel:
                    stub = rpc.DRAPluginStub(channel)
                    reply = getattr(stub, method)(pb.Claims(claims=own.values()), timeout=_CALL_SECONDS)
            except grpc.RpcError as error:
                raise ClaimError(f"{method} failed: {describe(error)}") from None
            if set(reply.claims) != own.keys():
                raise ClaimError(f"{method} answered for claims {sorted(reply.claims)}, not {sorted(own)}")
            for uid, answer in reply.claims.items():
                if answer.error:
                    raise ClaimError(f"{method} failed for ResourceClaim {own[uid].name}: {answer.error}")
                answers.setdefault(uid, []).append(answer)
        return answers

    def devices(self, claim: Manifest, request: str | None) -> list[pb.Device]:
        """Return what was prepared for one request of a claim, or for all."""
        prepared = self._devices.get(claim["metadata"]["uid"], [])
        return [
            device for device in prepared if not (request and device.request_names) or request in device.request_names
        ]

    def cdi_devices(self, pod: Pod, container: Container) -> list[str]:
        devices = [d for name, request in container.claims for d in self.devices(pod.claims[name], request)]
        return [name for device in devices for name in device.cdi_device_ids]
