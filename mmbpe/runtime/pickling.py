"""Keeps what was computed on demand out of pickles."""

from functools import cached_property
from typing import Any


class PickledWithoutCaches:
    """Leaves out each `cached_property`, so that use does not change an object's pickle."""

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }
