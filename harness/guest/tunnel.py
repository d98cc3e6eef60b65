"""The API server's way to the guest's kubelet and pods, which the host has no route to."""

import socketserver
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .machine import Guest


@contextmanager
def tunnel(guest: Guest) -> Iterator[Path]:
    """Serve an HTTP CONNECT proxy on a Unix socket. Each connection is made from inside the guest."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            target = self.rfile.readline().split()[1].decode()
            while self.rfile.readline().strip():
                pass
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            subprocess.run([*guest.ssh, "-W", target], stdin=self.request, stdout=self.request)

    with tempfile.TemporaryDirectory(prefix="vb") as directory:
        path = Path(directory, "tunnel")
        with socketserver.ThreadingUnixStreamServer(str(path), Handler) as server:
            server.daemon_threads = True
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                yield path
            finally:
                server.shutdown()
