"""`--cpu-profile`: cProfile in every process, merged into one pstats file."""

import cProfile
import marshal
import pstats
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, TypeAlias

from mmbpe.errors import UsageError

# pstats's table: (file, line, name) -> (first calls, all calls, own time, total time, callers)
Calls: TypeAlias = dict[tuple[str, int, str], Any]

_ROOT = ("~", 0, "<all processes>")


@contextmanager
def timing_calls(calls: Calls) -> Iterator[None]:
    """Profile the block, and add what it called to `calls`, even if it fails."""
    profiler = cProfile.Profile()
    try:
        if sys.getprofile() is not None:
            raise ValueError  # as `enable` does from Python 3.12 on
        profiler.enable()
    except ValueError:
        raise UsageError(
            "Another profiler is running, and Python allows only one. Leave out --cpu-profile."
        ) from None
    try:
        yield
    finally:
        profiler.create_stats()
        add_calls(calls, profiler.stats)


def add_calls(total: Calls, more: Calls) -> None:
    for function, figures in more.items():
        if function in total:
            figures = pstats.add_func_stats(total[function], figures)  # type: ignore[attr-defined]
        total[function] = figures


def write_calls(calls: Calls, file: BinaryIO) -> None:
    """Viewers draw one tree, so the driver's and the workers' are hung from a common root."""
    tops = {function: figures for function, figures in calls.items() if not figures[4]}
    rooted = {
        function: (first, every, own, total, {_ROOT: (every, first, own, total)})
        for function, (first, every, own, total, _) in tops.items()
    }
    root: Calls = {_ROOT: (1, 1, 0.0, sum(figures[3] for figures in tops.values()), {})}
    marshal.dump(calls | rooted | root, file)
