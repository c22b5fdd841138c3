"""The wall and CPU time of a command and the peak summed PSS of its process tree, on Linux."""

import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_SECONDS_BETWEEN_SAMPLES = 0.04
_SHARE_OF_A_CORE_FOR_PSS = 0.01
_PAGE = os.sysconf("SC_PAGE_SIZE")
_TICKS = os.sysconf("SC_CLK_TCK")
_ERROR_LINES_KEPT = 3


class Failure(Exception):
    """A command failed, or gave a wrong answer."""


class Measurement(NamedTuple):
    seconds: float
    peak_bytes: int
    output: str
    cpu_seconds: float  # of all its processes
    own_cpu_seconds: float  # of the first alone


def measure(command: Sequence[str], folder: Path, environment: Mapping[str, str]) -> Measurement:
    # Files, since nobody has to drain them while the clock runs.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        started = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=output, stderr=errors
        )
        sampler = _Sampler(process.pid)
        sampler.start()
        try:
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # it keeps its counts
            seconds = time.perf_counter() - started
            own, children = _cpu_seconds(process.pid)
            status = process.wait()
        finally:
            process.kill()
            sampler.stop()
        output.seek(0)
        errors.seek(0)
        if status:
            last_lines = errors.read().decode(errors="replace").splitlines()[-_ERROR_LINES_KEPT:]
            raise Failure(f"exit status {status}: {' '.join(' '.join(last_lines).split())}")
        return Measurement(seconds, sampler.peak, output.read().decode(), own + children, own)


def _cpu_seconds(pid: int) -> tuple[float, float]:
    """Of a process, and of all that it has waited for."""
    after_name = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2]
    user, system, *children = (int(ticks) / _TICKS for ticks in after_name.split()[11:15])
    return user + system, sum(children)


class _Sampler(threading.Thread):
    """Reading PSS walks a process's page tables, while RSS is a counter that costs nothing.

    So each sample is the RSS, less the part that belonged to other processes at the last reading
    of PSS. That is read again at each new peak, as often as its share of a core allows.
    """

    def __init__(self, root: int) -> None:
        super().__init__(daemon=True)
        self.peak = 0
        self._stopped = threading.Event()
        self._share_of_others = {root: 0}  # by the id of each process of the tree
        self._seen = {root}
        self._next_pss_at = 0.0

    def stop(self) -> None:
        self._stopped.set()
        self.join()

    def run(self) -> None:
        while not self._stopped.wait(_SECONDS_BETWEEN_SAMPLES):
            total = self._estimate()
            if total > self.peak and time.monotonic() >= self._next_pss_at:
                self._read_pss()
                total = self._estimate()
            self.peak = max(self.peak, total)
            # A child counts from the next sample: until it execs, it shows its parent's pages.
            self._find_children()

    def _estimate(self) -> int:
        total = 0
        for pid, share_of_others in self._share_of_others.items():
            with suppress(OSError):
                _, resident, shareable, *_ = Path(f"/proc/{pid}/statm").read_bytes().split()
                total += int(resident) * _PAGE - min(share_of_others, int(shareable) * _PAGE)
        return total

    def _read_pss(self) -> None:
        started = time.thread_time()
        for pid in self._share_of_others:
            with suppress(OSError, ValueError):
                fields = Path(f"/proc/{pid}/smaps_rollup").read_bytes().split()
                rss, pss = (int(fields[fields.index(name) + 1]) for name in (b"Rss:", b"Pss:"))
                self._share_of_others[pid] = (rss - pss) * 1024
        cost = time.thread_time() - started
        self._next_pss_at = time.monotonic() + cost / _SHARE_OF_A_CORE_FOR_PSS

    def _find_children(self) -> None:
        running = {int(name) for name in os.listdir("/proc") if name.isdigit()}
        for pid in sorted(running - self._seen):
            with suppress(OSError, IndexError):
                after_name = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2]
                if int(after_name.split()[1]) in self._share_of_others:
                    self._share_of_others[pid] = 0
        self._seen = running
