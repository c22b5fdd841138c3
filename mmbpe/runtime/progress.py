"""Progress on standard error: a bar on a terminal, sparse plain lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

from mmbpe.runtime.sizes import format_size

BYTES = "B"
_SECONDS_BEFORE_BAR = 0.5
_SECONDS_BETWEEN_LINES = 15.0
_SECONDS_BETWEEN_SUMS = 0.5
_MOST_SUMS_A_SECOND = 24  # of all workers together, since each sum wakes the driver

_listener: ContextVar[Callable[[int], object] | None] = ContextVar("listener", default=None)


def advance(amount: int) -> None:
    """Report work done, from the driver or from a task in a worker."""
    if listener := _listener.get():
        listener(amount)


def keep_alive() -> None:
    """Let the display's clock run during work that it does not count."""
    advance(0)


@contextmanager
def listening(listener: Callable[[int], object] | None) -> Iterator[None]:
    """Send what `advance` reports inside the block to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def gathering(listener: Callable[[int], object], workers: int) -> Iterator[None]:
    """As `listening`, in sums, for a listener in another process that hears from so many."""
    seconds = max(_SECONDS_BETWEEN_SUMS, workers / _MOST_SUMS_A_SECOND)
    unsent, due = 0, 0.0

    def gather(amount: int) -> None:
        nonlocal unsent, due
        unsent += amount
        if (now := time.monotonic()) >= due:
            listener(unsent)
            unsent, due = 0, now + seconds

    with listening(gather):
        yield
    if unsent:
        listener(unsent)


@contextmanager
def show_progress(label: str, total: int | None, noun: str, *, enabled: bool) -> Iterator[None]:
    """Show what `advance` reports inside the block. `noun` is `BYTES` or a plural noun."""
    if not enabled or not sys.stderr.isatty():
        with listening(_LogLines(label, total, noun).update if enabled else None):
            yield
        return
    from tqdm import tqdm

    with (
        tqdm(
            desc=label,
            total=total,
            unit=noun if noun == BYTES else f" {noun}",
            unit_scale=True,
            unit_divisor=1024 if noun == BYTES else 1000,
            delay=_SECONDS_BEFORE_BAR,
            miniters=0,
            dynamic_ncols=True,
            leave=False,
        ) as bar,
        listening(bar.update),
    ):
        yield


class _LogLines:
    """Prints a line now and then, less often the longer the work takes."""

    def __init__(self, label: str, total: int | None, noun: str) -> None:
        self._label, self._total, self._noun = label, total, noun
        self._done = 0
        self._started = time.monotonic()
        self._next_line_at = _SECONDS_BETWEEN_LINES / 3

    def update(self, amount: int) -> None:
        self._done += amount
        elapsed = time.monotonic() - self._started
        if elapsed < self._next_line_at or not self._done:
            return
        self._next_line_at = elapsed + max(_SECONDS_BETWEEN_LINES, elapsed / 10)
        rate = self._done / elapsed
        line = f"{self._label}: {self._amount(self._done)}, {self._amount(rate)}/s"
        if self._total:
            left = timedelta(seconds=round(max(self._total - self._done, 0) / rate))
            line += f", {min(self._done / self._total, 1):.0%} done, {left} left"
        print(line, file=sys.stderr, flush=True)

    def _amount(self, amount: float) -> str:
        return format_size(amount) if self._noun == BYTES else f"{amount:,.0f} {self._noun}"
