"""Other nodes than the usual one: no GPU, simulated GPUs, and each way of passing a GPU to a container."""

import json

import pytest

from harness.controlplane import CHART
from harness.guest import image
from harness.guest.site import MEMORY, eventually
from harness.tools import ROOT

pytestmark = pytest.mark.node


@pytest.fixture(scope="module", autouse=True)
def _uninstall_afterwards(site):
    yield
    site.uninstall()


def test_with_no_gpu_the_agent_is_ready_and_idle(site):
    site.mode = "auto"
    site.install(driver=False)
    first = site.metric("last_reading_timestamp_seconds")
    eventually(lambda: site.metric("last_reading_timestamp_seconds") > first + 30, "half a minute of readings")
    (status,) = site.agent()["status"]["containerStatuses"]
    assert (status["ready"], status["restartCount"]) == (True, 0)
    assert "vrambudget.io/gpu.present" not in site.node()["metadata"]["labels"]
    assert site.node()["status"]["allocatable"].get(MEMORY, "0") == "0"


def test_the_kind_profile_runs_the_example_job(site):
    site.mode = "device-plugin"
    site.install("--values", CHART / "profiles" / "kind.yaml", driver=False)
    job = (ROOT / "manifests" / "examples" / "job.yaml").read_text()
    site.plane.kubectl("apply", "--filename=-", stdin=job.replace("registry.example/vrambudget", image.REPOSITORY))
    site.plane.kubectl("wait", "job/show-budget", "--for=condition=Complete", "--timeout=10m")
    assert "6 GiB" in site.plane.kubectl("logs", "job/show-budget")
    assert site.node()["metadata"]["labels"]["vrambudget.io/simulated"] == "true"
    site.plane.kubectl("delete", "job/show-budget", "--cascade=foreground")


@pytest.mark.parametrize("mode", ["device-plugin", "dra"])
def test_each_way_of_passing_a_gpu_reaches_the_container(site, mode):
    """There is no NVIDIA runtime here, so the device nodes are copies of /dev/null and the CDI spec is made up."""
    uuids = [site.driver.uuid(0), site.driver.uuid(1)]
    devices = [{"name": uuid, "containerEdits": {"env": [f"FROM_CDI={uuid}"]}} for uuid in uuids]
    site.guest.write(
        {"/etc/cdi/nvidia.json": json.dumps({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices})}
    )
    site.guest.run("for name in nvidia0 nvidia1 nvidiactl nvidia-uvm; do cp -a /dev/null /dev/$name; done")
    site.mode = mode
    ways = ("cdi", "volume-mounts", "device-nodes")
    site.install(overrides=[{"match_labels": {"inject": way}, "settings": {"inject": way}} for way in ways])

    for way in ways:
        readings = site.metric("last_reading_timestamp_seconds")
        site.plane.kubectl("label", "nodes", "--all", "--overwrite", f"inject={way}")
        eventually(lambda since=readings: site.metric("last_reading_timestamp_seconds") > since + 15, "the change")
        site.ask(way, 2)
        site.running(way)
        uuid, _ = site.grant(way)
        script, expected = {
            "cdi": ("echo $FROM_CDI $NVIDIA_VISIBLE_DEVICES", [uuid, "void"]),
            "volume-mounts": ("ls $NVIDIA_VISIBLE_DEVICES", [uuid]),
            "device-nodes": (
                "cd /dev; ls nvidia*; ls /usr/local/nvidia/usr/lib/*",
                [f"nvidia{uuids.index(uuid)}", "nvidiactl", "nvidia-uvm", "libcuda.so.1", "libnvidia-ml.so.1"],
            ),
        }[way]
        assert sorted(site.execute(way, script).split()) == sorted(expected)
        site.remove(way)
