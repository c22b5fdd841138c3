"""Profiles a whole job: the driver directly, and each worker task by task.

`--cpu-profile` is cProfile in every process, merged into one pstats file. `--memory-profile` is
RSS and PSS over time, as counters in Chrome's trace-event JSON.

The trace is an array that grows as the job runs. Viewers open it even if a kill left it unclosed.
"""

import functools
import json
import marshal
import os
import struct
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, ParamSpec, Self, TypeAlias, TypeVar

from mmbpe.errors import UsageError, warn
from mmbpe.runtime import interpreter
from mmbpe.runtime.files import StrPath, explained_os_errors, require_replaceable, user_path
from mmbpe.runtime.sizes import MIB

_SECONDS_BETWEEN_SAMPLES = 0.02
_SECONDS_BETWEEN_SEARCHES = 0.5
_SECONDS_IN_A_TICK = 0.05
_MOST_SAMPLES_OF_A_TASK = 1024
_LEAST_CHANGE = MIB // 2  # worth an event
_SUMS = struct.Struct("<qq")
Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")
# pstats's table: (file, line, name) -> (first calls, all calls, own time, total time, callers)
Calls: TypeAlias = dict[tuple[str, int, str], Any]

_ROOT = ("~", 0, "<all processes>")


class ProcessMemory(NamedTuple):
    pid: int
    rss: int
    pss: int  # the RSS again, where the system has no PSS or it was not asked for


class MemoryGauge:
    """Samples the memory of this process and its descendants, from a thread."""

    def __init__(self, on_sample: Callable[[list[ProcessMemory]], None] | None = None) -> None:
        """PSS takes long to read, so only `on_sample` is given it."""
        self._on_sample = on_sample
        self._interval = _SECONDS_IN_A_TICK if on_sample else _SECONDS_BETWEEN_SAMPLES
        self._peak_rss = 0
        self._processes: list[Any] = []
        self._next_search = 0.0
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._keep_sampling, daemon=True)

    def __enter__(self) -> Self:
        self._sample()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join()

    def take_peak_rss(self) -> int:
        """The highest summed RSS since the last call."""
        self._next_search = 0.0
        self._sample()
        peak, self._peak_rss = self._peak_rss, 0
        return peak

    def _keep_sampling(self) -> None:
        while not self._stopped.wait(self._interval):
            self._sample()

    def _sample(self) -> None:
        import psutil

        # Finding the descendants reads every process on the machine, which takes far longer.
        if self._on_sample or time.monotonic() >= self._next_search:
            own = psutil.Process()
            self._processes = [own, *own.children(recursive=True)]
            self._next_search = time.monotonic() + _SECONDS_BETWEEN_SEARCHES
        readings = []
        # Only Linux has a PSS, and macOS refuses the call for any other process.
        wants_pss = self._on_sample and sys.platform == "linux"
        for process in self._processes:
            with suppress(psutil.Error):
                memory = process.memory_full_info() if wants_pss else process.memory_info()
                # The PSS is read first, and the process may shrink or end before its RSS is.
                pss = min(getattr(memory, "pss", memory.rss), memory.rss)
                readings.append(ProcessMemory(process.pid, memory.rss, pss))
        self._peak_rss = max(self._peak_rss, sum(reading.rss for reading in readings))
        if self._on_sample:
            self._on_sample(readings)


class Sample(NamedTuple):
    time: float
    rss: int
    pss: int


class History(NamedTuple):
    """A cluster's worker during one task."""

    process: str
    samples: list[Sample]


@contextmanager
def own_history() -> Iterator[History]:
    """Sample this process during the block. A long history is thinned, and keeps its peaks."""
    import socket

    samples: list[Sample] = []

    def note(readings: list[ProcessMemory]) -> None:
        if len(samples) == _MOST_SAMPLES_OF_A_TASK:
            pairs = zip(samples[::2], samples[1::2], strict=True)
            samples[:] = [max(pair, key=lambda sample: sample.rss) for pair in pairs]
        samples.append(Sample(time.time(), readings[0].rss, readings[0].pss))

    with MemoryGauge(note):
        yield History(f"Ray worker {os.getpid()} on {socket.gethostname()}", samples)


@contextmanager
def tracing(file: BinaryIO) -> "Iterator[MemoryTrace]":
    with tempfile.TemporaryFile() as sums:
        trace = MemoryTrace(file, sums)
        try:
            with MemoryGauge(trace.add_machine):
                yield trace
        finally:
            trace.finish()


@dataclass
class _Track:
    number: int
    written: Sample | None = None
    summed: Sample | None = None  # the latest that went into the cluster's sum


