"""The memory gauge, and `--memory-profile`: RSS and PSS over time in Chrome's trace-event JSON.

The trace is an array that grows as the job runs. Viewers open it even if a kill left it unclosed.
"""

import json
import os
import struct
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple, Self

from mmbpe.runtime.sizes import MIB

_SECONDS_BETWEEN_SAMPLES = 0.02
_SECONDS_BETWEEN_SEARCHES = 0.5
_SECONDS_IN_A_TICK = 0.05
_MOST_SAMPLES_OF_A_TASK = 1024
_LEAST_CHANGE = MIB // 2  # worth an event
_SUMS = struct.Struct("<qq")


class ProcessMemory(NamedTuple):
    pid: int
    rss: int
    pss: int  # the RSS again, where the system has no PSS or it was not asked for


class MemoryGauge:
    """Samples the memory of this process and its descendants, from a thread."""

    def __init__(
        self,
        on_sample: Callable[[list[ProcessMemory]], None] | None = None,
        *,
        interval: float = _SECONDS_BETWEEN_SAMPLES,
    ) -> None:
        """PSS takes long to read, so only `on_sample` is given it."""
        self._on_sample, self._interval = on_sample, interval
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
                readings.append(
                    ProcessMemory(process.pid, memory.rss, getattr(memory, "pss", memory.rss))
                )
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

    with MemoryGauge(note, interval=_SECONDS_IN_A_TICK):
        yield History(f"Ray worker {os.getpid()} on {socket.gethostname()}", samples)


@contextmanager
def tracing(file: BinaryIO) -> "Iterator[MemoryTrace]":
    with tempfile.TemporaryFile() as sums:
        trace = MemoryTrace(file, sums)
        try:
            with MemoryGauge(trace.add_machine, interval=_SECONDS_IN_A_TICK):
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
