"""The kubelet's pod resources service."""

import threading
import time
from collections.abc import Callable
from pathlib import Path

import grpc

from vrambudget_agent.proto import podresources_pb2 as pb
from vrambudget_agent.proto import podresources_pb2_grpc as rpc

from .claims import ClaimManager, results
from .devices import DeviceManager
from .pods import Container, Pod
from .transport import serve

_BURST = 10


class PodResources:
    def __init__(
        self,
        socket: Path,
        changed: threading.Condition,
        pods: Callable[[], list[Pod]],
        devices: DeviceManager,
        claims: ClaimManager,
    ) -> None:
        self.failing = False
        self.lists_finished = False  # as before 1.34
        self.calls_per_second: float | None = 100
        self.lists = 0  # how many List calls were answered
        self._socket, self._changed, self._pods, self._devices, self._claims = socket, changed, pods, devices, claims
        self._tokens, self._filled_at = float(_BURST), time.monotonic()

    def start(self) -> None:
        self._server = serve(self._socket, rpc.add_PodResourcesListerServicer_to_server, self)

    def stop(self) -> None:
        self._server.stop(None).wait()

    def List(self, request: pb.Empty, context: grpc.ServicerContext) -> pb.PodList:
        with self._changed:
            self._let_in(context)
            self._devices.free_inactive()
            pods = [
                pb.Pod(
                    name=pod.name,
                    namespace=pod.namespace,
                    containers=[self._container(pod, each) for each in pod.containers.values() if each.kind != "init"],
                )
                for pod in self._pods()
                if pod.active or self.lists_finished
            ]
            self.lists += 1
            self._changed.notify_all()
        return pb.PodList(pods=pods)

    def GetAllocatableResources(self, request: pb.Empty, context: grpc.ServicerContext) -> pb.Allocatable:
        with self._changed:
            self._let_in(context)
            return pb.Allocatable(devices=_entries({name: ids for name, (ids, _) in self._devices.lists().items()}))

    def _let_in(self, context: grpc.ServicerContext) -> None:
        if self.failing:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the stand-in was told to fail")
        if self.calls_per_second is not None:
            now = time.monotonic()
            self._tokens = min(_BURST, self._tokens + (now - self._filled_at) * self.calls_per_second)
            self._filled_at = now
            if self._tokens < 1:
                context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "rejected by rate limit")
            self._tokens -= 1

    def _container(self, pod: Pod, container: Container) -> pb.Container:
        if not pod.active:
            return pb.Container(name=container.name)
        claims = [
            pb.Claim(
                name=claim["metadata"]["name"],
                namespace=claim["metadata"]["namespace"],
                devices=[
                    pb.ClaimDevice(driver_name=each["driver"], pool_name=each["pool"], device_name=each["device"])
                    for each in results(claim)
                ],
            )
            for name, _ in container.claims
            if (claim := pod.claims.get(name)) and self._claims.devices(claim, None)
        ]
        return pb.Container(name=container.name, devices=_entries(container.ids), claims=claims)


def _entries(ids_by_resource: dict[str, frozenset[str]]) -> list[pb.Devices]:
    """The kubelet sends an entry for each id, not for each resource."""
    return [pb.Devices(resource_name=name, ids=[id_]) for name, ids in ids_by_resource.items() for id_ in sorted(ids)]
