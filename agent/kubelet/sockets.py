"""gRPC over the kubelet's Unix sockets."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import grpc

from ..errors import AgentError

MAX_PATH_BYTES = 107
PROBE_SECONDS = 8
_WORKERS = 8


class Identity(NamedTuple):
    """Tells a socket from a later one at the same path."""

    inode: int
    created_ns: int


def identity(path: Path) -> Identity | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return Identity(status.st_ino, status.st_mtime_ns)


def dial(path: Path) -> grpc.Channel:
    options = [
        ("grpc.default_authority", "localhost"),  # some servers refuse the default, which is the escaped path
        ("grpc.use_local_subchannel_pool", 1),  # a new channel must not inherit an old one's backoff
        ("grpc.enable_http_proxy", 0),
        ("grpc.max_receive_message_length", 64 * 2**20),
    ]
    return grpc.insecure_channel(f"unix:{path.absolute()}", options)


def call_empty(channel: grpc.Channel, method: str, timeout_seconds: float) -> bytes:
    """Call `method` with an empty message, and return the reply unparsed."""
    call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(method)
    return call(b"", timeout=timeout_seconds)


def describe(error: grpc.RpcError) -> str:
    return (error.details() or error.code().name)[:200]


class SocketServer:
    """A gRPC server that serves again when its socket is deleted, as a starting kubelet does."""

    def __init__(self, path: Path, add_services: Callable[[grpc.Server], None], harmless_method: str) -> None:
        self._harmless_method = harmless_method
        self.path = path.absolute()
        self._add_services = add_services
        self._pool = ThreadPoolExecutor(_WORKERS, thread_name_prefix="grpc")
        self._server: grpc.Server | None = None
        self._identity: Identity | None = None

    def ensure(self) -> bool:
        """Serve, unless that is so already. Return whether the socket is new."""
        if self._server and identity(self.path) == self._identity:
            return False
        self.stop()  # first, because stopping unlinks the path even if a newer server has bound it
        if len(bytes(self.path)) > MAX_PATH_BYTES:
            raise AgentError(f"{self.path} is too long for a socket: use a directory with a shorter path")
        server = grpc.server(self._pool)
        self._add_services(server)
        try:
            self.path.unlink(missing_ok=True)
            server.add_insecure_port(f"unix:{self.path}")
        except (RuntimeError, OSError) as error:
            raise AgentError(f"cannot serve on {self.path}: mount its directory from the host, writable") from error
        server.start()
        self._server, self._identity = server, identity(self.path)
        return True

    def answers(self) -> bool:
        """Make a call as the kubelet would. A socket that is gone is no failure, since `ensure` brings it back."""
        try:
            with dial(self.path) as channel:
                call_empty(channel, self._harmless_method, PROBE_SECONDS)
        except grpc.RpcError as error:
            return error.code() != grpc.StatusCode.DEADLINE_EXCEEDED
        return True

    def stop(self, grace_seconds: float | None = None) -> None:
        if self._server:
            self._server.stop(grace_seconds).wait(5)
            self._server = None
