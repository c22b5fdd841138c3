"""One pass over a stretch of a file: where a format gets its bytes, and enters what it finds."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import IO, Any, NamedTuple

from mmbpe.corpus import batch as batching
from mmbpe.corpus.account import MALFORMED, Account, BadRecord, Unusable, counted_from_start
from mmbpe.corpus.batch import Columns, batch_of
from mmbpe.corpus.formats import registry
from mmbpe.corpus.formats.registry import HEAD_BYTES, FileType, compression_of
from mmbpe.corpus.memory import MemoryClaims
from mmbpe.corpus.recipe import Parsing, Position, Recipe
from mmbpe.corpus.sources import decoding
from mmbpe.corpus.sources.source import Opened, Source
from mmbpe.corpus.steps import Filter, Step
from mmbpe.errors import Error
from mmbpe.runtime.integrity import Hasher

_BLOCKS_KEPT = 2  # of a file's start, at which its format looks more than once


class Span(NamedTuple):
    """A stretch of a file that can be read by itself."""

    start: int
    end: int
    recipe: Recipe


class RangeHasher:
    """Takes the checksum of a stretch of a source from the bytes that are read anyway."""

    def __init__(self, source: Source, start: int, end: int) -> None:
        self._source, self._position, self._end = source, start, end
        self._hasher = Hasher()

    def note(self, position: int, data: bytes) -> None:
        """Hear of bytes that were read at `position`. Any that the reader passed are read now."""
        self._catch_up(min(position, self._end))
        stop = min(position + len(data), self._end)
        if self._position < stop:
            self._hasher.update(memoryview(data)[self._position - position : stop - position])
            self._position = stop

    def checksum(self) -> str:
        self._catch_up(self._end)
        return self._hasher.hexdigest()

    def _catch_up(self, position: int) -> None:
        if self._position < position:
            for block in self._source.blocks(self._position, position):
                self._hasher.update(block)
            self._position = position


@dataclass
class ReadContext:
    source: Source
    start: int
    end: int | None  # None for a stream, and for a look that will stop well before the end
    parsing: Parsing
    position: Position
    steps: tuple[Step, ...]
    account: Account = field(default_factory=Account)
    claims: MemoryClaims = field(default_factory=MemoryClaims)
    advance: Callable[[int], object] | None = None  # hears of the raw bytes as they are read
    records_before: int = 0  # in the earlier parts of a stream
    hasher: RangeHasher | None = None
    first_blocks: list[bytes] = field(default_factory=list)
    scale: int = 1  # of blocks and batches, which is more where there is memory to spare
    kept: tuple[str, ...] = ()  # columns for batches to carry. They change no document and no name
    is_for_kept: bool = False  # if so, batches may end anywhere, and the text may be left unread
    is_preview: bool = False  # if so, measure what the text column leaves out even if it is certain

    @property
    def name(self) -> str:
        return self.source.name

    def aside(self) -> "ReadContext":
        """The same stretch, for a look that is not reported."""
        return replace(self, account=Account(), advance=None)

    def span(self, start: int = 0, end: int | None = None, **position: Any) -> Span:
        """By default the whole file."""
        end = self.source.size if end is None else end
        is_whole = start == 0 and end == self.source.size
        place = Position(is_head=start == 0, is_whole=is_whole, **position)
        return Span(start, end, Recipe(self.parsing, place, self.steps))

    def open(self) -> Opened:
        """For a format that seeks."""
        if self._is_small:
            return io.BytesIO(b"".join(self.raw_blocks()))
        return self.source.open() if self.source.can_seek else temporary_copy(self.raw_blocks())

    @property
    def opens_a_copy(self) -> bool:
        return self._is_small or not self.source.can_seek

    @property
    def _is_small(self) -> bool:
        return not self.start and self.end == self.source.size <= decoding.BLOCK_BYTES

    @property
    def batch_bytes(self) -> int:
        return batching.BATCH_BYTES * self.scale

    @property
    def _block_bytes(self) -> int:
        size = decoding.BLOCK_BYTES * self.scale
        return size if self.scale == 1 else size + size // 16  # so a piece leaves no small rest

    def raw_blocks(self) -> Iterator[bytes]:
        kept, position = list(self.first_blocks), self.start
        start = position + sum(map(len, kept))
        fresh = self.source.blocks(start, self.end, self._block_bytes)
        for number, block in enumerate(chain(kept, fresh if start != self.end else ())):
            if self.position.is_whole and number == len(self.first_blocks) < _BLOCKS_KEPT:
                self.first_blocks.append(block)
            if self.hasher:
                self.hasher.note(position, block)
            if self.advance:
                self.advance(len(block))
            position += len(block)
            yield block

    def inflated_blocks(self) -> Iterator[bytes]:
        blocks = self.raw_blocks()
        if not self.position.is_head:
            return blocks
        head, blocks = peek(blocks)
        if found := compression_of(head):
            blocks = decoding.inflate(blocks, found, self.name, self.claims)
            head, blocks = peek(_full(blocks, self._block_bytes - decoding.BLOCK_BYTES // 2))
        # An upload with `Content-Encoding: gzip` may have compressed what was compressed already.
        if found == "gzip" and self.source.is_remote and (inner := compression_of(head)):
            head, blocks = peek(decoding.inflate(blocks, inner, self.name, self.claims))
        self._check_type(head)
        if self.parsing.compression and not found:
            raise decoding.damaged(self.name, f"it is not {self.parsing.compression} data")
        return blocks

    def text_blocks(self, inflated: Iterator[bytes] | None = None) -> Iterator[bytes]:
        """The stretch in UTF-8, not yet checked. A block may end inside a character."""
        blocks = self.inflated_blocks() if inflated is None else inflated
        if not self.position.is_head:
            return blocks
        return decoding.as_utf8(_take(blocks, HEAD_BYTES), blocks, self.parsing.encoding)

    def head(self) -> bytes:
        """The first raw bytes of the file, which are of no other type than its recipe says."""
        head = peek(self.raw_blocks())[0] if self._is_small else self.source.read(0, HEAD_BYTES)
        self._check_type(head)
        return head[:HEAD_BYTES]

    def is_plain_utf8(self) -> bool:
        """Whether reading can begin in the middle of the file."""
        head = self.head()
        is_compressed = self.parsing.compression or compression_of(head)
        return not is_compressed and decoding.encoding_of(head, self.parsing.encoding)[0] is None

    def _check_type(self, head: bytes) -> None:
        parsing = self.parsing
        is_pointer = parsing.compression and registry.type_of(head) is registry.LFS_POINTER
        if is_pointer or not parsing.is_guess:
            registry.refuse_other_type(head, self.name, parsing.format, is_forced=parsing.is_forced)

    def place(self, noun: str, number: int, fault: str) -> BadRecord:
        """Lines count from the piece's start, and all else from the file's."""
        start, number = self.start * (noun == "line"), number + self.records_before
        return BadRecord(self.name, start, number, noun, self.source.location, fault)

    def describe(self, record: BadRecord) -> str:
        return next(counted_from_start([record], self.source)).describe()

    def skip(self, noun: str, number: int, fault: Unusable, columns: Columns | None = None) -> None:
        """Enter a bad record, or stop. It is not bad if a filter rejects its `columns` anyway."""
        for step in self.filters() if columns and fault.reason != MALFORMED else ():
            if not step.keeps(batch_of([b""], columns=columns or {}))[0]:
                self.leave_out(1, step.reason)
                return
        record = self.place(noun, number, str(fault))
        if self.parsing.on_error == "fail":
            raise Error(f"{self.describe(record)}. Mend it, or pass --on-error skip.")
        self.account.skip(record, fault.reason)

    def filters(self) -> list[Filter]:
        """Those that go by columns."""
        return [step for step in self.steps if isinstance(step, Filter) and step.columns]

    def leave_out(self, records: int, reason: str) -> None:
        """Enter sound records that no batch will hold."""
        self.account.records += records
        self.account.reasons[reason] += records


def pass_over_type(account: Account, name: str, found: FileType | None) -> None:
    """For a file that no format reads. `found` is what it is."""
    account.pass_over(name, "not text")
    if found and found.role in ("container", "archive"):
        account.warn("container", f"Passed over {found.refusal(name)}")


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


def _full(blocks: Iterator[bytes], least: int) -> Iterator[bytes]:
    while block := _take(blocks, least + 1):
        yield block
