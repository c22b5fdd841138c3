"""One pass over a stretch of a file: where a reader gets its bytes and reports what it finds."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import IO

from mmbpe.corpus.listing.walk import STANDARD_INPUT, SourceFile
from mmbpe.corpus.reading import compression
from mmbpe.corpus.reading.claims import MemoryClaims
from mmbpe.corpus.reading.decoding import as_utf8, encoding_of
from mmbpe.corpus.reading.recipe import Recipe, Span
from mmbpe.corpus.statistics import BadRecord, ReadStatistics
from mmbpe.errors import Error
from mmbpe.runtime.files import explained_os_errors
from mmbpe.runtime.interrupts import interruptible, open_interruptibly
from mmbpe.runtime.sizes import MIB

PIECE_BYTES = 8 * MIB
_HEAD_BYTES = 1024  # enough to tell what a file is


@dataclass
class Reading:
    file: SourceFile
    start: int
    end: int | None  # None for a stream itself, as opposed to a spooled part of it
    recipe: Recipe
    statistics: ReadStatistics = field(default_factory=ReadStatistics)
    claims: MemoryClaims = field(default_factory=MemoryClaims)
    advance: Callable[[int], object] | None = None  # hears of the raw bytes as they are read
    records_before: int = 0  # in the earlier parts of a stream
    small_file: list[bytes] = field(default_factory=list)  # its bytes, kept for each further look

    def aside(self) -> "Reading":
        """The same stretch, for a look that is not reported."""
        return replace(self, statistics=ReadStatistics(), advance=None)

    def span(self, start: int, end: int, recipe: Recipe) -> Span:
        is_whole = start == 0 and end == self.file.size
        return Span(start, end, recipe._replace(is_head=start == 0, is_whole=is_whole))

    def open(self) -> AbstractContextManager[IO[bytes]]:
        if self.end is None and str(self.file.path) == STANDARD_INPUT:
            if getattr(sys.stdin, "buffer", None) is None:
                raise Error("There is no standard input to read. Name a file instead of -.")
            return nullcontext(interruptible(sys.stdin.buffer))
        self.file.require_unchanged()
        return open_interruptibly(self.file.path)

    def raw_blocks(self) -> Iterator[bytes]:
        if self.start or self.end != self.file.size or self.end > compression.BLOCK_BYTES:
            return self._blocks_from_disk()
        if not self.small_file:
            self.small_file.extend(self._blocks_from_disk())
        return iter(self.small_file)

    def _blocks_from_disk(self) -> Iterator[bytes]:
        with explained_os_errors(self.file.name), self.open() as file:
            left = sys.maxsize if self.end is None else self.end - file.seek(self.start)
            while left and (block := file.read(min(left, compression.BLOCK_BYTES))):
                left -= len(block)
                if self.advance:
                    self.advance(len(block))
                yield block
        if left and self.end is not None:
            raise compression.damaged(self.file.name, "it shrank while it was read")

    def inflated_blocks(self) -> Iterator[bytes]:
        blocks = self.raw_blocks()
        if not self.recipe.is_head:
            return blocks
        head, blocks = peek(blocks)
        if found := compression.compression_of(head):
            return _full(compression.inflate(blocks, found, self.file.name, self.claims))
        if self.recipe.compression:
            raise compression.damaged(self.file.name, f"it is not {self.recipe.compression} data")
        return blocks

    def text_blocks(self, inflated: Iterator[bytes] | None = None) -> Iterator[bytes]:
        """The stretch in UTF-8, not yet checked. A block may end inside a character."""
        blocks = self.inflated_blocks() if inflated is None else inflated
        if not self.recipe.is_head:
            return blocks
        head = _take(blocks, _HEAD_BYTES)
        return as_utf8(head, blocks, self.recipe.encoding, self.file.name)

    def head(self) -> bytes:
        """The first raw bytes of the file."""
        with explained_os_errors(self.file.name), self.open() as file:
            return file.read(_HEAD_BYTES)

    def is_plain_utf8(self) -> bool:
        """Whether reading can begin in the middle of the file."""
        head = self.head()
        is_compressed = self.recipe.compression or compression.compression_of(head)
        return not is_compressed and encoding_of(head, self.recipe.encoding)[0] is None

    def place(self, noun: str, number: int, fault: str) -> BadRecord:
        start = self.start if noun == "line" else 0
        number += self.records_before
        return BadRecord(self.file.name, start, number, noun, str(self.file.path), fault)

    def skip(self, noun: str, number: int, fault: str) -> None:
        """Count a bad record, or stop. Lines count from the piece's start, all else the file's."""
        record = self.place(noun, number, fault)
        if self.recipe.on_error == "fail":
            raise Error(f"{record.describe()}. Mend it, or pass --on-error skip.")
        self.statistics.skip(record)


def peek(blocks: Iterator[bytes], least: int = _HEAD_BYTES) -> tuple[bytes, Iterator[bytes]]:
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
