"""The image that the real Dockerfile gave."""

import pytest

from harness.guest import image

pytestmark = pytest.mark.node


def test_the_image_is_under_200_mb(site):
    size = image.size_bytes(site.guest)
    print(f"The image's layers hold {size / 1e6:.0f} MB.")
    print(site.node()["status"]["nodeInfo"])
    assert 100e6 < size < 200e6


def test_the_image_holds_no_driver_toolkit_compiler_or_onnx(site):
    names = site.guest.run(f"""
        container=$(buildah from --pull=never {image.IMAGE})
        find "$(buildah mount "$container")" -printf '%f\\n'
        buildah rm "$container"
    """).split("\n")
    assert "vrambudget-agent" in names
    unwanted = ("libcuda", "libnvidia", "libcublas", "libnvrtc", "onnx", "numpy")
    assert [name for name in names if name.startswith(unwanted) or name in ("nvcc", "cc", "cc1", "clang")] == []
