"""Reads a view: chosen documents of other caches, its bases, which are taken as laid end to end.

Its index has a row for each document, after one of zeros. Then come the marks: where in the view
each `stride` of pages ends, so that a token's page is found with no read, or with few. Last
come the checks.
"""

from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmbpe.cache.checks import Checks
from mmbpe.cache.layout import DOCUMENTS
from mmbpe.cache.read.stored_file import StoredFile
from mmbpe.cache.read.tokens import IdReader, RunReader
from mmbpe.cache.segment import OFFSET
from mmbpe.kernels.checked_reads import Read
from mmbpe.kernels.view_index import PAGE_ROWS, ViewIndex
from mmbpe.runtime.arrays import Int64s
from mmbpe.runtime.integrity import Json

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
        self._bases, self._view, self._id_size = bases, view, self.dtype.itemsize
        file, about = StoredFile(folder / DOCUMENTS), view["index"]
        self._read = file.checked(about["size"], Checks(*about["checks"]))
        self._row_bytes = sum(view["widths"])

    @cached_property
    def raw_ids(self) -> Read:  # type: ignore[override]
        read, size, of_bases = self._index.read, self._id_size, self._bases.raw_ids
        return lambda start, count: read(start, count, size, of_bases)

    def mask(self, start: int, stop: int) -> NDArray[np.bool_]:
        if not self.has_mask:
            return np.ones(stop - start, bool)
        mask = self._bases.mask
        data = self._index.read(start, stop - start, 1, lambda at, n: mask(at, at + n).tobytes())
        return np.frombuffer(bytearray(data), bool)

    def document_span(self, document: int) -> tuple[int, int]:
        return self._index.document_span(document)

    def document_ends(self, start: int, stop: int) -> Int64s:
        return self.rows(start, stop).ends

    def document_at(self, token: int) -> int:
        return self._index.document_at(token)

    def document_starts_within(self, start: int, stop: int) -> Int64s:
        return self.document_ends(self.document_at(start), self.document_at(max(stop - 1, start)))

    def rows(self, start: int, stop: int) -> IndexRows:
        data = self._read((start + 1) * self._row_bytes, (stop - start) * self._row_bytes)
        return IndexRows.unpacked(data, self._view["widths"])

    @cached_property
    def _index(self) -> ViewIndex:
        widths, stride = self._view["widths"], self._view["stride"]
        size = (self.documents // (stride * PAGE_ROWS) + 1) * OFFSET.itemsize
        marks = np.frombuffer(self._read((self.documents + 1) * self._row_bytes, size), OFFSET)
        gap = _BYTES_WORTH_A_READ // self._id_size
        return ViewIndex(self._read, self.documents, widths, marks, stride, gap)