class MemoryTrace:
    """A cluster's samples come late, so their sums wait in `sums`, one record for each tick."""

    def __init__(self, file: BinaryIO, sums: BinaryIO) -> None:
        self._file, self._sums = file, sums
        self._started = time.time()
        self._tracks: dict[str, _Track] = {}
        self._children: set[int] = set()
        self._has_cluster = False
        self._failure: OSError | None = None
        self._lock = threading.Lock()

    def add_machine(self, readings: list[ProcessMemory]) -> None:
        """The driver's reading, then those of its descendants."""
        now = time.time()
        driver, *children = readings
        with self._writing():
            total = Sample(now, sum(r.rss for r in readings), sum(r.pss for r in readings))
            self._plot("Sum on this machine", total)
            self._plot("Driver", Sample(now, driver.rss, driver.pss))
            self._add_to_sums("Driver", Sample(now, driver.rss, driver.pss))
            for child in children:
                self._plot(f"Process {child.pid}", Sample(now, child.rss, child.pss))
            alive = {child.pid for child in children}
            for pid in self._children - alive:
                self._plot(f"Process {pid}", Sample(now, 0, 0))
            self._children = alive

    def add_history(self, history: History) -> None:
        self._has_cluster = True
        with self._writing():
            # The task has just ended, which is all that relates its node's clock to ours.
            ahead = max(history.samples[-1].time - time.time(), 0)
            behind = max(self._started - history.samples[0].time, 0)
            for sample in history.samples:
                sample = sample._replace(time=sample.time + (behind or -ahead))
                self._plot(history.process, sample)
                self._add_to_sums(history.process, sample)

    def finish(self) -> None:
        now = time.time()
        with self._writing():
            self._sums.seek(0)
            tick = 0
            while self._has_cluster and (record := self._sums.read(_SUMS.size)):
                moment = self._started + tick * _SECONDS_IN_A_TICK
                self._plot("Sum of driver and Ray workers", Sample(moment, *_SUMS.unpack(record)))
                tick += 1
            self._write(ph="i", s="g", name="End", pid=1, tid=1, ts=self._microseconds(now))
            self._file.write(b"\n]\n")
        if self._failure:
            raise self._failure

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A full disk is reported at the end: the gauge's thread has nobody to tell."""
        with self._lock:
            try:
                yield
                self._file.flush()
            except OSError as error:
                self._failure = error

    def _plot(self, name: str, sample: Sample) -> None:
        if name not in self._tracks:
            number = len(self._tracks) + 1
            self._write(ph="M", name="process_name", pid=number, args={"name": name})
            self._tracks[name] = _Track(number)
        track = self._tracks[name]
        last = track.written
        if last and max(abs(sample.rss - last.rss), abs(sample.pss - last.pss)) < _LEAST_CHANGE:
            return
        track.written = sample
        sizes = {"RSS": round(sample.rss / MIB, 1), "PSS": round(sample.pss / MIB, 1)}
        self._write(
            ph="C", name="MiB", pid=track.number, ts=self._microseconds(sample.time), args=sizes
        )

    def _add_to_sums(self, name: str, sample: Sample) -> None:
        """A process counts, from one sample to the next, with the later one's size."""
        track = self._tracks[name]
        end = self._tick(sample) + 1
        start = self._tick(track.summed) + 1 if track.summed else end - 1
        if start < end:
            track.summed = sample
        for tick in range(start, end):
            self._sums.seek(tick * _SUMS.size)
            rss, pss = _SUMS.unpack(self._sums.read(_SUMS.size) or bytes(_SUMS.size))
            self._sums.seek(tick * _SUMS.size)
            self._sums.write(_SUMS.pack(rss + sample.rss, pss + sample.pss))

    def _tick(self, sample: Sample) -> int:
        return max(int((sample.time - self._started) / _SECONDS_IN_A_TICK), 0)

    def _microseconds(self, moment: float) -> int:
        return max(round((moment - self._started) * 1e6), 0)

    def _write(self, **event: object) -> None:
        self._file.write((b",\n" if self._tracks else b"[\n") + json.dumps(event).encode())


class _Measured(NamedTuple):
    outcome: Any
    calls: Calls
    history: History | None


_BEGINNINGS = {  # of the files that these keywords write
    "cpu_profile": rb"[{\xfb][)\xa9]\x03",  # a marshalled dict whose keys have three parts
    "memory_profile": rb'\[\n\{"ph": ',
    "report": rb'\{\n "(merges|candidates)": \d',
}


@dataclass
class _Profiles:
    calls: Calls | None = None
    trace: MemoryTrace | None = None


_profiles: ContextVar[_Profiles | None] = ContextVar("profiles", default=None)


def profiled(job: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """Make a job honour its keywords `cpu_profile` and `memory_profile`, however it ends."""

    @functools.wraps(job)
    def run(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Value:
        paths: list[Any] = [keywords.get("cpu_profile"), keywords.get("memory_profile")]
        _require_own_files(keywords)
        interpreter.exempt_from_collection()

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
