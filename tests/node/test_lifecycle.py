"""One install's whole life on a real kubelet, in each mode. The tests are steps, and run in order."""

import json
import sys
import time

import pytest

from harness.controlplane import CommandError
from harness.guest import node
from harness.guest.site import MEMORY, PODS, container_id, eventually
from harness.packages import run

pytestmark = pytest.mark.node

GIB, MIB = 2**30, 2**20
CAPACITY = 24 * GIB - 256 * MIB
STATE = "/var/lib/vrambudget"
STATUS_TICK_SECONDS = 10


@pytest.fixture(scope="module", params=["device-plugin", "dra"])
def installed(request, site):
    site.mode = request.param
    site.install()
    return site


@pytest.fixture(scope="module")
def holders(installed):
    """Two running pods that leave 7 GiB on one GPU and 11 on the other: their containers and grants, by name."""
    found = {}
    for name, gib in {"first": 16, "second": 12}.items():
        installed.ask(name, gib, "vrambudget budget --json; exec sleep infinity")
        found[name] = installed.running(name), installed.grant(name)
    return found


def offered(site):
    """What the scheduler sees: the allocatable count, or each GPU's capacity."""
    if site.mode == "dra":
        return sorted(each["spec"]["devices"][0]["capacity"]["memory"]["value"] for each in site.slices())
    return site.node()["status"]["allocatable"].get(MEMORY)


