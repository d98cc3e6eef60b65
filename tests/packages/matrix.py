"""Each way to install, with pip and the newest dependencies, on the oldest and the newest Python."""

import shutil
import sys

import pytest

from harness.packages import run, run_main_job
from harness.tools import ROOT, TOOLS, program

PYTHONS = ("python-3.11", "python-3.14")  # the oldest, and the newest that ONNX Runtime has wheels for


def new_environment(python, directory):
    run(program(str(TOOLS / python / "bin" / "python"), "run `make test-packages`"), "-m", "venv", directory)
    return directory / "bin" / "python", "-m", "pip", "--disable-pip-version-check"


@pytest.fixture
def directory(tmp_path):
    """Each environment takes hundreds of MB, so it is not kept."""
    yield tmp_path / "environment"
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="module")
def requirements(source, built):
    git = (program("git", "install git"), "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    shutil.copy(ROOT / ".gitignore", source)
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=test"]):
        run(*git, *arguments)
    return {
        "checkout": f"{source}[agent,cpu]",
        "sdist": f"{built[0]}[agent,cpu]",
        "wheel": f"{built[1]}[agent,cpu]",
        "git": f"vrambudget[agent,cpu] @ git+file://localhost{source}",  # Python 3.11's own pip demands a host
    }


@pytest.mark.parametrize("way", ["checkout", "sdist", "wheel", "git"])
@pytest.mark.parametrize("python", PYTHONS)
def test_the_main_job_runs(python, way, requirements, directory):
    pip = new_environment(python, directory)
    run(*pip, "install", "--no-compile", requirements[way])
    run_main_job(directory)


def test_the_newest_python_runs_all_that_needs_no_onnx_runtime(built, directory):
    pip = new_environment("python-newest", directory)
    run(*pip, "install", "--no-compile", f"{built[1]}[agent]")
    run_main_job(directory, with_runtime=False)


@pytest.mark.parametrize(
    ("present", "extra", "use"),
    [("onnxruntime-gpu", "onnx", "from vrambudget import plan"), ("torch==2.13.0", "torch", "import vrambudget.torch")],
)
def test_an_installed_runtime_is_left_as_it_is(present, extra, use, built, directory):
    pip = new_environment(PYTHONS[0], directory)
    run(*pip, "install", "--no-compile", present)
    before = set(run(*pip, "list", "--format=freeze").split())
    run(*pip, "install", "--no-compile", f"{built[1]}[{extra}]")
    after = set(run(*pip, "list", "--format=freeze").split())
    assert before <= after
    assert not any(line.startswith("onnxruntime==") for line in after)
    run(pip[0], "-c", use, cwd=directory)


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_the_images_lock_has_a_wheel_of_everything(machine, tmp_path):
    platforms = [f"--platform=manylinux_2_{minor}_{machine}" for minor in range(17, 42)]
    run(
        *(sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--python-version=3.13"),
        *(*platforms, f"--platform=manylinux2014_{machine}", f"--dest={tmp_path}"),
        f"--requirement={ROOT / 'requirements' / 'agent.lock'}",
    )
    assert list(tmp_path.glob(f"cuda_bindings-*{machine}.whl"))
