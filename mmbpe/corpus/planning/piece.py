"""A stretch of one source that a worker can read by itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mmbpe.corpus.batch import Batch, CutFinder, size_of
from mmbpe.corpus.reading.compression import BLOCK_BYTES
from mmbpe.corpus.reading.hashing import RangeHasher
from mmbpe.corpus.reading.pipeline import documents, reader_of
from mmbpe.corpus.reading.reading import Reading
from mmbpe.corpus.reading.recipe import Recipe, digest_of
from mmbpe.corpus.reading.sizing import evened
from mmbpe.corpus.reading.small_files import SMALL_FILE_BYTES, takes_text_as_it_is
from mmbpe.corpus.source import Source
from mmbpe.corpus.statistics import ReadStatistics
from mmbpe.errors import Error
from mmbpe.runtime import progress
from mmbpe.runtime.files import explained_os_errors
from mmbpe.runtime.integrity import checksum
from mmbpe.runtime.sizes import KIB


@dataclass(frozen=True)
class Piece:
    source: Source
    start: int
    end: int
    recipe: Recipe
    index: int = 0  # among the pieces taken from its source
    is_last: bool = True
    # For a part of a stream: how many records came before, and what spooling it found.
    records_before: int = 0
    spooling: ReadStatistics | None = None
    skipped_before: tuple[int, ...] = ()
    stream_digest: str | None = None

    @property
    def known_digest(self) -> str | None:
        """Without reading. Hashing a remote file would fetch the columns that nobody wants."""
        source = self.source
        if not source.is_remote:
            return self.stream_digest
        place = ascii((source.location, source.version, self.start, self.end))
        return digest_of(self.recipe, [checksum(place.encode())])

    @property
    def size(self) -> int:
        """The raw bytes that this piece stands for."""
        share = self.recipe.share
        return share[1] - share[0] if share else self.end - self.start

    @property
    def is_alone(self) -> bool:
        """Whether it is all that is taken of its source."""
        return self.index == 0 and self.is_last

    def hasher(self) -> RangeHasher:
        return RangeHasher(self.source, self.start, self.end)

    def digest(self, hasher: RangeHasher | None = None) -> str:
        """Pieces with equal digests give equal documents. What `hasher` has seen is not read."""
        if self.known_digest:
            return self.known_digest
        checksums = [(hasher or self.hasher()).checksum()]
        if self.recipe.format in ("parquet", "arrow", "counts"):
            with explained_os_errors(self.source.name):
                checksums += reader_of(self.recipe.format).other_checksums(self.reading())
        self.source.require_unchanged()
        return digest_of(self.recipe, checksums)

    def fetch_ahead(self) -> bool:
        """As `Source.fetch_ahead`, for what is read first."""
        source = self.source
        if self.recipe.format == "parquet" and source.can_seek and source.size > BLOCK_BYTES:
            return fetch_ends(source, is_parquet=True)
        return source.fetch_ahead(self.start, self.end)

    def read_small(self) -> tuple[bytes, str] | None:
        """The bytes and the digest of a small text file. None for any other piece."""
        if self.source.size <= SMALL_FILE_BYTES and takes_text_as_it_is(self.recipe):
            data = self.source.read_small()
            return data, self.known_digest or digest_of(self.recipe, [checksum(data)])
        return None

    def read(
        self,
        cutter: CutFinder | None,
        statistics: ReadStatistics,
        hasher: RangeHasher | None = None,
        content: bytes | None = None,
    ) -> Iterator[Batch]:
        """The documents, with long ones cut. `statistics` is added to after the last.

        `content` is what `read_small` gave.
        """
        reported = 0

        def advance(amount: int) -> None:
            nonlocal reported
            if amount := min(amount, self.size - reported):
                reported += amount
                progress.advance(amount)

        reading = self.reading()
        reading.advance, reading.hasher = advance, hasher
        if memory := self.source.memory:
            reading.claims.claim("client", memory, f"for fetching {self.source.name}")
        if content:
            reading.first_blocks.append(content)
        try:
            with explained_os_errors(self.source.name):
                for batch in evened(documents(reading), cutter, reading):
                    _count(batch, reading.statistics)
                    yield batch
        except Error:
            self.source.require_unchanged()  # or that is the likelier cause
            raise
        if hasher is None and content is None:  # else `digest` is yet to ask
            self.source.require_unchanged()
        advance(self.size)
        statistics.add(reading.statistics)
        if self.spooling:
            statistics.add(self.spooling)

    def reading(self) -> Reading:
        return Reading(
            self.source,
            self.start,
            self.end,
            self.recipe,
            records_before=self.records_before,
            skipped_before=self.skipped_before,
        )


def fetched_ahead(pieces: Sequence[Piece]) -> Iterator[Piece]:
    """Each piece, with it and those after it on their way as far as there is room."""
    told = 0 if any(piece.source.is_remote for piece in pieces) else len(pieces)
    for number, piece in enumerate(pieces):
        told = max(told, number)
        while told < len(pieces) and pieces[told].fetch_ahead():
            told += 1
        yield piece


def fetch_ends(source: Source, *, is_parquet: bool) -> bool:
    """Ask for what tells a file's layout: its first block, or its signature and its footer."""
    if not is_parquet:
        return source.fetch_ahead(0, BLOCK_BYTES)
    footer = max(source.size - 64 * KIB, 0)
    return source.fetch_ahead(0, 4 * KIB) and source.fetch_ahead(footer, source.size)


def _count(batch: Batch, statistics: ReadStatistics) -> None:
    if batch.counts is None:
        statistics.documents += size_of(batch) - batch.continued
        statistics.bytes += len(batch.data)
    else:
        lengths = batch.offsets[1:] - batch.offsets[:-1]
        statistics.bytes += sum(map(int.__mul__, lengths.tolist(), batch.counts.tolist()))
