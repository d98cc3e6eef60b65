"""A proxy on 127.0.0.1 in front of the harness's API server, which counts what passes and can misbehave."""

import contextlib
import http.client
import json
import socket
import ssl
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Literal, NamedTuple, Self

from .controlplane import Client, kubeconfig_text

Fault = Literal["down", "slow"] | int | None
SLOW_SECONDS = 2
RETRY_AFTER_SECONDS = 2


class Request(NamedTuple):
    seconds: float
    method: str
    path: str


class Proxy:
    """A context manager. `kubeconfig` leads through it, as the identity of `upstream`."""

    def __init__(self, upstream: Client, directory: Path) -> None:
        self.upstream = upstream
        self.kubeconfig = directory / "proxy-kubeconfig"
        self.fault: Fault = None
        self.requests: list[Request] = []
        self.body_bytes = 0  # both ways, without headers and TLS
        self.tls = ssl.create_default_context(cafile=upstream.ca_file)
        self.lock = threading.Lock()
        self.watches: set[socket.socket] = set()
        self._server = _Server(self)
        self.token = ""
        self.rotate_token()

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.set_fault("down")
        self._server.shutdown()
        self._server.server_close()

    def rotate_token(self) -> None:
        """Write a new token, and answer 401 to the old one."""
        self.token = f"token-{time.monotonic_ns()}"
        url = f"http://127.0.0.1:{self._server.server_address[1]}"
        draft = self.kubeconfig.with_suffix(".new")
        draft.write_text(kubeconfig_text(url, str(self.upstream.ca_file), self.token))
        draft.replace(self.kubeconfig)

    def set_fault(self, fault: Fault) -> None:
        """Drop connections, delay, or answer with a status: 409 goes to writes only, and 410 to watches only."""
        self.fault = fault
        if fault is not None:
            with self.lock:
                for watch in self.watches:
                    with contextlib.suppress(OSError):
                        watch.shutdown(socket.SHUT_RDWR)


class _Server(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, proxy: Proxy) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.proxy = proxy


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        proxy = self.server.proxy
        self._link = http.client.HTTPSConnection("127.0.0.1", proxy.upstream.port, context=proxy.tls)
        with contextlib.closing(self._link), contextlib.suppress(OSError, http.client.HTTPException):
            super().handle()

    def __getattr__(self, name: str) -> Callable[[], None]:
        if not name.startswith("do_"):
            raise AttributeError(name)
        return self._serve

    def log_message(self, format: str, *args: object) -> None:
        pass

    def _serve(self) -> None:
        proxy, watch = self.server.proxy, "watch=true" in self.path
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.requests.append(Request(time.monotonic(), self.command, self.path))
        self._count(body)
        fault = proxy.fault
        if fault == "down":
            self.close_connection = True
        elif self.headers.get("Authorization") != f"Bearer {proxy.token}":
            self._refuse(401)
        elif isinstance(fault, int) and {409: self.command != "GET", 410: watch}.get(fault, True):
            self._refuse(fault)
        else:
            time.sleep(SLOW_SECONDS if fault == "slow" else 0)
            self._forward(body, watch=watch)

    def _count(self, data: bytes) -> None:
        with self.server.proxy.lock:
            self.server.proxy.body_bytes += len(data)

    def _refuse(self, status: int) -> None:
        body = json.dumps({"kind": "Status", "code": status, "message": "refused by the test's proxy"}).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if status == 429:
            self.send_header("Retry-After", str(RETRY_AFTER_SECONDS))
        self.end_headers()
        self.wfile.write(body)

    def _forward(self, body: bytes, *, watch: bool) -> None:
        proxy = self.server.proxy
        headers = {"Authorization": f"Bearer {proxy.upstream.token}", "Content-Type": self.headers["Content-Type"]}
        self._link.request(self.command, self.path, body or None, headers)
        reply = self._link.getresponse()
        self.send_response(reply.status)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        # A duplicate, so that another thread can end the read without touching the TLS state.
        with socket.fromfd(self._link.sock.fileno(), socket.AF_INET, socket.SOCK_STREAM) as raw:
            try:
                with proxy.lock:
                    proxy.watches |= {raw} if watch else set()
                while chunk := reply.read1(65536):
                    self._count(chunk)
                    self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            except (OSError, http.client.HTTPException):
                if not watch or proxy.fault == "down":
                    raise
                self._link.close()  # any other fault ends a watch as a server would
            finally:
                with proxy.lock:
                    proxy.watches.discard(raw)
        reply.close()
        self.wfile.write(b"0\r\n\r\n")
