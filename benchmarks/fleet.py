"""What a fleet asks of the real API server: 100 whole agents in one process, each with 8 simulated GPUs.

python -m benchmarks.fleet
"""

import contextlib
import logging
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from harness.children import wait_for
from harness.controlplane import ControlPlane
from harness.kubelet import RESOURCE, Kubelet, make_pod
from harness.proxy import Proxy
from harness.tools import ROOT
from harness.workloads import PODS
from vrambudget_agent.app import Agent
from vrambudget_agent.settings import Settings

NODES, PODS_AT_START, REST_SECONDS, OUTAGE_SECONDS = 100, 5, 120, 60
MACHINE = ROOT / "examples" / "machines" / "eight-h100.yaml"


@contextlib.contextmanager
def measuring(proxy: Proxy, name: str, per: str, count: float) -> Iterator[None]:
    first, body_bytes = len(proxy.requests), proxy.body_bytes
    yield
    methods = [request.method for request in proxy.requests[first:]]
    reads, size = methods.count("GET"), (proxy.body_bytes - body_bytes) / count / 1024
    print(f"  {name:24} {reads / count:5.2f} reads {(len(methods) - reads) / count:5.2f} writes {size:7.1f} KiB  {per}")


def await_quiet(cluster: ControlPlane, proxy: Proxy, kubelets: dict[str, Kubelet]) -> None:
    def shown() -> bool:
        return all(
            node["status"]["allocatable"].get(RESOURCE) == str(kubelets[node["metadata"]["name"]].allocatable())
            and "vrambudget.io/largest-grant-gib" in node["metadata"]["labels"]
            for node in cluster.items("/api/v1/nodes")
        )

    def quiet() -> bool:
        return len(proxy.watches) == 2 * NODES and time.monotonic() - proxy.requests[-1].seconds > 5

    wait_for(lambda: quiet() and shown(), "the fleet to settle", 300, 1)


def start_pod(cluster: ControlPlane, node: str, name: str, gib: int) -> dict:
    manifest = make_pod(name, gib)
    manifest["spec"]["nodeName"] = node
    cluster.create(PODS, manifest)
    return cluster.patch(f"{PODS}/{name}/status", {"status": {"phase": "Running"}})


def main() -> None:
    logging.getLogger("vrambudget").setLevel(logging.ERROR)
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="vb")))
        cluster = stack.enter_context(ControlPlane())
        proxy = stack.enter_context(Proxy(cluster, root))
        os.environ["KUBECONFIG"] = str(proxy.kubeconfig)
        kubelets, agents = {}, []
        for name in (f"node-{number}" for number in range(NODES)):
            cluster.create_node(name)
            kubelets[name] = kubelet = stack.enter_context(Kubelet(root / name))
            agents.append(Agent(Settings(node_name=name, listen="127.0.0.1:0", simulate=MACHINE, **kubelet.paths)))
            for number in range(PODS_AT_START):
                start_pod(cluster, name, f"{name}-other-{number}", 0)

        print(f"\n{NODES} simulated nodes in device-plugin mode. Sizes are of JSON bodies, both ways.")
        with measuring(proxy, "All start at once", f"a node, with {PODS_AT_START} pods on it", NODES):
            threads = [threading.Thread(target=agent.run) for agent in agents]
            for agent, thread in zip(agents, threads, strict=True):
                thread.start()
                stack.callback(thread.join)
                stack.callback(agent.stop)
            await_quiet(cluster, proxy, kubelets)

        with measuring(proxy, "At rest", "a node and minute", NODES * REST_SECONDS / 60):
            time.sleep(REST_SECONDS)

        with measuring(proxy, "Churn", "a GPU pod's whole life", NODES):
            pods = {name: kubelet.admit(start_pod(cluster, name, name, 20)) for name, kubelet in kubelets.items()}
            assert not any(pod.error for pod in pods.values())
            await_quiet(cluster, proxy, kubelets)
            for name, pod in pods.items():
                kubelets[name].remove(pod)
                cluster.delete(f"{PODS}/{name}")
            time.sleep(3)
            await_quiet(cluster, proxy, kubelets)

        with measuring(proxy, "The API server is down", f"a node, in the first {OUTAGE_SECONDS} s", NODES):
            proxy.set_fault("down")
            time.sleep(OUTAGE_SECONDS)
        with measuring(proxy, "It comes back", "a node", NODES):
            first, started = len(proxy.requests), time.monotonic()
            proxy.set_fault(None)
            await_quiet(cluster, proxy, kubelets)
        print(f"  Those requests were spread over {proxy.requests[-1].seconds - started:.0f} s", end="")
        seconds = [int(request.seconds) for request in proxy.requests[first:]]
        print(f", with {max(map(seconds.count, set(seconds)))} in the busiest second.")
        for agent in agents:
            agent.stop()


if __name__ == "__main__":
    main()
