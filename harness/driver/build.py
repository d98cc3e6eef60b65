"""Compiling the doubles."""

import hashlib
import os
import subprocess
from functools import cache
from pathlib import Path

from harness.tools import CACHE, program

NVML, CUDA = "libnvidia-ml.so.1", "libcuda.so.1"
_HERE = Path(__file__).parent
_SOURCES = {NVML: "nvml.c", CUDA: "cuda.c"}
_FLAGS = ("-shared", "-fPIC", "-O1", "-pthread", "-Wall", "-Wl,-Bsymbolic")


@cache
def library(name: str) -> Path:
    """Return the compiled double of NVML or CUDA, which is kept until its source changes."""
    source = _HERE / _SOURCES[name]
    digest = hashlib.sha256(source.read_bytes() + (_HERE / "state.h").read_bytes()).hexdigest()[:16]
    built = CACHE / "driver" / digest / name
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        draft = built.with_name(f"{name}.{os.getpid()}")
        compiler = program("cc", "install a C compiler, such as gcc")
        subprocess.run([compiler, *_FLAGS, f"-Wl,-soname,{name}", "-o", draft, source], check=True)
        draft.replace(built)
    return built
