"""Reads the headers of a Parquet column's pages, which pyarrow does not show."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

_DICTIONARY_PAGE = 2
_DICTIONARY_ENCODINGS = (2, 8)


class PageHeader(NamedTuple):
    start: int  # of its header
    end: int
    inflated: int
    values: int  # the rows, in a column that is not nested
    is_dictionary: bool
    uses_dictionary: bool

    @property
    def value_bytes(self) -> float:
        return self.inflated / max(self.values, 1)


@dataclass
class ColumnPages:
    """What the pages seen so far say of the memory that reading a column takes."""

    stored: int = 0
    inflated: int = 0
    values: int = 0
    densest: float = 0.0  # the bytes of a value
    dictionary: PageHeader = PageHeader(0, 0, 0, 0, True, False)  # noqa: RUF009

    def add(self, page: PageHeader) -> None:
        self.stored = max(self.stored, page.end - page.start)
        self.inflated = max(self.inflated, page.inflated)
        if page.is_dictionary:
            self.dictionary = page
            return
        self.values += page.values
        source = self.dictionary if page.uses_dictionary else page
        self.densest = max(self.densest, source.value_bytes)

    @property
    def need(self) -> int:
        """Read through Python, a stored page is held twice. A dictionary is kept as a copy."""
        dictionary = self.dictionary.inflated + 16 * self.dictionary.values
        return 2 * self.stored + self.inflated + dictionary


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
            is_dictionary = header[1] == _DICTIONARY_PAGE
            uses_dictionary = not is_dictionary and encoding in _DICTIONARY_ENCODINGS
            page = PageHeader(
                start,
                file.tell() + header[3],
                header[2],
                details[1],
                is_dictionary,
                uses_dictionary,
            )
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
