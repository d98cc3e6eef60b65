"""Warnings, on the `vrambudget` logger. `logging` is imported on first use, to keep reading a budget quick."""

_given: set[str] = set()


def warn(message: str) -> None:
    import logging

    logging.getLogger("vrambudget").warning("%s", message)


def warn_once(message: str) -> None:
    if message not in _given:
        _given.add(message)
        warn(message)
