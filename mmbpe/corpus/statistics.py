"""What reading took, and what it skipped or changed. It stays small whatever the corpus."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from mmbpe.corpus.listing.file_types import FileType, kind_of
from mmbpe.corpus.source import Source
from mmbpe.errors import Error, warn
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.sizes import counted

EXAMPLES = 5
_COUNTERS = frozenset({"documents", "bytes", "records"})

log = logging.getLogger(__name__)


class BadRecord(NamedTuple):
    name: str
    start: int  # `number` counts from this byte of the source at `location`
    number: int
    noun: str  # "line", "row" or "record"
    location: str
    fault: str

    def describe(self) -> str:
        after = f" after byte {self.start}" if self.start else ""
        return f"{self.name}, {self.noun} {self.number}{after}: {self.fault}"


def counted_from_start(records: Iterable[BadRecord], source: Source) -> Iterator[BadRecord]:
    """A piece does not know its first line, so the lines are counted only for a message.

    That is not worth fetching a file again, so there a record's place stays "after byte N".
    """
    if source.is_remote:
        yield from records
        return
    position = lines = 0
    for record in sorted(records):
        if record.start > position:
            lines += sum(block.count(b"\n") for block in source.blocks(position, record.start))
            position = record.start
        yield record._replace(start=0, number=record.number + lines)


def no_usable_record(name: str, first_bad: BadRecord | None) -> Error:
    why = first_bad.describe() if first_bad else "it is empty"
    return Error(f"{name} has no usable record ({why}). Check --format, or leave it out.")


@dataclass
class ReadStatistics:
    documents: int = 0
    bytes: int = 0
    records: int = 0  # that could be read, whether or not they were taken
    skipped: int = 0
    replaced: int = 0  # how many U+FFFD stand for invalid input
    passed_over: int = 0  # files
    cutoff: int | None = None  # the highest that came with imported word counts
    # The first few of each, in sorted order, so that they do not depend on the workers.
    bad_records: list[BadRecord] = field(default_factory=list)
    replaced_in: list[str] = field(default_factory=list)
    passed_over_names: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)  # those chosen without --column
    column_files: dict[str, str] = field(default_factory=dict)  # a file for each of those
    left_out: float = 0.0  # the highest share of a file's text that lies in its other columns
    # By topic, two files that could be read in another way, each with what to say of it.
    doubts: dict[str, list[str]] = field(default_factory=dict)

    def skip(self, record: BadRecord) -> None:
        self.skipped += 1
        self.bad_records = sorted({*self.bad_records, record})[:EXAMPLES]

    def doubt(self, topic: str, *messages: str) -> None:
        self.doubts[topic] = sorted({*self.doubts.get(topic, ()), *messages})[:2]

    def pass_over(self, name: str, found: FileType | None = None) -> None:
        """`found` is what the first bytes say that the file is."""
        self.passed_over += 1
        self.passed_over_names = sorted({*self.passed_over_names, name})[:EXAMPLES]
        if (found := found or kind_of(name).type) and found.role in ("container", "archive"):
            self.doubt("container", f"Passed over {found.refusal(name)}")

    def add(self, other: "ReadStatistics") -> None:
        self.documents += other.documents
        self.bytes += other.bytes
        self.records += other.records
        self.skipped += other.skipped
        self.replaced += other.replaced
        self.passed_over += other.passed_over
        self.left_out = max(self.left_out, other.left_out)
        for topic, messages in other.doubts.items():
            self.doubt(topic, *messages)
        for column, file in other.column_files.items():
            self.column_files[column] = min(self.column_files.get(column, file), file)
        if other.column_files:
            self.column_files = dict(sorted(self.column_files.items())[:EXAMPLES])
        if other.cutoff is not None:
            self.cutoff = max(self.cutoff or 0, other.cutoff)
        for name in ("bad_records", "replaced_in", "passed_over_names", "columns"):
            if (examples := getattr(other, name)) and examples != getattr(self, name):
                setattr(self, name, sorted({*getattr(self, name), *examples})[:EXAMPLES])

    def add_brief_json(self, fields: Json) -> None:
        if fields.keys() - _COUNTERS:
            self.add(self.from_json(fields))
        else:  # the usual case, of which there may be one for each of many small files
            for name, value in fields.items():
                setattr(self, name, getattr(self, name) + value)

    def to_json(self) -> Json:
        return {**asdict(self), "bad_records": [list(record) for record in self.bad_records]}

    def to_brief_json(self) -> Json:
        """Without the empty fields, which would double the journal of many small files."""
        fields = self.to_json() if self.bad_records else vars(self)
        return {name: value for name, value in fields.items() if value != _NOTHING[name]}

    @classmethod
    def from_json(cls, fields: Json) -> "ReadStatistics":
        bad_records = [BadRecord(*bad) for bad in fields.get("bad_records", ())]
        return cls(**{**fields, "bad_records": bad_records})

    def report(self) -> None:
        if self.columns:
            log.info("Text column: %s. --column chooses another.", ", ".join(self.columns))
        if self.passed_over:
            names = _some(self.passed_over_names, self.passed_over)
            log.info("Passed over %s: %s.", counted(self.passed_over, "file"), names)
        for message in self.warnings():
            warn(message)

    def warnings(self) -> Iterator[str]:
        if len({column.lower() for column in self.column_files}) > 1:
            files = ", ".join(f"{column} in {name}" for column, name in self.column_files.items())
            yield (
                f"The files disagree on the text column: {files}. Leave out those that hold no "
                "text, or pass --column."
            )
        for _, (first, *others) in sorted(self.doubts.items()):
            yield first + " There are more such files." * len(others)
        if self.skipped:
            examples = "".join(f"\n  {record.describe()}" for record in self.bad_records)
            yield (
                f"Skipped {counted(self.skipped, 'bad record')} (--on-error fail stops at the "
                f"first):{examples}"
            )
        if self.replaced:
            more = " and maybe others" if len(self.replaced_in) == EXAMPLES else ""
            yield (
                f"Replaced {counted(self.replaced, 'invalid sequence')} with U+FFFD in "
                f"{', '.join(self.replaced_in)}{more}. If the text is in another encoding, "
                "name it with --encoding."
            )


_NOTHING = vars(ReadStatistics())


def _some(names: list[str], total: int) -> str:
    return ", ".join(names) + (f" and {total - len(names):,} more" if total > len(names) else "")
