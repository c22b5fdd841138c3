"""What a case finds, and the file that keeps it."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Self

from bench.environments import OURS
from mmbpe.runtime.files import atomic_write
from mmbpe.runtime.integrity import Json

_VERSION = 2


@dataclass
class Row:
    """One contender's runs."""

    name: str
    is_peer: bool = False
    times: list[float] = field(default_factory=list)
    peaks: list[int] = field(default_factory=list)
    steps: list[dict[str, float]] = field(default_factory=list)  # the seconds of each command
    output: Json = field(default_factory=dict)  # hashes and counts, of the first run
    note: str = ""
    error: str = ""
    cpu_times: list[float] = field(default_factory=list)  # of whole processes
    driver_share: float = 0  # of the first run's CPU time
    figures: str = ""  # what the report gives besides the time and the memory

    @property
    def seconds(self) -> float:
        return median(self.times)

    @property
    def cpu_seconds(self) -> float:
        return median(self.cpu_times)

    @property
    def peak_bytes(self) -> int:
        return max(self.peaks)


@dataclass
class Target:
    name: str
    ratio: float
    limit: float

    @property
    def is_met(self) -> bool:
        return self.ratio <= self.limit


@dataclass
class Outcome:
    rows: list[Row] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)
    error: str = ""
    title: str = ""
    setting: Json = field(default_factory=dict)  # commit, date, hardware, versions and inputs

    @classmethod
    def from_json(cls, fields: Json) -> Self:
        rows = [Row(**row) for row in fields["rows"]]
        targets = [Target(**target) for target in fields["targets"]]
        return replace(cls(**fields), rows=rows, targets=targets)


def our_row(rows: list[Row]) -> Row:
    return next(row for row in rows if row.name == OURS)


def fastest_peer(rows: list[Row]) -> Row | None:
    finished = [row for row in rows if row.is_peer and not row.error]
    return min(finished, key=lambda row: row.seconds, default=None)


def load(path: Path) -> dict[str, Outcome]:
    if not path.exists():
        return {}
    stored = json.loads(path.read_bytes())
    if stored["version"] != _VERSION:
        raise SystemExit(f"{path} has version {stored['version']}. Delete it and run every case.")
    return {name: Outcome.from_json(fields) for name, fields in stored["cases"].items()}


def save(path: Path, outcomes: dict[str, Outcome]) -> None:
    cases = {name: asdict(outcome) for name, outcome in outcomes.items()}
    with atomic_write(path) as file:
        file.write(json.dumps({"version": _VERSION, "cases": cases}, indent=1).encode() + b"\n")
