"""A stretch of one file that a worker can read by itself."""

from collections.abc import Iterator
from dataclasses import dataclass

from mmbpe.corpus.batch import Batch, CutFinder, size_of
from mmbpe.corpus.listing.walk import SourceFile
from mmbpe.corpus.reading.pipeline import documents, reader_of
from mmbpe.corpus.reading.reading import Reading
from mmbpe.corpus.reading.recipe import Recipe
from mmbpe.corpus.reading.sizing import evened
from mmbpe.corpus.statistics import ReadStatistics
from mmbpe.runtime import progress
from mmbpe.runtime.files import explained_os_errors
from mmbpe.runtime.integrity import Json, file_checksum, json_checksum

_DEFAULTS = Recipe("")


@dataclass(frozen=True)
class Piece:
    file: SourceFile
    start: int
    end: int
    how: Recipe
    index: int = 0  # among the pieces taken from its file
    is_last: bool = True
    # For a part of a stream: how many records came before, and what spooling it found.
    records_before: int = 0
    spooling: ReadStatistics | None = None

    @property
    def size(self) -> int:
        """The raw bytes that this piece stands for."""
        return self.how.share[1] - self.how.share[0] if self.how.share else self.end - self.start

    @property
    def recipe(self) -> Json:
        """All that decides its documents besides its bytes."""
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value, default in zip(Recipe._fields, self.how, _DEFAULTS, strict=True)
            if value != default or name in ("continued", "unfinished")
        }

    def digest(self) -> str:
        """Pieces with equal digests give equal documents."""
        checksums = [file_checksum(self.file.path, self.start, self.end)]
        if self.how.format in ("parquet", "arrow", "counts"):
            with explained_os_errors(self.file.name):
                checksums += reader_of(self.how.format).other_checksums(self.reading())
        return json_checksum([self.recipe, checksums])

    def read(self, cutter: CutFinder | None, statistics: ReadStatistics) -> Iterator[Batch]:
        """The documents, with long ones cut. `statistics` is added to after the last."""
        reported = 0

        def advance(amount: int) -> None:
            nonlocal reported
            if amount := min(amount, self.size - reported):
                reported += amount
                progress.advance(amount)

        reading = self.reading()
        reading.advance = advance
        with explained_os_errors(self.file.name):
            for batch in evened(documents(reading), cutter, reading):
                _count(batch, reading.statistics)
                yield batch
        advance(self.size)
        statistics.add(reading.statistics)
        if self.spooling:
            statistics.add(self.spooling)

    def reading(self) -> Reading:
        return Reading(
            self.file, self.start, self.end, self.how, records_before=self.records_before
        )

    def discard(self) -> None:
        """Delete the spool file, if this is a part of a stream."""
        if self.file.is_stream:
            self.file.path.unlink(missing_ok=True)


def _count(batch: Batch, statistics: ReadStatistics) -> None:
    if batch.counts is None:
        statistics.documents += size_of(batch) - batch.continued
        statistics.bytes += len(batch.data)
    else:
        lengths = batch.offsets[1:] - batch.offsets[:-1]
        statistics.bytes += sum(map(int.__mul__, lengths.tolist(), batch.counts.tolist()))
