"""Showing the library's progress messages on standard error."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator

import click
from rich.console import Console
from rich.text import Text

# A log gets no spinner, and no lines for work that is over sooner than this.
_QUIET_SECONDS = 10


class _Progress(logging.Handler):
    def __init__(self, show: Callable[[str], None]) -> None:
        super().__init__()
        self._show = show

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.INFO:
            self._show(record.getMessage())


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    """Also moves whatever ONNX Runtime prints to standard error, which keeps standard output for the result."""
    console, started = Console(stderr=True), time.monotonic()

    def log(message: str) -> None:
        if time.monotonic() - started > _QUIET_SECONDS:
            click.echo(message, err=True)

    with contextlib.ExitStack() as stack:
        if console.is_terminal:
            status = stack.enter_context(console.status("Reading the model"))
            handler = _Progress(lambda message: status.update(Text(message)))
        else:
            handler = _Progress(log)
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        logger = logging.getLogger("vrambudget")
        stack.callback(logger.setLevel, logger.level)
        stack.callback(logger.removeHandler, handler)
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        yield
