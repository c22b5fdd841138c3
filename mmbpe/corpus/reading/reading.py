"""One pass over a stretch of a file: where a reader gets its bytes and reports what it finds."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import IO

from mmbpe.corpus.listing.file_types import HEAD_BYTES, LFS_POINTER, compression_of, type_of
from mmbpe.corpus.reading import compression
from mmbpe.corpus.reading.claims import MemoryClaims
from mmbpe.corpus.reading.decoding import as_utf8, encoding_of
from mmbpe.corpus.reading.first_bytes import refuse_other_type
from mmbpe.corpus.reading.hashing import RangeHasher
from mmbpe.corpus.reading.recipe import Recipe, Span
from mmbpe.corpus.source import Opened, Source
from mmbpe.corpus.statistics import BadRecord, ReadStatistics, counted_from_start
from mmbpe.errors import Error
from mmbpe.runtime.sizes import MIB

PIECE_BYTES = 8 * MIB
_BLOCKS_KEPT = 2  # of a file's start, at which its reader looks more than once


@dataclass
class Reading:
    source: Source
    start: int
    end: int | None  # None for a stream itself, as opposed to a spooled part of it
    recipe: Recipe
    statistics: ReadStatistics = field(default_factory=ReadStatistics)
    claims: MemoryClaims = field(default_factory=MemoryClaims)
    advance: Callable[[int], object] | None = None  # hears of the raw bytes as they are read
    records_before: int = 0  # in the earlier parts of a stream
    skipped_before: Sequence[int] = ()  # by batch of a spooled part: bad records left out of it
    skipped_in_spool: int = 0  # the one of those that belongs to the latest batch
    hasher: RangeHasher | None = None
    first_blocks: list[bytes] = field(default_factory=list)

    def aside(self) -> "Reading":
        """The same stretch, for a look that is not reported."""
        return replace(self, statistics=ReadStatistics(), advance=None)

    def span(self, start: int, end: int, recipe: Recipe) -> Span:
        is_whole = start == 0 and end == self.source.size
        return Span(start, end, recipe._replace(is_head=start == 0, is_whole=is_whole))

    def open(self) -> Opened:
        """For a reader that seeks."""
        if self._is_small:
            return io.BytesIO(b"".join(self.raw_blocks()))
        return self.source.open() if self.source.can_seek else temporary_copy(self.raw_blocks())

    @property
    def opens_a_copy(self) -> bool:
        return self._is_small or not self.source.can_seek

    def raw_blocks(self) -> Iterator[bytes]:
        position = self.start
        for block in chain(kept := list(self.first_blocks), self._blocks_after(kept)):
            if self.hasher:
                self.hasher.note(position, block)
            if self.advance:
                self.advance(len(block))
            position += len(block)
            yield block

    def _blocks_after(self, kept: list[bytes]) -> Iterator[bytes]:
        start = self.start + sum(map(len, kept))
        if start != self.end:
            blocks = self.source.blocks(start, self.end, compression.BLOCK_BYTES)
            for number, block in enumerate(blocks, len(kept)):
                if self.recipe.is_whole and number == len(self.first_blocks) < _BLOCKS_KEPT:
                    self.first_blocks.append(block)
                yield block

    @property
    def _is_small(self) -> bool:
        return not self.start and self.end == self.source.size <= compression.BLOCK_BYTES

    def inflated_blocks(self) -> Iterator[bytes]:
        blocks = self.raw_blocks()
        if not self.recipe.is_head:
            return blocks
        head, blocks = peek(blocks)
        if found := compression_of(head):
            inflated = compression.inflate(blocks, found, self.source.name, self.claims)
            head, blocks = peek(_full(inflated))
        self._check_type(head)
        if self.recipe.compression and not found:
            raise compression.damaged(self.source.name, f"it is not {self.recipe.compression} data")
        return blocks

    def _check_type(self, head: bytes) -> None:
        recipe = self.recipe
        if not recipe.is_guess or (recipe.compression and type_of(head) is LFS_POINTER):
            refuse_other_type(head, self.source.name, recipe.format, is_forced=recipe.is_forced)

    def text_blocks(self, inflated: Iterator[bytes] | None = None) -> Iterator[bytes]:
        """The stretch in UTF-8, not yet checked. A block may end inside a character."""
        blocks = self.inflated_blocks() if inflated is None else inflated
        if not self.recipe.is_head:
            return blocks
        head = _take(blocks, HEAD_BYTES)
        start = head[:HEAD_BYTES]
        if 4 * start.count(0) > len(start) and not encoding_of(head, self.recipe.encoding)[0]:
            message = (
                f"{self.source.name} is full of NUL bytes. If it is text with no BOM, name its "
                "encoding, as in --encoding utf-16-le."
            )
            if self.recipe.format != "text":
                raise Error(message)
            self.statistics.doubt("encoding", message)
        return as_utf8(head, blocks, self.recipe.encoding)

    def head(self) -> bytes:
        """The first raw bytes of the file, which are of no other type than its recipe says."""
        head = peek(self.raw_blocks())[0] if self._is_small else self.source.read(0, HEAD_BYTES)
        self._check_type(head)
        return head[:HEAD_BYTES]

    def is_plain_utf8(self) -> bool:
        """Whether reading can begin in the middle of the file."""
        head = self.head()
        is_compressed = self.recipe.compression or compression_of(head)
        return not is_compressed and encoding_of(head, self.recipe.encoding)[0] is None

    def place(self, noun: str, number: int, fault: str) -> BadRecord:
        start = self.start if noun == "line" else 0
        number += self.records_before
        return BadRecord(self.source.name, start, number, noun, self.source.location, fault)

    def describe(self, record: BadRecord) -> str:
        return next(counted_from_start([record], self.source)).describe()

    def skip(self, noun: str, number: int, fault: str) -> None:
        """Count a bad record, or stop. Lines count from the piece's start, all else the file's."""
        record = self.place(noun, number, fault)
        if self.recipe.on_error == "fail":
            raise Error(f"{self.describe(record)}. Mend it, or pass --on-error skip.")
        self.statistics.skip(record)


@contextmanager
def temporary_copy(blocks: Iterator[bytes]) -> Iterator[IO[bytes]]:
    import tempfile

    with tempfile.TemporaryFile() as file:
        file.writelines(blocks)
        file.seek(0)
        yield file


def peek(blocks: Iterator[bytes], least: int = HEAD_BYTES) -> tuple[bytes, Iterator[bytes]]:
    """The first bytes, and all the blocks again."""
    head = _take(blocks, least)
    return head, chain([head], blocks)


def _take(blocks: Iterator[bytes], least: int) -> bytes:
    taken = []
    while least > 0 and (block := next(blocks, None)) is not None:
        taken.append(block)
        least -= len(block)
    return b"".join(taken)


def _full(blocks: Iterator[bytes]) -> Iterator[bytes]:
    while block := _take(blocks, compression.BLOCK_BYTES // 2 + 1):
        yield block
