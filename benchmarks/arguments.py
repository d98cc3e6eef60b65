"""The command line of the benchmarks that take the planner's models."""

import argparse
from collections.abc import Sequence

from harness.models import WORKLOADS


def chosen(description: str | None, parts: Sequence[str]) -> tuple[list[str], Sequence[str]]:
    """Return the models and the parts to run."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(WORKLOADS))
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(WORKLOADS):
        parser.error(f"no model {unknown.pop()!r}: choose from {', '.join(WORKLOADS)}")
    return arguments.models or list(WORKLOADS), [arguments.only] if arguments.only else parts
