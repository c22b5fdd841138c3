"""The pages of a Parquet row group as pyarrow reads them, and the memory that they will take.

pyarrow does not show their headers. Going from one to the next beforehand would take a round trip
for each, so a header is read as the stream reaches it, which is before pyarrow holds the page.
"""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import IO, Any, NamedTuple

from mmbpe.corpus.batch import BATCH_BYTES
from mmbpe.corpus.sources.source import FileView
from mmbpe.runtime.sizes import MIB

_DICTIONARY_PAGE = 2
_DICTIONARY_ENCODINGS = (2, 8)
_SHARED_PREFIXES = 7  # DELTA_BYTE_ARRAY
_MOST_ROWS = 8192
_MOST_REPEATED_BYTES = 16 * MIB  # of a batch, if each of its values were as long as it could be


class PageHeader(NamedTuple):
    start: int  # of its header
    end: int
    inflated: int
    values: int  # the rows, in a column that is not nested
    is_dictionary: bool
    encoding: int | None


class ColumnChunk:
    """Some pages of a column, which pyarrow sees end to end from where the first of `ranges` is."""

    def __init__(
        self, file: IO[bytes], ranges: list[tuple[int, int]], about: Any, rows: int
    ) -> None:
        """`about` is the chunk's metadata."""
        values, self._is_of_strings = about.num_values, about.physical_type == "BYTE_ARRAY"
        self.start, self.size = ranges[0][0], sum(end - start for start, end in ranges)
        self.on_page: Callable[[], None] = lambda: None
        self._file, self._ranges, self._values_in_a_row = file, ranges, max(values / rows, 1)
        self._pages = chain.from_iterable(pages_between(file, *each) for each in ranges)
        self._seen_to = self._values = self._repeats = self._stored = self._inflated = 0
        self._dictionary = PageHeader(0, 0, 0, 0, True, None)
        self._mean = 0.0  # the bytes of a value, where they are densest
        self._longest = 0  # that a value may be, where values repeat what the page holds once

    def rows_for_a_batch(self, taken: int, size: int) -> int:
        """After `taken` rows. It ends where the pages do whose headers have been seen."""
        while self._values < (taken + 1) * self._values_in_a_row and self._see_page():
            pass
        by_mean = size / (self._mean + 1)
        values = min(by_mean, _MOST_REPEATED_BYTES / (self._longest + 1))
        seen = self._values / self._values_in_a_row - taken
        return max(
            int(min(values / self._values_in_a_row, seen, _MOST_ROWS * size / BATCH_BYTES)), 1
        )

    def need(self, rows: int) -> int:
        """For batches of `rows`. A stored page is held twice, and a dictionary is copied."""
        dictionary = self._dictionary.inflated + 16 * self._dictionary.values
        values = rows * self._values_in_a_row
        batch = max(3 * (values * self._mean - BATCH_BYTES), 3 * self._mean, values * self._longest)
        return 2 * self._stored + self._inflated + dictionary + int(batch)

    def blocks(self, position: int, stop: int) -> Iterator[tuple[int, bytes]]:
        """Each with its place in the file. Page by page, so that a stream never goes far back."""
        offset = self.start
        for low, high in self._ranges:
            at, end = low + max(position - offset, 0), min(low + stop - offset, high)
            while at < end:
                while self._seen_to <= at and self._see_page():
                    pass
                self._file.seek(at)
                if not (block := self._file.read(min(max(self._seen_to, at + 1), end) - at)):
                    raise EOFError("it ends inside a page")
                yield at, block
                at += len(block)
            offset += high - low

    def _see_page(self) -> bool:
        if (page := next(self._pages, None)) is None:
            return False
        self._seen_to = page.end
        self._stored = max(self._stored, page.end - page.start)
        self._inflated = max(self._inflated, page.inflated)
        if page.is_dictionary:
            self._dictionary = page
            self._mean = max(self._mean, page.inflated / max(page.values, 1))
        else:
            self._values += page.values
            held = self._dictionary if page.encoding in _DICTIONARY_ENCODINGS else page
            self._mean = max(self._mean, held.inflated / max(held.values, 1))
            self._repeats += page.values * (held is not page)
            is_repeated = held is not page and self._repeats > 1.25 * held.values
            if self._is_of_strings and (is_repeated or page.encoding == _SHARED_PREFIXES):
                # Every other value takes at least the four bytes of its length.
                others = 4 * (held.values - 1) * is_repeated
                self._longest = max(self._longest, held.inflated - others)
        self.on_page()
        return True


class ChunksFile(FileView):
    """A view of a file that has only `chunks`. `on_read` hears of each block, with its place."""

    def __init__(self, size: int, on_read: Callable[[int, bytes], None] | None = None) -> None:
        super().__init__(size)
        self.chunks: list[ColumnChunk] = []
        self._on_read = on_read

    def read(self, size: int = -1) -> bytes:
        if not self.chunks:
            raise NoChunks
        start, blocks = self._position, []
        for chunk in self.chunks:
            if chunk.start <= start < chunk.start + chunk.size:
                for place, block in chunk.blocks(start, start + (chunk.size if size < 0 else size)):
                    blocks.append(block)
                    self._position += len(block)
                    if self._on_read:
                        self._on_read(place, block)
                break
        return b"".join(blocks)


class NoChunks(Exception):
    """pyarrow has checked a row group's metadata, and got as far as reading."""


def extent_of(chunk: Any) -> tuple[int, int]:
    """Where the pages of a column chunk begin and end."""
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    start = start or chunk.dictionary_page_offset or 0
    return start, start + chunk.total_compressed_size


def pages_between(file: IO[bytes], start: int, end: int) -> Iterator[PageHeader]:
    while start < end:
        file.seek(start)
        header = _struct(file, 0)
        try:
            details = header.get(5) or header.get(7) or header.get(8) or {1: 0}
            encoding = details.get(4 if 8 in header else 2)
            end_of_page, is_dictionary = file.tell() + header[3], header[1] == _DICTIONARY_PAGE
            page = PageHeader(start, end_of_page, header[2], details[1], is_dictionary, encoding)
            if min(header[2], header[3], page.values) < 0 or page.end > end + 100:
                raise KeyError
        except (KeyError, TypeError, AttributeError):
            raise ValueError("a page header makes no sense") from None
        yield page
        start = page.end


def _struct(file: IO[bytes], depth: int) -> dict[int, Any]:
    """A struct in Thrift's compact protocol, with the types that page headers use."""
    fields: dict[int, Any] = {}
    number = 0
    while (head := _byte(file)) != 0:
        number = number + (head >> 4) if head >> 4 else _signed(file)
        kind = head & 15
        if kind in (4, 5, 6):
            fields[number] = _signed(file)
        elif kind == 8:
            file.seek(_unsigned(file) & 0xFFFFFFFF, 1)
        elif kind == 12 and depth < 4:
            fields[number] = _struct(file, depth + 1)
        elif kind not in (1, 2):  # a boolean is all in its head
            raise ValueError("a page header makes no sense")
    return fields


def _byte(file: IO[bytes]) -> int:
    if not (byte := file.read(1)):
        raise EOFError("it ends inside a page header")
    return byte[0]


def _unsigned(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        value |= ((byte := _byte(file)) & 127) << shift
        if byte < 128:
            break
    return value


def _signed(file: IO[bytes]) -> int:
    value = _unsigned(file)
    return value >> 1 ^ -(value & 1)
