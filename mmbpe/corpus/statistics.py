"""What reading took, and what it skipped or changed. It stays small whatever the corpus."""

import logging
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from mmbpe.errors import Error, warn
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.sizes import MIB, counted

EXAMPLES = 5

log = logging.getLogger(__name__)


class BadRecord(NamedTuple):
    name: str
    start: int  # `number` counts from this byte of the file at `path`
    number: int
    noun: str  # "line", "row" or "record"
    path: str
    fault: str

    def describe(self) -> str:
        """A piece does not know its first line, so the lines are counted only for a message."""
        number, left = self.number, self.start
        try:
            if left:
                with open(self.path, "rb") as file:
                    while block := file.read(min(left, MIB)):
                        number += block.count(b"\n")
                        left -= len(block)
        except OSError:
            return f"{self.name}, after byte {self.start}: {self.fault}"
        return f"{self.name}, {self.noun} {number}: {self.fault}"


def no_usable_record(name: str, first_bad: BadRecord | None) -> Error:
    why = first_bad.describe() if first_bad else "it is empty"
    return Error(f"{name} has no usable record ({why}). Check --format, or leave it out.")


@dataclass
class ReadStatistics:
    documents: int = 0
    bytes: int = 0
    skipped: int = 0
    replaced: int = 0  # how many U+FFFD stand for invalid input
    passed_over: int = 0  # files
    cutoff: int | None = None  # the highest that came with imported word counts
    # The first few of each, in sorted order, so that they do not depend on the workers.
    bad_records: list[BadRecord] = field(default_factory=list)
    replaced_in: list[str] = field(default_factory=list)
    passed_over_names: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)  # those chosen without --column

    def skip(self, record: BadRecord) -> None:
        self.skipped += 1
        self.bad_records = sorted({*self.bad_records, record})[:EXAMPLES]

    def pass_over(self, name: str) -> None:
        self.passed_over += 1
        self.passed_over_names = sorted({*self.passed_over_names, name})[:EXAMPLES]

    def add(self, other: "ReadStatistics") -> None:
        self.documents += other.documents
        self.bytes += other.bytes
        self.skipped += other.skipped
        self.replaced += other.replaced
        self.passed_over += other.passed_over
        if other.cutoff is not None:
            self.cutoff = max(self.cutoff or 0, other.cutoff)
        for name in ("bad_records", "replaced_in", "passed_over_names", "columns"):
            if examples := getattr(other, name):
                setattr(self, name, sorted({*getattr(self, name), *examples})[:EXAMPLES])

    def to_json(self) -> Json:
        return {**asdict(self), "bad_records": [list(record) for record in self.bad_records]}

    @classmethod
    def from_json(cls, fields: Json) -> "ReadStatistics":
        return cls(**{**fields, "bad_records": [BadRecord(*bad) for bad in fields["bad_records"]]})

    def report(self) -> None:
        if self.columns:
            log.info("Text column: %s. --column chooses another.", ", ".join(self.columns))
        if self.passed_over:
            names = _some(self.passed_over_names, self.passed_over)
            log.info("Passed over %s: %s.", counted(self.passed_over, "file"), names)
        if self.skipped:
            examples = "".join(f"\n  {record.describe()}" for record in self.bad_records)
            warn(
                f"Skipped {counted(self.skipped, 'bad record')} (--on-error fail stops at the "
                f"first):{examples}"
            )
        if self.replaced:
            more = " and maybe others" if len(self.replaced_in) == EXAMPLES else ""
            warn(
                f"Replaced {counted(self.replaced, 'invalid sequence')} with U+FFFD in "
                f"{', '.join(self.replaced_in)}{more}. If the text is in another encoding, "
                "name it with --encoding."
            )


def _some(names: list[str], total: int) -> str:
    return ", ".join(names) + (f" and {total - len(names):,} more" if total > len(names) else "")
