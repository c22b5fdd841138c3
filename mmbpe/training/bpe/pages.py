"""Checksummed files of words as token ids, which are read back one page at a time.

A file is a series of sections. Each has pages of words, or of where their fragments stand, and then
pages of the distinct fragments. Either may be missing.
"""

import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from mmbpe.runtime import progress
from mmbpe.runtime.arrays import Int32s, Int64s, Integers, view
from mmbpe.runtime.files import atomic_write, explained_os_errors
from mmbpe.runtime.integrity import StoredFormat

# The version seeds the checksums, so that pages in another layout are never taken for sound.
_PAGES = StoredFormat(
    "mmbpe word pages", 2, "Run the same command again; the merges so far are kept."
)
_FIELDS, _CHECKSUM = struct.Struct("<7Q"), struct.Struct("<Q")
_HEADER_SIZE = _FIELDS.size + _CHECKSUM.size


class Page(NamedTuple):
    """A stream of words, each followed by a `BREAK`, and a weight for each word."""

    symbols: Int32s
    weights: Int64s

    @classmethod
    def of(cls, symbols: object, weights: object) -> "Page":
        """From a kernel's vecs."""
        return cls(view(symbols, np.int32), view(weights, np.int64))

    @classmethod
    def joined(cls, pages: list["Page"]) -> "Page":
        if len(pages) == 1:
            return pages[0]
        empty = cls(np.zeros(0, np.int32), np.zeros(0, np.int64))
        return cls(*map(np.concatenate, zip(empty, *pages, strict=True)))


class Section(NamedTuple):
    text: int  # that the words belong to
    pages: Iterator[Page]
    fragments: Iterator[Page]
    fragment_count: int


class _Kind(IntEnum):
    PAGE = 0
    FRAGMENTS = 1
    SECTION_END = 2
    FILE_END = 3


class _Header(NamedTuple):
    kind: int
    text: int = 0  # at a section's end
    words: int = 0
    weight_bytes: int = 0
    symbols: int = 0
    symbol_bytes: int = 0
    checksum: int = 0  # of the weights and the symbols

    @property
    def body_size(self) -> int:
        return self.words * self.weight_bytes + self.symbols * self.symbol_bytes


def symbol_dtype(vocab_size: int) -> np.dtype[np.int16] | np.dtype[np.int32]:
    return np.dtype(np.int16) if vocab_size <= 1 << 15 else np.dtype(np.int32)


class SectionWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def add_page(self, page: Page) -> None:
        self._write(_Kind.PAGE, *page)

    def add_places(self, numbers: Int32s, lengths: Int32s) -> None:
        """They come back as a page, with these for its symbols and its weights."""
        self._write(_Kind.PAGE, numbers, lengths)

    def end_section(self, text: int, fragments: Iterable[Page] = ()) -> None:
        for page in fragments:
            self._write(_Kind.FRAGMENTS, *page)
        self._add_header(_Header(_Kind.SECTION_END, text))

    def end_file(self) -> None:
        self._add_header(_Header(_Kind.FILE_END))

    def _write(self, kind: _Kind, symbols: Integers, weights: Integers) -> None:
        weights = weights.astype(np.min_scalar_type(weights.max(initial=0)))
        symbols = symbols.astype(symbol_dtype(int(symbols.max(initial=0)) + 1), copy=False)
        body = b"".join((symbols.data, weights.data))
        sizes = len(weights), weights.itemsize, len(symbols), symbols.itemsize
        self._add_header(_Header(kind, 0, *sizes, xxh3_64_intdigest(body)))
        self._file.write(body)

    def _add_header(self, header: _Header) -> None:
        fields = _FIELDS.pack(*header)
        self._file.write(fields + _checksum(fields, self._file.tell()))


@contextmanager
def writing_sections(path: Path) -> Iterator[SectionWriter]:
    with atomic_write(path, durable=False) as file:
        yield (writer := SectionWriter(file))
        writer.end_file()


def read_sections(path: Path) -> Iterator[Section]:
    """A section's pages can be read, in any order, until the next section is asked for."""
    with explained_os_errors(path), path.open("rb") as file:
        reader = _Reader(file, path)
        start = pages_end = count = 0
        for end, header in reader.headers(0):
            if header.kind == _Kind.PAGE:
                pages_end = end
            elif header.kind == _Kind.FRAGMENTS:
                count += header.words
            else:
                pages = reader.pages(start, _Kind.PAGE), reader.pages(pages_end, _Kind.FRAGMENTS)
                yield Section(header.text, *pages, count)
                start, pages_end, count = end, end, 0


def read_pages(path: Path) -> Iterator[Page]:
    """Those of a file with one section."""
    with explained_os_errors(path), path.open("rb") as file:
        yield from _Reader(file, path).pages(0, _Kind.PAGE)


class _Reader(NamedTuple):
    file: BinaryIO
    path: Path

    def headers(self, at: int) -> Iterator[tuple[int, _Header]]:
        """Each header from `at` on, and where its body ends."""
        while True:
            data = self._read(at, _HEADER_SIZE)
            fields = data[: _FIELDS.size]
            if data[_FIELDS.size :] != _checksum(fields, at):
                raise _PAGES.damaged(self.path)
            header = _Header(*_FIELDS.unpack(fields))
            if header.kind == _Kind.FILE_END:
                return
            at += _HEADER_SIZE + header.body_size
            yield at, header

    def pages(self, at: int, kind: _Kind) -> Iterator[Page]:
        for end, header in self.headers(at):
            if header.kind != kind:
                return
            body = self._read(end - header.body_size, header.body_size)
            if xxh3_64_intdigest(body) != header.checksum:
                raise _PAGES.damaged(self.path)
            symbols = np.frombuffer(body, f"i{header.symbol_bytes}", header.symbols)
            weights = np.frombuffer(body, f"u{header.weight_bytes}", offset=symbols.nbytes)
            progress.keep_alive()
            yield Page(symbols.astype(np.int32, copy=False), weights.astype(np.int64))

    def _read(self, at: int, size: int) -> bytes:
        try:
            self.file.seek(at)
            return self.file.read(size)
        except OSError:
            with explained_os_errors(self.path):
                raise


def _checksum(fields: bytes, position: int) -> bytes:
    return _CHECKSUM.pack(xxh3_64_intdigest(fields + _CHECKSUM.pack(position), _PAGES.version))
