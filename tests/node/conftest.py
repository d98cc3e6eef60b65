import pytest

from harness.controlplane import CommandError, ControlPlane
from harness.driver import Driver, gpu
from harness.guest import image, machine, node
from harness.guest.site import Site
from harness.guest.tunnel import tunnel


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A real node with two 24 GiB GPUs, which are the driver doubles'. Its logs end up in .cache/guest/logs."""
    with machine.boot() as guest, tunnel(guest) as socket, ControlPlane(tunnel=socket) as control_plane:
        try:
            image.build(guest)
            node.join(guest, control_plane)
            control_plane.create_namespace("vrambudget", {"pod-security.kubernetes.io/enforce": "privileged"})
            site = Site(guest, control_plane, Driver(tmp_path_factory.mktemp("driver"), [gpu(0), gpu(1)]))
            site.install_driver()
            yield site
        finally:
            (machine.LOGS / "journal.log").write_text(guest.run("journalctl --output=cat"))


@pytest.fixture(autouse=True)
def _show_the_cluster(site):
    """Pytest shows this beside a failure."""
    yield
    print(site.plane.kubectl("get", "pods,events", "--all-namespaces")[-6000:])
    try:
        print(site.plane.kubectl("logs", "--namespace=vrambudget", "--selector=app.kubernetes.io/component=agent"))
    except CommandError as error:
        print(error)
