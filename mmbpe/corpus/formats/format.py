"""The contract of a file format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cache
from importlib import import_module

from mmbpe.corpus.batch import Batch
from mmbpe.corpus.context import ReadContext, Span
from mmbpe.corpus.cutting import CutFinder
from mmbpe.corpus.formats.registry import FORMATS
from mmbpe.corpus.recipe import Parsing
from mmbpe.corpus.sources.source import Source
from mmbpe.runtime.sizes import MIB

PIECE_BYTES = 8 * MIB


class Format(ABC):
    """Only `read` is needed. The rest lets workers share a large file, or a stream."""

    seeks = False  # if so, a stream is copied to a file before it is read

    @abstractmethod
    def read(self, context: ReadContext) -> Iterator[Batch]:
        """Batches of any size, whose bytes need not be valid.

        Yield what comes before a bad record first, so that none past a limit is reported.
        """

    def read_blocks(self, context: ReadContext, blocks: Iterator[bytes]) -> Iterator[Batch]:
        """For a format that is recognised in mid-read: as `read`, from the inflated blocks."""
        raise NotImplementedError

    def split(self, context: ReadContext, cutter: CutFinder | None) -> Iterator[Span]:
        """Cut a large file into spans of about `PIECE_BYTES`. Its columns are chosen here, once."""
        yield context.span()

    def splits_remotely(self, parsing: Parsing) -> bool:
        """Whether `split` does with a few round trips."""
        return False

    def first_reads(self, source: Source, start: int, end: int) -> list[tuple[int, int]]:
        """The ranges that reading a stretch of a file begins with."""
        return [(start, end)]

    def other_checksums(self, context: ReadContext) -> list[str]:
        """Of what decides a piece's documents and lies outside it."""
        return []

    def as_lines(self, context: ReadContext) -> Iterator[bytes] | None:
        """A stream with a record to a line, if `read` can take any run of those lines.

        Workers then parse it. This may change `context.parsing`, to that for the lines.
        """
        return None

    def choose_columns(self, context: ReadContext) -> None:
        """With `as_lines`: set `context.parsing` for all of a stream, by its first part."""
        raise NotImplementedError


@cache
def format_named(name: str) -> Format:
    module, _, reader = FORMATS[name].reader.partition(".")
    format: Format = getattr(import_module(f"{__package__}.{module}"), reader)()
    return format
