"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import click

_Command = TypeVar("_Command", bound=Callable[..., object])
_PATH = click.Path(path_type=Path, readable=False)
_MACHINE_OPTIONS = (
    click.option("--config", type=_PATH, metavar="FILE", help="A YAML file of settings."),
    click.option(
        "--simulate",
        type=_PATH,
        metavar="FILE",
        help="Replace the hardware with `nvidia-smi -q -x` output or a YAML machine file.",
    ),
    click.option("--sysfs", type=_PATH, metavar="DIR", help="Where sysfs is mounted.  [default: /sys]"),
    click.option("--headroom", metavar="SIZE", help="Kept back on each GPU, like 1GiB or 5%.  [default: 256MiB]"),
)


def machine_options(command: _Command) -> _Command:
    """Add `config`, and the settings `simulate`, `sysfs` and `headroom`. Each is None unless given."""
    for option in reversed(_MACHINE_OPTIONS):
        command = option(command)
    return command
