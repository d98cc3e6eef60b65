"""The real `vrambudget-agent run`, as a child process on loopback."""

import os
import re
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from prometheus_client.parser import text_string_to_metric_families

from .children import free_ports, wait_for

_AMBIENT = re.compile("KUBECONFIG|KUBERNETES_SERVICE_|VRAMBUDGET_")


class Agent:
    """A context manager. `env` joins it to a kubelet and a driver; `settings` are named as in the settings file."""

    def __init__(
        self,
        directory: Path,
        env: Mapping[str, str],
        *,
        kubeconfig: Path | None = None,
        command: Sequence[str] = (sys.executable, "-P", "-m", "vrambudget_agent.cli"),
        **settings: object,
    ) -> None:
        self.port = free_ports(1)[0]
        self.url = f"http://127.0.0.1:{self.port}"
        self.settings = {"interval_seconds": 0.2, "listen": f"127.0.0.1:{self.port}", **settings}
        self.env = {key: value for key, value in os.environ.items() if not _AMBIENT.match(key)} | dict(env)
        if kubeconfig:
            self.env["KUBECONFIG"] = str(kubeconfig)
        self.command = command
        self.process: subprocess.Popen[bytes] | None = None
        self._log_file = directory / f"agent-{self.port}.log"

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type:
            print(self.log, file=sys.stderr)
            self.kill()
        else:
            self.stop()
            if "Traceback" in self.log:
                raise AssertionError(f"the agent logged a traceback:\n{self.log}")

    @property
    def log(self) -> str:
        return self._log_file.read_text()

    def start(self, *, wait: bool = True) -> Self:
        """Start with the current `settings`, and wait until the agent is ready."""
        env = self.env | {f"VRAMBUDGET_AGENT_{name.upper()}": str(value) for name, value in self.settings.items()}
        with self._log_file.open("ab") as log:
            self.process = subprocess.Popen(
                [*self.command, "run"], env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        if wait:
            wait_for(self._ready, "the agent to be ready", every_seconds=0.05)
        return self

    def stop(self, number: int = signal.SIGTERM) -> None:
        if self.process:
            self.process.send_signal(number)
            self.process.wait(60)
            self.process = None

    def kill(self) -> None:
        self.stop(signal.SIGKILL)

    def get(self, path: str) -> tuple[int, str]:
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                self.url + path, timeout=30
            ) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read().decode()

    def samples(self, name: str, **labels: str) -> list[tuple[dict[str, str], float]]:
        """Return the labels and value of each series of `vrambudget_<name>` that has `labels`."""
        return [
            (sample.labels, sample.value)
            for family in text_string_to_metric_families(self.get("/metrics")[1])
            for sample in family.samples
            if sample.name == f"vrambudget_{name}" and labels.items() <= sample.labels.items()
        ]

    def value(self, name: str, **labels: str) -> float | None:
        """Return the sum of those series, or None if there is none."""
        found = self.samples(name, **labels)
        return sum(value for _, value in found) if found else None

    def _ready(self) -> bool:
        if self.process is None or self.process.poll() is not None:
            raise RuntimeError(f"the agent has exited:\n{self.log}")
        try:
            return self.get("/readyz")[0] == 200
        except OSError:
            return False
