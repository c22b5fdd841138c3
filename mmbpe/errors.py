"""What mmbpe raises and warns of."""

import sys
import warnings
from contextvars import ContextVar

# Whoever must give the same warnings again later sets a list here, which gets their messages.
warnings_given: ContextVar[list[str]] = ContextVar("warnings_given")


class Error(Exception):
    """Something a user can cause and mend. The message names the cause and the remedy."""

    def __str__(self) -> str:
        return printable(super().__str__())


class UsageError(Error, ValueError):
    """A wrong call: an option's value, or a combination of options, makes no sense."""


class DataWarning(UserWarning):
    """Data was skipped or changed, or the result is not quite what was asked for."""


def printable(text: str) -> str:
    """`text` with whatever could steer a terminal written as an escape. Line feeds stay."""
    return "".join(
        char if char.isprintable() or char == "\n" else char.encode("unicode_escape").decode()
        for char in text
    )


def warn(message: str) -> None:
    """Give a `DataWarning`, at the line that called into mmbpe."""
    warnings_given.get([]).append(message)
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("mmbpe."):
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(message), DataWarning, stacklevel=level)


def require_at_least(least: int, option: str, value: int | None) -> None:
    """Refuse an option that is given and is not a whole number of at least `least`."""
    if value is not None and (not hasattr(value, "__index__") or value < least):
        raise UsageError(f"{option} must be a whole number of at least {least}, not {value!r}.")