def expect_offer(site, *, count, capacities_mib=(CAPACITY // MIB,) * 2):
    wanted = sorted(f"{mib}Mi" for mib in capacities_mib) if site.mode == "dra" else str(count)
    eventually(lambda: offered(site) == wanted, f"an offer of {wanted}")


def assert_undisturbed(site, holders):
    assert {name: (container_id(site.pod(name)), site.grant(name)) for name in holders} == holders
    assert all(site.pod(name)["status"]["phase"] == "Running" for name in holders)


def assert_still_granting(site, holders):
    """The holders are still charged, and a new pod gets what is left on the only GPU that has room."""
    eventually(lambda: node.is_ready(site.agent()), "the agent to be Ready")
    expect_offer(site, count=28 + 11)
    assert site.metric("gpu_memory_granted_bytes") == 28 * GIB
    site.ask("newcomer", 11)
    site.running("newcomer")
    assert site.grant("newcomer") == (holders["second"][1][0], 11 * GIB)
    site.remove("newcomer")
    eventually(lambda: site.metric("gpu_memory_granted_bytes") == 28 * GIB, "the newcomer's memory to return")
    assert_undisturbed(site, holders)


def take(site, sizes):
    """Let a process outside Kubernetes use that much of each GPU."""
    for position, size in enumerate(sizes):
        site.driver.set_processes(position, {1: size} if size else {})
    site.sync_driver()


def our_keys(site):
    metadata = site.node()["metadata"]
    return {key for key in (*metadata["labels"], *metadata["annotations"]) if key.startswith("vrambudget.io/")}


def test_the_node_gains_labels_and_memory(installed):
    expect_offer(installed, count=23)
    eventually(lambda: "vrambudget.io/gpus" in our_keys(installed), "the labels")
    labels = installed.node()["metadata"]["labels"]
    assert (labels["vrambudget.io/gpu.count"], labels["vrambudget.io/pci-bus-id.0000-01-00.0"]) == ("2", "86")
    assert "vrambudget.io/simulated" not in labels


def test_the_kubelet_does_not_fight_the_offer(installed):
    take(installed, ["10GiB", "10GiB"])
    expect_offer(installed, count=13, capacities_mib=[CAPACITY // MIB - 10240] * 2)
    # A status update that the kubelet began before the change may land just after it.
    time.sleep(STATUS_TICK_SECONDS)
    settled, until = offered(installed), time.monotonic() + 3 * STATUS_TICK_SECONDS
    while time.monotonic() < until:
        assert offered(installed) == settled
        time.sleep(0.2)
    assert settled in ("13", [f"{CAPACITY // MIB - 10240}Mi"] * 2)
    take(installed, [None, None])
    expect_offer(installed, count=23)


def test_the_agent_is_confined(installed):
    status = installed.guest.run(f"cat /proc/{installed.pid(container_id(installed.agent()))}/status")
    fields = dict(line.split(":\t") for line in status.splitlines())
    assert (int(fields["CapBnd"], 16), fields["Seccomp"], fields["NoNewPrivs"]) == (0, "2", "1")
    with pytest.raises(CommandError, match="Read-only file system"):
        installed.execute(installed.agent()["metadata"]["name"], "touch /opt/x", "vrambudget")


def test_helm_test_and_doctor_pass(installed):
    output = installed.plane.helm("test", "vrambudget", "--namespace=vrambudget", "--logs", "--timeout=10m")
    assert f"{node.NAME}: 2 x NVIDIA-A10, offers" in output
    assert "vrambudget works." in output
    print(installed.execute(installed.agent()["metadata"]["name"], "vrambudget-agent doctor", "vrambudget"))


def test_the_library_reads_each_pods_own_grant(installed, holders):
    for name, gib in {"first": 16, "second": 12}.items():
        output = eventually(lambda name=name: installed.plane.kubectl("logs", name), "the library's answer")
        assert json.loads(output).items() >= {"bytes": gib * GIB, "source": "grant"}.items()
        uuid, size = holders[name][1]
        assert (installed.execute(name, "echo $NVIDIA_VISIBLE_DEVICES").strip(), size) == (uuid, gib * GIB)
    assert {grant[0] for _, grant in holders.values()} == {installed.driver.uuid(0), installed.driver.uuid(1)}


def test_a_pod_cannot_change_its_grant_or_see_another(installed, holders):
    mounts = [line.split() for line in installed.execute("first", "cat /proc/self/mountinfo").splitlines()]
    ((target, options),) = [(mount[4], mount[5]) for mount in mounts if STATE in mount[3]]
    assert (target, options.split(",")[0]) == ("/run/vrambudget/grant.json", "ro")
    assert installed.execute("first", f"ls /run/vrambudget; ls {STATE} 2>/dev/null || true") == "grant.json\n"
    assert installed.guest.run(f"stat -c '%a %U' {STATE}/grants") == "700 root\n"


def test_a_pod_that_fits_no_single_gpu_stays_pending(installed, holders):
    expect_offer(installed, count=28 + 11)
    installed.ask("too-large", 12)
    reason = "cannot allocate all claims" if installed.mode == "dra" else f"Insufficient {MEMORY}"
    eventually(lambda: reason in str(installed.pod("too-large")["status"]), "the scheduler's verdict")
    assert "nodeName" not in installed.pod("too-large")["spec"]
    installed.remove("too-large")


def test_a_holders_use_is_traced_to_its_container(installed, holders):
    container, (uuid, _) = holders["second"]
    installed.driver.set_processes(uuid, {installed.pid(container): "5GiB"})
    installed.sync_driver()
    eventually(lambda: installed.metric("container_memory_used_bytes", pod="second") == 5 * GIB, "its use to show")
    assert installed.metric("gpu_memory_foreign_bytes") == 0
    take(installed, [None, None])


def test_the_commands_read_the_agent_through_the_api_server(installed, holders):
    def output(*arguments):
        return run(sys.executable, "-m", "vrambudget_agent.cli", *arguments, KUBECONFIG=str(installed.plane.kubeconfig))

    assert "on GPU" in output("nodes", "--fit=11GiB")
    assert "second" in output("top", "--node", node.NAME)


def test_pods_survive_a_killed_agent(installed, holders):
    old = container_id(installed.agent())
    installed.guest.run(f"kill -KILL {installed.pid(old)}")
    eventually(lambda: container_id(installed.agent()) not in (old, None), "a new agent")
    assert_still_granting(installed, holders)


def test_pods_survive_a_kubelet_restart(installed, holders):
    agent, slices = container_id(installed.agent()), {each["metadata"]["uid"] for each in installed.slices()}
    started = installed.guest.run("date +%s; systemctl restart kubelet").strip()
    socket = "gpu.vrambudget.io" if installed.mode == "dra" else MEMORY
    journal = f"journalctl --unit=kubelet --since=@{started} --output=cat | grep -i regist || true"
    eventually(lambda: socket in installed.guest.run(journal), "the agent to register with the new kubelet")
    if installed.mode == "dra":
        eventually(lambda: len({each["metadata"]["uid"] for each in installed.slices()} - slices) == 2, "new slices")
    assert_still_granting(installed, holders)
    assert container_id(installed.agent()) == agent


def test_pods_survive_a_budget_below_their_grants(installed, holders):
    take(installed, ["20GiB", "20GiB"])
    expect_offer(installed, count=28, capacities_mib=[CAPACITY // MIB - 20480] * 2)
    assert_undisturbed(installed, holders)
    take(installed, [None, None])
    expect_offer(installed, count=28 + 11)


def test_pods_survive_an_upgrade_that_rolls_the_agent(installed, holders):
    old = installed.agent()["metadata"]["uid"]
    installed.install(overrun_grace_seconds=90)
    assert installed.agent()["metadata"]["uid"] != old
    assert_still_granting(installed, holders)


def test_a_restarted_container_keeps_its_grant(installed, holders):
    old, grant = holders["first"]
    installed.guest.run(f"kill -KILL {installed.pid(old)}")
    eventually(lambda: container_id(installed.pod("first")) not in (old, None), "a new container")
    holders["first"] = installed.running("first"), grant
    assert_undisturbed(installed, holders)
    assert installed.metric("gpu_memory_granted_bytes") == 28 * GIB


def test_uninstall_spares_pods_and_cleanup_waits_for_them(installed, holders):
    installed.uninstall()
    assert_undisturbed(installed, holders)

    installed.install("--set=cleanup=true")
    query = {"labelSelector": "app.kubernetes.io/component=cleanup"}
    refusal = "these pods hold grants: default/first, default/second"
    eventually(lambda: refusal in str(installed.plane.items("/api/v1/pods", **query)), "the clean-up to refuse")
    assert "vrambudget.io/gpu.present" in our_keys(installed)
    assert_undisturbed(installed, holders)

    for name in holders:
        installed.remove(name, wait=False)
    if installed.mode == "dra":
        scopes = "ls -d /sys/fs/cgroup/kubepods.slice/*/*/*.scope"
        eventually(lambda: holders["first"][0] not in installed.guest.run(scopes), "the container to stop")
        assert len(installed.plane.items(PODS)) == 2, "the kubelet waits for an agent to release the claims"
        installed.install()
        eventually(lambda: not installed.plane.items(PODS), "the holders to go")
        installed.install("--set=cleanup=true")
    installed.rolled_out("vrambudget-cleanup")
    installed.uninstall()
    assert our_keys(installed) == set()
    assert installed.slices() == []
    assert installed.guest.run(f"find {STATE} /var/run/cdi -mindepth 1") == ""
    eventually(lambda: not installed.plane.items(PODS), "the holders to go")
