import pytest

from harness import packages


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return packages.copy_checkout(tmp_path_factory.mktemp("packages"))


@pytest.fixture(scope="session")
def built(source):
    """The sdist and the wheel."""
    return packages.build(source)
