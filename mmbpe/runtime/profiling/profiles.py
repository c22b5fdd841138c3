"""Profiles a whole job: the driver directly, and each worker task by task.

`--cpu-profile` is cProfile in every process, merged into one pstats file.
"""

import functools
import marshal
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, ParamSpec, TypeAlias, TypeVar

from mmbpe.errors import UsageError, warn
from mmbpe.runtime.files import StrPath, explained_os_errors, require_replaceable, user_path

if TYPE_CHECKING:
    from mmbpe.runtime.profiling.memory import History, MemoryTrace

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")
# pstats's table: (file, line, name) -> (first calls, all calls, own time, total time, callers)
Calls: TypeAlias = dict[tuple[str, int, str], Any]

_ROOT = ("~", 0, "<all processes>")


class _Measured(NamedTuple):
    outcome: Any
    calls: Calls
    history: "History | None"


_BEGINNINGS = {  # of the files that these keywords write
    "cpu_profile": rb"[{\xfb][)\xa9]\x03",  # a marshalled dict whose keys have three parts
    "memory_profile": rb'\[\n\{"ph": ',
    "report": rb'\{\n "(merges|candidates)": \d',
}


@dataclass
class _Profiles:
    calls: Calls | None = None
    trace: "MemoryTrace | None" = None


_profiles: ContextVar[_Profiles | None] = ContextVar("profiles", default=None)


def profiled(job: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """Make a job honour its keywords `cpu_profile` and `memory_profile`, however it ends."""

    @functools.wraps(job)
    def run(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Value:
        paths: list[Any] = [keywords.get("cpu_profile"), keywords.get("memory_profile")]
        _require_own_files(keywords)

        def driver() -> Value:  # a Ctrl-C can make cProfile lose the outermost call: this one
            return job(*arguments, **keywords)

        with nullcontext() if paths == [None, None] else _profiling(*paths):
            return driver()

    return run


def _require_own_files(keywords: dict[str, Any]) -> None:
    writers: dict[str, str] = {}
    for name, beginning in _BEGINNINGS.items():
        if (path := keywords.get(name)) is not None:
            option = "--" + name.replace("_", "-")
            if (first := writers.setdefault(os.path.realpath(user_path(path)), option)) != option:
                raise UsageError(f"{first} and {option} name the same file. Give two.")
            require_replaceable(user_path(path), option, beginning)


def measuring(job: Callable[[Any], Any], *, on_cluster: bool) -> Callable[[Any], Any]:
    """`job` as a worker is to run it. Pass what it returns through `collected`."""
    if (profiles := _profiles.get()) is None:
        return job
    # The driver's gauge sees the workers on this machine.
    samples_memory = on_cluster and profiles.trace is not None
    return functools.partial(_task_in_worker, job, profiles.calls is not None, samples_memory)


def collected(outcome: Any) -> Any:
    """A task's own outcome. What its worker measured goes into the profiles."""
    if not isinstance(outcome, _Measured):
        return outcome
    profiles = _profiles.get()
    assert profiles is not None
    if profiles.calls is not None:
        add_calls(profiles.calls, outcome.calls)
    if profiles.trace and outcome.history:
        profiles.trace.add_history(outcome.history)
    return outcome.outcome


def failed(outcome: object) -> bool:
    """Whether an outcome, collected or not, is a failure."""
    return isinstance(outcome.outcome if isinstance(outcome, _Measured) else outcome, Exception)


def _task_in_worker(
    job: Callable[[Any], Any], times_calls: bool, samples_memory: bool, task: object
) -> Any:
    if _profiles.get() is not None:  # a lone worker is the driver, which is being profiled
        return job(task)
    from mmbpe.runtime.profiling.memory import own_history

    def worker_task() -> Any:  # the top of the workers' calls in the profile
        return job(task)

    calls: Calls = {}
    with (
        own_history() if samples_memory else nullcontext() as history,
        timing_calls(calls) if times_calls else nullcontext(),
    ):
        outcome = worker_task()
    return _Measured(outcome, calls, history)


@contextmanager
def _profiling(cpu_path: StrPath | None, memory_path: StrPath | None) -> Iterator[None]:
    from mmbpe.runtime.profiling.memory import tracing

    if cpu_path and memory_path and sys.version_info >= (3, 12):
        warn(
            "This Python's profiler also follows the thread that samples memory, which distorts "
            "the times. For a true --cpu-profile, run without --memory-profile."
        )
    profiles = _Profiles()
    with ExitStack() as stack:
        if memory_path is not None:
            profiles.trace = stack.enter_context(tracing(stack.enter_context(_opened(memory_path))))
        if cpu_path is not None:
            profiles.calls = {}
            stack.callback(write_calls, profiles.calls, stack.enter_context(_opened(cpu_path)))
            stack.enter_context(timing_calls(profiles.calls))
        stack.callback(_profiles.reset, _profiles.set(profiles))
        yield


@contextmanager
def _opened(name: StrPath) -> Iterator[BinaryIO]:
    """Not an atomic write, since the start of a trace is worth having after a kill."""
    path = user_path(name)
    with explained_os_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("wb")
    try:
        yield file
    finally:
        with explained_os_errors(path):
            file.close()


def profile_paths(*given: StrPath | None) -> list[Path]:
    """So that a job does not read its own profiles."""
    return [user_path(path) for path in given if path]


@contextmanager
def timing_calls(calls: Calls) -> Iterator[None]:
    """Profile the block, and add what it called to `calls`, even if it fails."""
    import cProfile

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
    import pstats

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
