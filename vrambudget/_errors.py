"""The library's errors. Each message names the bad value and the remedy."""


class VramBudgetError(Exception):
    """Base of every error that the library raises. A command exits with status 1."""


class InputError(VramBudgetError, ValueError):
    """A size, file, shape or option is wrong. A command exits with status 2."""
