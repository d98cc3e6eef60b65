"""Warnings and progress, on the `vrambudget` logger. `logging` is imported late, to keep reading a budget quick."""

_given: set[str] = set()


def warn(message: str) -> None:
    import logging

    logging.getLogger("vrambudget").warning("%s", message)


def warn_once(message: str) -> None:
    if message not in _given:
        _given.add(message)
        warn(message)


def progress(message: str) -> None:
    """Say what long work is doing now. The commands show these as they go."""
    import logging

    logging.getLogger("vrambudget").info("%s", message)
