"""Compiling the harness's small C libraries."""

import hashlib
import os
import subprocess
from pathlib import Path

from .tools import CACHE, program

_FLAGS = ("-shared", "-fPIC", "-O2", "-pthread", "-Wall", "-Wl,-Bsymbolic")


def shared_library(source: Path, name: str) -> Path:
    """Return `source` compiled under the soname `name`, alone in a folder. It is kept until the source changes."""
    text = b"".join(path.read_bytes() for path in (source, *sorted(source.parent.glob("*.h"))))
    built = CACHE / "native" / hashlib.sha256(text).hexdigest()[:16] / name
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        draft = built.with_name(f"{name}.{os.getpid()}")
        compiler = program("cc", "install a C compiler, such as gcc")
        subprocess.run([compiler, *_FLAGS, f"-Wl,-soname,{name}", "-o", draft, source, "-ldl"], check=True)
        draft.replace(built)
    return built
