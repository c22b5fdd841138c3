"""Reads a view: chosen documents of other caches, its bases, which are taken as laid end to end.

Its index has a row for each document, after one of zeros. Then come the marks: where in the view
each `stride` of pages ends, so that a token's page is found with no read, or with few.
"""

from bisect import bisect_right
from collections.abc import Callable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmbpe.cache.layout import DOCUMENTS
from mmbpe.cache.read.stored_file import StoredFile
from mmbpe.cache.read.tokens import IdReader, RunReader
from mmbpe.cache.segment import OFFSET
from mmbpe.kernels.view_pages import ViewPages
from mmbpe.runtime.arrays import Int64s
from mmbpe.runtime.integrity import Json

PAGE_ROWS = 128
_MOST_PAGES_KEPT = 1 << 14  # about 25 MB in the whole process
_BYTES_WORTH_A_READ = 8 << 10  # reading past so many is quicker than asking twice


class IndexRows(NamedTuple):
    ends: Int64s  # in the view
    starts: Int64s  # in the bases
    numbers: Int64s  # in the bases

    def packed(self, widths: list[int]) -> bytes:
        """Each field in as many bytes as its width."""
        fields = (field.astype(OFFSET).view(np.uint8).reshape(-1, 8) for field in self)
        return np.hstack([each[:, :n] for each, n in zip(fields, widths, strict=True)]).tobytes()

    @classmethod
    def unpacked(cls, data: bytes, widths: list[int]) -> "IndexRows":
        size = sum(widths)
        count, data = len(data) // size, data + bytes(size + 8)
        return cls(
            *(
                np.ndarray(count, OFFSET, data, sum(widths[:field]), (size,)) & (1 << 8 * width) - 1
                for field, width in enumerate(widths)
            )
        )


class ViewReader(IdReader):
    def __init__(self, folder: Path, view: Json, bases: RunReader) -> None:
        self.dtype, self.has_mask = bases.dtype, bases.has_mask
        self.tokens, self.documents = view["tokens"], view["documents"]
        self._bases, self._file = bases, StoredFile(folder / DOCUMENTS)
        self._widths: list[int] = view["widths"]
        self._stride: int = view["stride"]
        self._size, self._row_bytes = view["index"]["size"], sum(self._widths)
        self._id_size = self.dtype.itemsize

    def raw_ids(self, start: int, count: int) -> bytes:
        return self._gathered(start, start + count, self._id_size, self._bases.raw_ids)

    def mask(self, start: int, stop: int) -> NDArray[np.bool_]:
        if not self.has_mask:
            return np.ones(stop - start, bool)
        data = self._gathered(start, stop, 1, lambda at, n: self._bases.mask(at, at + n).tobytes())
        return np.frombuffer(bytearray(data), bool)

    def document_span(self, document: int) -> tuple[int, int]:
        page, row = _recent_page(self, document // PAGE_ROWS), document % PAGE_ROWS
        return self._pages.end(page, row), self._pages.end(page, row + 1)

    def document_ends(self, start: int, stop: int) -> Int64s:
        return self.rows(start, stop).ends

    def document_at(self, token: int) -> int:
        number = self._page_at(token)
        return number * PAGE_ROWS + self._pages.row_at(_recent_page(self, number), token) - 1

    def document_starts_within(self, start: int, stop: int) -> Int64s:
        return self.document_ends(self.document_at(start), self.document_at(max(stop - 1, start)))

    def rows(self, start: int, stop: int) -> IndexRows:
        data = self._file.read((start + 1) * self._row_bytes, (stop - start) * self._row_bytes)
        return IndexRows.unpacked(data, self._widths)

    def page(self, number: int) -> bytes:
        rows = min(PAGE_ROWS, self.documents - number * PAGE_ROWS) + 1
        return self._file.read(number * PAGE_ROWS * self._row_bytes, rows * self._row_bytes + 8)

    def _gathered(
        self, start: int, stop: int, size: int, read: Callable[[int, int], bytes]
    ) -> bytes:
        parts = []
        while start < stop:
            page = _recent_page(self, self._page_at(start))
            parts.append(part := self._pages.read(page, start, stop, size, read))
            start += len(part) // size
        return b"".join(parts)

    def _page_at(self, token: int) -> int:
        first = bisect_right(self._marks, token) * self._stride
        if self._stride == 1:
            return first
        later = range((first + 1) * PAGE_ROWS, self.documents, PAGE_ROWS)[: self._stride - 1]
        return first + bisect_right(later, token, key=self.document_start)

    @cached_property
    def _marks(self) -> memoryview:
        start = (self.documents + 1) * self._row_bytes
        return memoryview(self._file.read(start, self._size - start)).cast("q")

    @cached_property
    def _pages(self) -> ViewPages:
        end, start, number = self._widths
        return ViewPages(end, start, number, _BYTES_WORTH_A_READ // self._id_size)


_recent_page = lru_cache(_MOST_PAGES_KEPT)(ViewReader.page)
