"""Pytest fixtures that every test folder shares."""

from collections.abc import Iterator

import pytest

from .controlplane import ControlPlane


@pytest.fixture(scope="session")
def control_plane() -> Iterator[ControlPlane]:
    """One control plane for the whole run. A test that leaves objects in it should use `cluster`."""
    with ControlPlane() as plane:
        yield plane


@pytest.fixture
def cluster(control_plane: ControlPlane) -> Iterator[ControlPlane]:
    """The shared control plane, emptied after the test."""
    yield control_plane
    control_plane.reset()
