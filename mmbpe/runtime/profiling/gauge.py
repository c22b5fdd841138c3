"""Samples the memory of this process and its descendants, from a thread."""

import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Self

_SECONDS_BETWEEN_SAMPLES = 0.02
_SECONDS_BETWEEN_SEARCHES = 0.5


class ProcessMemory(NamedTuple):
    pid: int
    rss: int
    pss: int  # the RSS again, where the system has no PSS or it was not asked for


class MemoryGauge:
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
