"""`make demo`: from this machine's GPUs to a real model running inside its grant. It needs no cluster and no root."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from . import vulkan
from .agent import Agent
from .kubelet import Container, Kubelet, make_pod
from .tools import CACHE, ROOT

MACHINE = Path("examples", "machines", "two-gpus.yaml")
# The model needs about 90 MiB, so a grant that is too small for it takes a finer unit than the usual GiB.
UNIT_MIB, UNITS = 16, 3
RESOURCE = f"vrambudget.io/gpu-memory-{UNIT_MIB}mib"

_AGENT = (sys.executable, "-P", "-m", "vrambudget_agent.cli")


def workload_env(container: Container, *, software_gpu: bool) -> dict[str, str]:
    """Return a container's environment for a plain process, which finds the grant file at its path on the host."""
    grant_file = container.host_path(container.env["VRAMBUDGET_GRANT_FILE"])
    hub = {"HF_HUB_CACHE": str(CACHE / "huggingface"), "HF_HUB_VERBOSITY": "error"}
    adapter = vulkan.adapter_env() if software_gpu else None
    return hub | os.environ | (adapter or {}) | container.env | {"VRAMBUDGET_GRANT_FILE": str(grant_file)}


def _heading(text: str) -> None:
    print(f"\n== {text}", flush=True)


def _discover() -> bool:
    """Show the GPUs, and return whether they had to be simulated."""
    _heading("1. The agent looks for GPUs")
    found = json.loads(subprocess.run([*_AGENT, "discover", "--json"], check=True, stdout=subprocess.PIPE).stdout)
    simulated = not any(gpu["available_bytes"] for gpu in found["gpus"])
    if simulated:
        print(f"This machine has no GPU with memory to offer, so the demo passes --simulate {MACHINE}\n", flush=True)
    subprocess.run([*_AGENT, "discover", *(["--simulate", str(MACHINE)] if simulated else [])], check=True)
    return simulated


def _grant(kubelet: Kubelet, agent: Agent) -> Container:
    kubelet.wait(lambda: kubelet.allocatable(RESOURCE))
    print(f"The agent registered, and offers {kubelet.allocatable(RESOURCE)} x {RESOURCE} on its roomiest GPU.")
    pod = kubelet.admit(make_pod("demo", {RESOURCE: UNITS}))
    if pod.error:
        sys.exit(f"The pod was refused: {pod.error}")
    print(f"A pod asks for {UNITS}, and its container gets:")
    for name, value in sorted(pod.main.env.items()):
        print(f"  {name}={value}")
    print("The agent's metrics now say:")
    for name in ("gpu_memory_free_bytes", "gpu_memory_granted_bytes", "gpu_memory_available_bytes"):
        print(f"  vrambudget_{name} {agent.value(name, uuid=pod.main.env['NVIDIA_VISIBLE_DEVICES']):.0f}")
    return pod.main


def _run_workload(container: Container, simulated: bool) -> int:
    _heading("3. A workload reads that grant, and fits a model inside it (examples/workload.py)")
    if simulated and vulkan.adapter_env():
        print("A software Vulkan adapter, through ONNX Runtime's WebGPU provider, stands in for the GPU.", flush=True)
    elif simulated:
        print(
            "Nothing stands in for the GPU. With micromamba, mamba or conda on PATH, a software one does.", flush=True
        )
    env = workload_env(container, software_gpu=simulated)
    return subprocess.run([sys.executable, "-u", "examples/workload.py"], env=env).returncode


def main() -> None:
    os.chdir(ROOT)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    simulated = _discover()
    _heading("2. The agent grants memory over the device plugin's socket, to a stand-in for the kubelet")
    machine = {"simulate": MACHINE} if simulated else {}
    with (
        tempfile.TemporaryDirectory(prefix="vb", dir="/tmp") as root,  # short, for the sockets
        Kubelet(Path(root)) as kubelet,
        Agent(
            Path(root), kubelet.agent_env, kubeconfig=None, command=_AGENT, unit=f"{UNIT_MIB}MiB", **machine
        ) as agent,
    ):
        status = _run_workload(_grant(kubelet, agent), simulated)
    sys.exit(status)


if __name__ == "__main__":
    main()
