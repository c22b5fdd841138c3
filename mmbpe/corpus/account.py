"""The account of a read: each file and record is in the output, or under a reason."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import starmap
from typing import Any, NamedTuple

from mmbpe.corpus.sources.source import Source
from mmbpe.errors import warn
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.sizes import counted

EXAMPLES = 5
# The reasons for which a reader finds a record bad. A job may have more.
MALFORMED, MISSING, NULL = "malformed", "no such column", "null"
SPLIT = "split "  # before its name, the reason for the files of a split that is not read

_TOTALS = frozenset({"files", "documents", "bytes", "records"})

log = logging.getLogger(__name__)


class Unusable(Exception):
    """A record gives no document."""

    def __init__(self, fault: str, reason: str = MALFORMED) -> None:
        super().__init__(fault)
        self.reason = reason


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
    position = lines = 0
    for record in sorted(records):
        if record.start and record.location == source.location and not source.is_remote:
            lines += sum(block.count(b"\n") for block in source.blocks(position, record.start))
            position, record = record.start, record._replace(start=0, number=record.number + lines)
        yield record


@dataclass
class Account:
    """It stays small whatever the corpus. Manifests and journals store it by these names."""

    files: int = 0  # that were read
    passed_over: int = 0  # files that were not
    file_reasons: Counter[str] = field(default_factory=Counter)
    records: int = 0  # that could be read, whether or not they were taken
    skipped: int = 0  # bad records
    reasons: Counter[str] = field(default_factory=Counter)  # of the records that were not taken
    documents: int = 0
    entries: int = 0  # of word counts, which are no documents
    bytes: int = 0
    replaced: int = 0  # how many U+FFFD stand for invalid input
    joined: int = 0  # pieces whose documents mmbpe put together from several fields or files
    lacking: Counter[str] = field(default_factory=Counter)  # records without a filter's column
    unwritten: Counter[str] = field(default_factory=Counter)  # chats, by what they do without
    edges: Counter[str] = field(default_factory=Counter)  # imported documents, by how they end
    left_out: float = 0.0  # the highest share of a file's text that lies in its other columns
    cutoff: int | None = None  # the highest that came with imported word counts
    # The first few of each, in sorted order, so that they do not depend on the workers.
    bad_records: list[BadRecord] = field(default_factory=list)
    replaced_in: list[str] = field(default_factory=list)
    passed_over_names: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)  # those chosen without --column
    wordless: list[str] = field(default_factory=list)  # those of them that look like ids
    column_files: dict[str, str] = field(default_factory=dict)  # a file for each of them
    doubts: dict[str, list[str]] = field(default_factory=dict)  # by topic, two warnings
    stops: list[str] = field(default_factory=list)  # the errors that --on-error skip settles

    def skip(self, record: BadRecord, reason: str) -> None:
        self.skipped += 1
        self.reasons[reason] += 1
        self.bad_records = sorted({*self.bad_records, record})[:EXAMPLES]

    def warn(self, topic: str, *messages: str) -> None:
        self.doubts[topic] = sorted({*self.doubts.get(topic, ()), *messages})[:2]

    def pass_over(self, name: str, reason: str) -> None:
        self.passed_over += 1
        self.file_reasons[reason] += 1
        self.passed_over_names = sorted({*self.passed_over_names, name})[:EXAMPLES]

    def add(self, other: "Account | Mapping[str, Any]") -> None:
        """`other` may be the JSON of one."""
        for name, value in (other.to_json() if isinstance(other, Account) else other).items():
            own = getattr(self, name)
            if value is None:
                continue
            if name in ("left_out", "cutoff"):
                own = max(own or 0, value)
            elif isinstance(own, int):
                own += value
            elif isinstance(own, Counter):
                own.update(value)
            elif isinstance(own, list):
                more = starmap(BadRecord, value) if name == "bad_records" else value
                own = sorted({*own, *more})[:EXAMPLES]
            elif name == "column_files":
                own = dict(sorted([*own.items(), *value.items()], reverse=True))
                own = dict(sorted(own.items())[:EXAMPLES])
            else:
                for topic, messages in value.items():
                    self.warn(topic, *messages)
            setattr(self, name, own)

    def take(self) -> "Account":
        """All that it holds, after which it is empty."""
        taken = Account(**vars(self))
        vars(self).update(vars(Account()))
        return taken

    def to_json(self) -> Json:
        """Without the empty fields, which would triple the journal of many small files."""
        fields = {name: value for name, value in vars(self).items() if value != _EMPTY[name]}
        for name in fields.keys() - _TOTALS:
            if isinstance(fields[name], Counter):
                fields[name] = dict(fields[name])
            elif name == "bad_records":
                fields[name] = [*map(list, fields[name])]
        return fields

    @classmethod
    def from_json(cls, fields: Json) -> "Account":
        (account := cls()).add(fields)
        return account

    def describe(self) -> Json:
        """For `mmbpe info`. Releases before 0.3.0 recorded no reasons."""

        def by_reason(reasons: Counter[str], total: int) -> dict[str, int]:
            return dict(
                (reasons + Counter({"not recorded": total - reasons.total()})).most_common()
            )

        records = self.records + self.skipped
        taken = self.documents + self.entries
        return {
            "files_read": self.files or None,
            "files_left_out": by_reason(self.file_reasons, self.passed_over),
            "records": max(records, taken),
            "records_left_out": by_reason(self.reasons, records - taken),
        }

    def report(self) -> None:
        if self.columns:
            log.info("Text column: %s. --column chooses another.", ", ".join(self.columns))
        if self.passed_over:
            log.info("%s.", self.files_passed_over())
        if unwanted := self.reasons - Counter(dict.fromkeys((MALFORMED, MISSING, NULL), 1 << 62)):
            log.info("Left out %s (%s).", counted(unwanted.total(), "record"), _listed(unwanted))
        for message in self.warnings():
            warn(message)

    def files_passed_over(self) -> str:
        reasons = f" ({_listed(self.file_reasons)})" * bool(self.file_reasons)
        more = self.passed_over - len(self.passed_over_names)
        names = f": {', '.join(self.passed_over_names)}" + f" and {more:,} more" * (more > 0)
        has_splits = any(reason.startswith(SPLIT) for reason in self.file_reasons)
        hint = ". --split chooses other splits" * has_splits
        names *= bool(self.passed_over_names)
        return f"Passed over {counted(self.passed_over, 'file')}{reasons}{names}{hint}"

    def disagreement(self) -> str | None:
        if len({column.lower() for column in self.column_files}) < 2:
            return None
        files = ", ".join(f"{column} in {name}" for column, name in self.column_files.items())
        return f"The files disagree on the text column: {files}."

    def warnings(self) -> Iterator[str]:
        if disagreement := self.disagreement():
            yield f"{disagreement} Each is read by its own."
        for _, (first, *others) in sorted(self.doubts.items()):
            yield first + " There are more such files." * len(others)
        for what, records in sorted(self.unwritten.items()):
            yield f"The chat template leaves out {what} in {counted(records, 'record')}."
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


_EMPTY = vars(Account())


def _listed(reasons: Counter[str]) -> str:
    return ", ".join(f"{reason}: {count:,}" for reason, count in sorted(reasons.items()))
