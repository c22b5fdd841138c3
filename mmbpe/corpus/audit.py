"""Sums the accounts of a job's pieces, and stops the job where they show something amiss."""

from dataclasses import dataclass, field

from mmbpe.corpus.account import MALFORMED, NULL, Account, counted_from_start
from mmbpe.corpus.columns import quoted
from mmbpe.corpus.piece import Piece
from mmbpe.corpus.sources.source import Source
from mmbpe.errors import Error
from mmbpe.runtime.integrity import Json

# A file stops the job if it has more than so many, and more than this share.
_BAD_RECORDS, _BAD_SHARE = 10, 0.05
_INVALID_SEQUENCES, _INVALID_SHARE = 100, 0.005  # German in Latin-1 has about 0.015
_RECORDS_TO_SHOW_A_COLUMN = 100_000
_ONE_DOCUMENT = {"files", "records", "documents", "bytes"}


@dataclass
class _OpenFile:
    source: Source
    account: Account = field(default_factory=Account)
    seen: int = 0
    pieces: int | None = None  # known once the last one is seen


class Audit:
    """Pieces may be entered in any order. Enter one before it is committed."""

    def __init__(self, on_error: str | None) -> None:
        self.total = Account()
        self.files = self.bytes = 0  # as stored, of all that was entered
        self._on_error = on_error
        self._open: dict[str, _OpenFile] = {}

    def enter(self, piece: Piece, read: Json | None) -> None:
        """`read` is the account of the piece, unless an earlier run read it."""
        source = piece.source
        self.files += piece.index == 0 and not source.is_stream
        self.bytes += piece.size
        if read is not None:
            _check_sums(piece, read)
            self.total.add(read)
        if piece.is_alone and not source.is_stream and (read or {}).keys() <= _ONE_DOCUMENT:
            return
        file = self._file_of(source)
        file.account.add(read or {})
        file.seen += 1
        if piece.is_last and not source.is_stream:
            file.pieces = piece.index + 1
        if file.seen == file.pieces:
            self.judge(source, self._open.pop(source.location).account)
        if not self.total.documents and self.total.records >= _RECORDS_TO_SHOW_A_COLUMN:
            self._require_columns()

    def recall(self, source: Source, read: Json) -> None:
        """What an earlier run read of a source counts towards the limits of that source."""
        self._file_of(source).account.add(read)

    def close(self, expected_bytes: int | None = None) -> Account:
        """`expected_bytes` is the size of all that the job took on."""
        if expected_bytes not in (None, self.bytes):
            raise unbalanced(f"{self.bytes:,} of the inputs' {expected_bytes:,} bytes were read")
        for file in self._open.values():
            self.judge(file.source, file.account)
        self._require_columns()
        refuse_if_amiss(self.total, self._on_error)
        return self.total

    def _file_of(self, source: Source) -> _OpenFile:
        key = source.name if source.is_stream else source.location
        return self._open.get(key) or self._open.setdefault(key, _OpenFile(source))

    def judge(self, source: Source, read: Account) -> None:
        """By all that was read of one file."""
        name = source.name
        bad, records = read.skipped - read.reasons[NULL], read.records + read.skipped
        if bad > max(_BAD_RECORDS, _BAD_SHARE * records) or (read.skipped and not read.records):
            first = next(counted_from_start(read.bad_records[:1], source)).describe()
            has = f"{bad:,} bad records among {records:,}" if read.records else "no usable record"
            stop = f"{name} has {has} ({first}). Mend it, or check --format and --column."
        elif read.replaced > max(_INVALID_SEQUENCES, _INVALID_SHARE * read.bytes):
            stop = f"{name} is not UTF-8 in {read.replaced:,} places. Name its --encoding."
        else:
            return
        self._stop(stop)

    def _stop(self, message: str) -> None:
        self.total.add(stopped := Account(stops=[message]))
        refuse_if_amiss(stopped, self._on_error)

    def _require_columns(self) -> None:
        for column, lacking in self.total.lacking.items():
            if lacking >= self.total.records + self.total.skipped - self.total.reasons[MALFORMED]:
                self._stop(f"No record has a column {quoted([column])}. Check --where.")


def refuse_if_amiss(account: Account, on_error: str | None) -> None:
    """For a whole job, or for the stored account of a cache that is found."""
    if account.stops and on_error != "skip":
        raise Error(f"{account.stops[0]} To go on as it is, pass --on-error skip.")
    if account.wordless and (disagreement := account.disagreement()):
        raise Error(
            f"{disagreement} {account.wordless[0]} holds no words. Leave out such files, with "
            "--overwrite if a store has counted them, or read them in a job of their own."
        )


def unbalanced(how: str) -> Error:
    return Error(
        f"The account of this job does not balance: {how}. Nothing was published. This is a fault "
        "in mmbpe; please report it."
    )


def _check_sums(piece: Piece, read: Json) -> None:
    position = piece.recipe.position
    # A document counts in the piece where it begins, and its record where it ends.
    found = read.get("records", 0) + read.get("skipped", 0) + position.unfinished
    taken = read.get("documents", 0) + read.get("entries", 0) + position.continued
    if found != (explained := taken + sum(read.get("reasons", {}).values())):
        raise unbalanced(f"{piece.source.name} has {found:,} records, and it has {explained:,}")
