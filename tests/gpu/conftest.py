import shutil

import pytest

from vrambudget import _nvml


@pytest.fixture(scope="session")
def real_gpu():
    """Unlike a missing program, a missing GPU is a skip in CI too."""
    gpus = _nvml.visible_gpus()
    if not gpus or not shutil.which("nvidia-smi"):
        pytest.skip("there is no NVIDIA GPU here")
    return gpus[0]


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
