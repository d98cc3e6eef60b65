"""Child processes that cannot outlive the tests, and waiting for what they do."""

import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

from .tools import program

T = TypeVar("T")


@contextmanager
def child(command: Sequence[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Run a program for the length of the block. The kernel kills it if the calling thread dies first."""
    tied = [program("setpriv", "install util-linux"), "--pdeathsig", "KILL", *command]
    with log.open("ab") as output:
        process = subprocess.Popen(tied, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd=log.parent)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def free_ports(count: int) -> list[int]:
    """Return distinct loopback ports that were free a moment ago."""
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def wait_for(probe: Callable[[], T | None], what: str, timeout_seconds: float = 90, every_seconds: float = 0.1) -> T:
    """Return the first true value that `probe` gives."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_seconds:g} s for {what}")
        time.sleep(every_seconds)
    return value
