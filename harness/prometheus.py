"""A real Prometheus on 127.0.0.1."""

import json
import urllib.error
import urllib.request
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import urlencode

from .children import child, free_ports, wait_for
from .tools import ROOT, program

RULES = ROOT / "charts" / "vrambudget" / "rules" / "vrambudget.yaml"

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Sample(NamedTuple):
    labels: dict[str, str]
    value: float


class QueryError(Exception):
    """Prometheus refused a query."""


def promtool() -> str:
    return program("promtool", "put it on PATH, or with apt run `apt-get update` and then `make tools`")


def agents_job(ports: Iterable[int]) -> dict[str, Any]:
    """Scrape agents as the ServiceMonitor does, which gives each target the labels of the agent's own pod."""
    own = {"namespace": "vrambudget", "container": "agent"}
    targets = [{"targets": [f"127.0.0.1:{port}"], "labels": own | {"pod": f"agent-{port}"}} for port in ports]
    return {"job_name": "vrambudget", "honor_labels": True, "static_configs": targets}


class Prometheus:
    """A context manager. It scrapes, and evaluates the chart's rules, every second."""

    def __init__(self, directory: Path, jobs: Sequence[Mapping[str, Any]]) -> None:
        self._directory, self._jobs = directory, jobs
        self._address = f"127.0.0.1:{free_ports(1)[0]}"

    def __enter__(self) -> Self:
        self._directory.mkdir(exist_ok=True)
        timing = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config = {"global": timing, "rule_files": [str(RULES)], "scrape_configs": self._jobs}
        (self._directory / "prometheus.yml").write_text(json.dumps(config))
        log = self._directory / "prometheus.log"
        with ExitStack() as stack:
            process = stack.enter_context(child([program("prometheus"), f"--web.listen-address={self._address}"], log))

            def ready() -> bool:
                if process.poll() is not None:
                    raise RuntimeError(f"Prometheus exited: {log.read_text()[-2000:]}")
                try:
                    return bool(self.query("vector(1)"))
                except (OSError, QueryError):
                    return False

            wait_for(ready, "Prometheus to start")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def get(self, path: str, **query: str) -> Any:
        """Return the `data` of an answer under /api/v1/."""
        try:
            with _DIRECT.open(f"http://{self._address}/api/v1/{path}?{urlencode(query)}", timeout=60) as response:
                return json.load(response)["data"]
        except urllib.error.HTTPError as error:
            raise QueryError(f"{query}: {error.read().decode()}") from None

    def query(self, expr: str) -> list[Sample]:
        return [Sample(each["metric"], float(each["value"][1])) for each in self.get("query", query=expr)["result"]]
