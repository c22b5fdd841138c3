"""What mmbpe raises and warns of."""

import warnings


class Error(Exception):
    """Something a user can cause and mend. The message names the cause and the remedy."""


class UsageError(Error, ValueError):
    """A wrong call: an option's value, or a combination of options, makes no sense."""


class DataWarning(UserWarning):
    """Data was skipped or changed, or the result is not quite what was asked for."""


def warn(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=3)


def require_at_least(least: int, option: str, value: int | None) -> None:
    """Refuse an option that is given and is not a whole number of at least `least`."""
    if value is not None and (not hasattr(value, "__index__") or value < least):
        raise UsageError(f"{option} must be a whole number of at least {least}, not {value!r}.")
