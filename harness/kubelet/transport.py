"""gRPC over Unix sockets, as the kubelet uses it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc


def dial(socket: Path, authority: str = "localhost") -> grpc.Channel:
    """Connect afresh, with gRPC's default 4 MiB receive limit."""
    options = [
        ("grpc.default_authority", authority),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 100),
    ]
    return grpc.insecure_channel(f"unix:{socket}", options)


def serve(socket: Path, add: Callable[[object, grpc.Server], None], servicer: object) -> grpc.Server:
    server = grpc.server(ThreadPoolExecutor(4, "kubelet"))
    add(servicer, server)
    server.add_insecure_port(f"unix:{socket}")
    server.start()
    return server


def describe(error: Exception) -> str:
    """Word an error as Go's gRPC does."""
    if not isinstance(error, grpc.RpcError):
        return str(error)
    return f"rpc error: code = {error.code().name.title().replace('_', '')} desc = {error.details()}"
