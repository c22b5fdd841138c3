"""Bounds on the time and memory of one rendering, of which jinja2 sets none."""

import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

SECONDS = 5  # of CPU time
LEAST_CHARACTERS = 1 << 22
CHARACTERS_PER_RECORD_BYTE = 16

_INTEGER_BITS = 1 << 12
_ITEM_SIZE = 4
_CONTAINERS = (list, tuple, dict)
_FIELD = re.compile(r"%(?:\([^)]*\))?[-+ #*.\d]*|\{(?:[^{}\n]|\{[^{}]*\})*+\}")
_NUMBER = re.compile(r"\d{1,18}")

# Filters and methods whose result can be far larger than all that they are given.
_PADDING = frozenset({"center", "ljust", "rjust", "zfill", "to_bytes", "batch", "slice", "round"})
_SPREADING = frozenset({"expandtabs", "translate", "wordwrap", "urlize", "fromkeys"})
GROWING = _PADDING | _SPREADING | {"replace", "join", "indent", "tojson", "format", "format_map"}


class OverLimit(BaseException):
    """Says what the template did. No `except Exception` within jinja2 may swallow it."""


class RenderLimits:
    """Its methods are called by the template, as `marks.py` rewrites it."""

    def __init__(self) -> None:
        self.begin(0)

    def begin(self, record_bytes: int) -> None:
        self._most = self._room = LEAST_CHARACTERS + CHARACTERS_PER_RECORD_BYTE * record_bytes
        self._next_look = time.monotonic() + 0.01
        self._cpu_deadline: float | None = None

    def tick(self, value: Any = None) -> Any:
        if time.monotonic() > self._next_look:  # the CPU's clock is dearer to read
            self._cpu_deadline = self._cpu_deadline or time.thread_time() + SECONDS
            if (left := self._cpu_deadline - time.thread_time()) < 0:
                raise OverLimit(f"ran for more than {SECONDS} seconds")
            self._next_look = time.monotonic() + left
        return value

    def written(self, value: Any) -> str:
        text = value if type(value) is str else str(value)
        self._room -= len(text)
        if self._room < 0:
            raise self._too_large()
        return text

    def short(self, value: Any) -> Any:
        if isinstance(value, str | bytes) and len(value) > self._most:
            raise self._too_large()
        return value

    def small(self, value: Any) -> Any:
        """A list can hold one long text many times over, so this looks inside."""
        if (len(value) if type(value) is str else self._size(value)) > self._most:
            raise self._too_large()
        return value

    def joined(self, parts: Any) -> str:
        parts = list(parts)
        if sum(map(len, parts)) > self._most:
            raise self._too_large()
        return "".join(parts)

    def before_operator(self, operator: str, left: Any, right: Any) -> None:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length()
            bits = {"*": bits + right.bit_length(), "**": bits * right}.get(operator, 0)
            if bits > _INTEGER_BITS:
                raise OverLimit(f"made a number of more than {_INTEGER_BITS} bits")
        elif operator == "*" and isinstance(left, int) != isinstance(right, int):
            times, repeated = (left, right) if isinstance(left, int) else (right, left)
            self._spend(times * self._size(repeated))
        elif operator == "%" and isinstance(left, str | bytes):
            self.before_growing("format", left, right if type(right) is tuple else [right])

    def before_growing(self, name: str, subject: Any, arguments: Sequence[Any]) -> None:
        """Charges the most that a filter or method of `GROWING` can add to its `subject`."""
        self.tick()
        numbers = max((abs(each) for each in arguments if isinstance(each, int)), default=0)
        texts = max(map(self._size, arguments), default=0)
        if name == "replace" and len(arguments) > 1:
            self._spend(str(subject).count(str(arguments[0])) * self._size(arguments[1]))
        elif name == "join":
            self._spend(len(subject) * texts if isinstance(subject, str | list | tuple) else 0)
        elif name in ("indent", "tojson"):
            if arguments:
                self._spend(_lines_in(subject) * max(numbers, texts))
        elif name in ("format", "format_map"):
            spelled = str(subject)
            for field in _FIELD.findall(spelled):
                takes_width = "*" in field or "{" in field[1:]  # from among the arguments
                widths = _NUMBER.findall(field + str(arguments) if takes_width else field)
                self._spend(texts + sum(map(int, widths)))
        else:
            self._spend(numbers if name in _PADDING else len(str(subject)) * max(numbers, texts))

    def _spend(self, characters: int) -> None:
        self._room -= max(characters, 0)
        if self._room < 0:
            raise self._too_large()

    def _size(self, value: Any) -> int:
        """About how long `value` is as text. The count stops past the limit."""
        size, waiting = 0, [value]
        while waiting and size <= self._most:
            value = waiting.pop()
            if isinstance(value, str | bytes):
                size += len(value)
            elif isinstance(value, _CONTAINERS) or hasattr(type(value), "mapping"):
                size += _ITEM_SIZE * len(value)
                waiting += value
                if isinstance(value, dict):
                    waiting += value.values()
        return size

    def _too_large(self) -> OverLimit:
        return OverLimit(f"made more than {self._most:,} characters")


def _lines_in(value: Any) -> int:
    if isinstance(value, str):
        return value.count("\n") + 1
    if isinstance(value, _CONTAINERS):
        return 2 + sum(map(_lines_in, value.values() if isinstance(value, Mapping) else value))
    return 1
