"""What `--report` writes: where a training run's time and memory went."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

from mmbpe.runtime.files import atomic_write
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.profiling import MemoryGauge

MERGES_IN_A_BUCKET = 500


class Report:
    """RSS is summed over the driver and its workers on this machine, if there is a `gauge`."""

    def __init__(self, gauge: MemoryGauge | None, scale: int) -> None:
        """Counts come multiplied by `scale`."""
        self._scale = scale
        self.rounds: list[Json] = []
        self._gauge = gauge
        self._started = self._bucket_started = time.perf_counter()
        self._phases: list[Json] = []
        self._round_starts_at = 0  # among the phases
        self._buckets: list[Json] = []
        self._in_bucket = 0
        self._last_merge = (0, 0)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        seconds = time.perf_counter() - started
        peak = self._gauge.take_peak_rss() if self._gauge else 0
        self._phases.append({"name": name, "seconds": seconds, "peak_rss_bytes": peak})

    def begin_round(self) -> None:
        self._round_starts_at = len(self._phases)
        if not self.rounds:
            self._bucket_started = time.perf_counter()

    def end_round(self, floor: int, **sizes: int) -> None:
        figures = {"floor": as_number(Fraction(floor, self._scale)), **sizes}
        phases = self._phases[self._round_starts_at :]
        self.rounds.append(
            {"round": len(self.rounds) + 1, **figures, **_totals(phases), "phases": phases}
        )

    def note_merges(self, new: int, merges: int, count: int) -> None:
        """`merges` counts the `new` ones too, which do not pass the end of a bucket."""
        self._last_merge = merges, count
        self._in_bucket += new
        if merges % MERGES_IN_A_BUCKET == 0:
            self.close_bucket()

    def close_bucket(self) -> None:
        if self._in_bucket:
            now = time.perf_counter()
            merges, count = self._last_merge
            self._buckets.append(
                {
                    "merges": self._in_bucket,
                    "up_to_merge": merges,
                    "last_count": as_number(Fraction(count, self._scale)),
                    "seconds": now - self._bucket_started,
                }
            )
            self._bucket_started, self._in_bucket = now, 0

    def write(self, path: Path, outcome: Json) -> None:
        names = dict.fromkeys(phase["name"] for phase in self._phases)
        report = {
            **outcome,
            "seconds": time.perf_counter() - self._started,
            "peak_rss_bytes": _totals(self._phases)["peak_rss_bytes"],
            "phases": [
                {"name": name, **_totals([p for p in self._phases if p["name"] == name])}
                for name in names
            ],
            "rounds": self.rounds,
            "merge_buckets": self._buckets,
        }
        with atomic_write(path) as file:
            file.write(json.dumps(report, indent=1).encode() + b"\n")


def as_number(count: Fraction) -> int | float:
    """For JSON. Only decimal weights make a count fractional."""
    return int(count) if count.denominator == 1 else float(count)


def _totals(phases: list[Json]) -> Json:
    return {
        "seconds": sum(phase["seconds"] for phase in phases),
        "peak_rss_bytes": max(phase["peak_rss_bytes"] for phase in phases),
    }
