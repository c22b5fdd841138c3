"""A stretch of one source that a worker can read by itself, and the way from it to batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from mmbpe.corpus.account import Account
from mmbpe.corpus.batch import BATCH_BYTES, COUNT, RECORD, Batch, divided, rebatch, repaired
from mmbpe.corpus.context import RangeHasher, ReadContext
from mmbpe.corpus.cutting import CutFinder, safely_cut
from mmbpe.corpus.formats.format import format_named
from mmbpe.corpus.formats.text import gathered, is_one_document, is_small_text
from mmbpe.corpus.memory import use_spare_memory
from mmbpe.corpus.recipe import Recipe, digest_of
from mmbpe.corpus.sources.source import Source, in_turn
from mmbpe.corpus.steps import Limit
from mmbpe.corpus.text_column import note_columns
from mmbpe.errors import Error
from mmbpe.runtime import progress
from mmbpe.runtime.files import explained_os_errors
from mmbpe.runtime.integrity import Json, checksum


@dataclass(frozen=True)
class Piece:
    source: Source
    start: int
    end: int
    recipe: Recipe
    index: int = 0  # among the pieces taken from its source
    is_last: bool = True
    # For a part of a stream: the records before it, and what spooling it found and hashed.
    records_before: int = 0
    spooled: Account | None = None
    spooled_checksum: str | None = None

    @property
    def known_digest(self) -> str | None:
        """Without reading. Hashing a remote file would fetch the columns that nobody wants."""
        source, content = self.source, self.spooled_checksum
        if source.is_remote:
            place = ascii((source.location, source.version, self.start, self.end))
            content = checksum(place.encode())
        return content and digest_of(self.recipe, [content])

    @property
    def size(self) -> int:
        """The raw bytes that this piece stands for."""
        share = self.recipe.position.share
        return share[1] - share[0] if share else self.end - self.start

    @property
    def is_alone(self) -> bool:
        """Whether it is all that is taken of its source."""
        return self.index == 0 and self.is_last

    def digest(self, hasher: RangeHasher | None = None) -> str:
        """Pieces with equal digests give equal documents. What `hasher` has seen is not read."""
        if known := self.known_digest:
            return known
        own = (hasher or RangeHasher(self.source, self.start, self.end)).checksum()
        with explained_os_errors(self.source.name):
            others = format_named(self.recipe.parsing.format).other_checksums(self.context())
        self.source.require_unchanged()
        return digest_of(self.recipe, [own, *others])

    def context(self) -> ReadContext:
        context = ReadContext(self.source, self.start, self.end, *self.recipe)
        context.records_before = self.records_before
        context.account.add(self.spooled or {})
        return context

    def first_reads(self) -> list[tuple[int, int]]:
        format = format_named(self.recipe.parsing.format)
        return format.first_reads(self.source, self.start, self.end)


@dataclass
class PieceReader:
    """The documents of some pieces, with long ones cut by `cutter` and short ones joined.

    Batches carry `RECORD` and `PIECE`. Once a piece is read, it has its account and its digest.
    """

    pieces: Sequence[Piece]
    cutter: CutFinder | None
    takes_digests: bool = False
    accounts: list[Json] = field(default_factory=list)
    digests: list[str] = field(default_factory=list)

    def __iter__(self) -> Iterator[Batch]:
        return rebatch(map(_with_records, gathered(self._files())))

    def _files(self) -> Iterator[bytes | Iterator[Batch]]:
        for piece in in_turn(self.pieces, lambda piece: piece.source, Piece.first_reads):
            if not is_small_text(piece.source, piece.recipe):
                yield self._batches(piece, None)
            elif not is_one_document(data := piece.source.read_small(), piece.recipe.parsing):
                yield self._batches(piece, data)
            else:
                self.accounts.append({"files": 1, "records": 1, "documents": 1, "bytes": len(data)})
                self.digests.append(piece.known_digest or digest_of(piece.recipe, [checksum(data)]))
                progress.advance(len(data))
                yield data

    def _batches(self, piece: Piece, content: bytes | None) -> Iterator[Batch]:
        source, context, advance = piece.source, piece.context(), reporting_progress(piece.size)
        context.advance, context.first_blocks = advance, [content] if content else []
        if self.takes_digests and not piece.known_digest:
            context.hasher = RangeHasher(source, piece.start, piece.end)
        # What is read past a limit shows in the account, which must not depend on the budget.
        is_limited = any(isinstance(step, Limit) for step in context.steps)
        context.scale = use_spare_memory() if piece.size > 2 * BATCH_BYTES and not is_limited else 1
        context.claims.claim("client", source.memory, f"for fetching {source.name}")
        try:
            with explained_os_errors(source.name):
                for batch in safely_cut(
                    documents(context),
                    self.cutter,
                    source.name,
                    context.claims,
                    are_records=context.parsing.whole_records,
                ):
                    _count(batch, context.account)
                    yield batch
        except Error:
            source.require_unchanged()  # or that is the likelier cause
            raise
        if self.takes_digests:
            self.digests.append(piece.digest(context.hasher))
        else:
            source.require_unchanged()
        advance(piece.size)
        self.accounts.append(context.account.to_json())


def reporting_progress(most: int) -> Callable[[int], None]:
    """As `progress.advance`, up to `most` in all."""

    def advance(amount: int) -> None:
        nonlocal most
        if amount := min(amount, most):
            most -= amount
            progress.advance(amount)

    return advance


def _with_records(batch: Batch) -> Batch:
    has_them = RECORD in batch.columns
    return batch if has_them else batch.with_column(RECORD, np.zeros(batch.size, np.int64))


def _count(batch: Batch, account: Account) -> None:
    if (counts := batch.columns.get(COUNT)) is None:
        account.documents += batch.size - batch.continued
        account.bytes += len(batch.data)
    else:
        account.entries += batch.size
        account.bytes += sum(map(int.__mul__, np.diff(batch.offsets).tolist(), counts.tolist()))


def documents(context: ReadContext) -> Iterator[Batch]:
    """Small batches of valid text, in which a long document may be cut at any character."""
    return _share(context) if context.position.share else _taken(context)


def _taken(context: ReadContext) -> Iterator[Batch]:
    batches = numbered(context)
    for step in context.steps:
        batches = step(batches, context.account)
    return batches


def numbered(context: ReadContext, *, repairs: bool = True) -> Iterator[Batch]:
    """All the records that the format finds, entered in the account."""
    account = context.account
    for unchecked in format_named(context.parsing.format).read(context):
        for batch in divided(unchecked, context.batch_bytes):
            batch, replaced = repaired(batch) if repairs else (batch, 0)
            if replaced:
                account.add({"replaced": replaced, "replaced_in": [context.name]})
            if not account.columns:
                note_columns(context)
            if RECORD not in batch.columns:  # those of a spool were entered on their way into it
                first = account.records + account.skipped
                account.records += batch.size - batch.unfinished
                batch = batch.with_column(RECORD, np.arange(first, first + batch.size))
            yield batch
        del unchecked  # a long record must not be held while the next is read
    is_file = context.position.is_head and not context.source.is_stream
    account.files += is_file and not account.files and not account.passed_over


def _share(context: ReadContext) -> Iterator[Batch]:
    """One pass counts the documents, and only the first share reports what is wrong with them."""
    position, account = context.position, context.account
    assert position.share is not None
    low, high, whole = position.share
    counting, again = context.aside() if low else context, context.aside()
    total = sum(batch.size - batch.unfinished for batch in _taken(counting)) + position.unfinished
    first, stop = (-(-total * bound // whole) for bound in (low, high))
    if low:
        account.records = counting.account.records + counting.account.skipped
        total = account.records + position.unfinished
    # The end of a document that began in an earlier piece is no document of this one.
    if others := total - (stop - first) - (position.continued and not first == 0 < stop):
        account.reasons["--shard"] += others
    number = 0
    for batch in _taken(again) if first < stop else ():
        if max(first - number, 0) < min(stop - number, batch.size):
            yield batch.slice(max(first - number, 0), min(stop - number, batch.size))
        if (number := number + batch.size - batch.unfinished) >= stop:
            return
