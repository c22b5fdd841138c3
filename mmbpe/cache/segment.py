"""Segments: the immutable files that hold ids, and how one is written.

A segment is its ids, zeros up to a multiple of 8 bytes, and then its tables: the checks; if it is
compressed, the frames' bounds; if it has them, the loss mask and the gaps; and last the document
ends. docs/caches.md describes each.
"""

import io
import os
import struct
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmbpe.cache.checks import CheckedOutput, Checks
from mmbpe.cache.layout import FORMAT, SEGMENT_SUFFIX
from mmbpe.runtime.arrays import Integers
from mmbpe.runtime.integrity import OutputFile
from mmbpe.runtime.sizes import MIB

BLOCK_TOKENS = 1 << 14
OFFSET = np.dtype("<i8")
_ZSTD_LEVEL = 1
_ITEMS_AT_ONCE = 1 << 18
_BYTES_BETWEEN_RELEASES = 2 * MIB


class Segment(NamedTuple):
    checksum: str
    size: int
    tokens: int
    documents: int
    has_mask: bool = False
    has_gaps: bool = False
    checks_at: int = 0
    checks_size: int = 0  # releases before 0.3.0 wrote none
    crc: int = 0

    @property
    def checks(self) -> Checks:
        return Checks(self.checks_at, self.checks_size, self.crc)

    def path_in(self, folder: Path) -> Path:
        return folder / (self.checksum + SEGMENT_SUFFIX)

    @property
    def ends_at(self) -> int:
        return self.size - self.documents * OFFSET.itemsize

    @property
    def gaps_at(self) -> int:
        return self.ends_at - self.documents * OFFSET.itemsize * self.has_gaps

    @property
    def mask_at(self) -> int:
        return self.gaps_at - -(-self.tokens // 64) * 8 * self.has_mask

    def verify(self, folder: Path) -> None:
        FORMAT.check_file(self.path_in(folder), self.size, self.checksum)


class Run(NamedTuple):
    """A stretch of a segment's tokens, with the documents that end in it."""

    segment: Segment
    token_start: int
    token_stop: int
    document_start: int
    document_stop: int

    @property
    def tokens(self) -> int:
        return self.token_stop - self.token_start

    @property
    def documents(self) -> int:
        return self.document_stop - self.document_start

    @property
    def start(self) -> tuple[Segment, int, int]:
        return self.segment, self.token_start, self.document_start

    @property
    def stop(self) -> tuple[Segment, int, int]:
        return self.segment, self.token_stop, self.document_stop


class SegmentWriter:
    """Streams a segment into `file`. Its tables wait in `scratch`.

    One that `is_part` will soon be appended to another. It is not compressed, has no checks, and
    need never reach the disk.
    """

    def __init__(
        self,
        file: OutputFile,
        scratch: Path,
        dtype: np.dtype[Any],
        compress: bool,
        *,
        is_part: bool = False,
    ) -> None:
        self.tokens = self.documents = 0
        self._file, self._dtype = file, dtype
        self._out = CheckedOutput(file, scratch, has_table=not is_part)
        self._is_part, self._released = is_part, 0
        self._tables = [
            tempfile.SpooledTemporaryFile(MIB // 2, dir=str(scratch))  # noqa: SIM115
            for _ in range(4)
        ]
        self._frame_bounds, self._mask, self._gaps, self._ends = self._tables
        self._has_mask = self._has_gaps = False
        self._open_bits = np.zeros(0, bool)
        self._open_block = b""
        self._compressor = None
        if compress and not is_part:
            import zstandard

            self._compressor = zstandard.ZstdCompressor(_ZSTD_LEVEL, write_checksum=True)
            self._mark_frame_bound()

    def append(
        self, ids: Integers, ends: Integers, gaps: Integers, mask: NDArray[np.bool_] | None = None
    ) -> None:
        """Add ids, and the positions among them at which documents end.

        For each of those documents, `gaps` has how many records of its piece were left out before
        it. A `mask` says which ids are learned; it comes with all ids or with none.
        """
        self._gaps.write(gaps.astype(OFFSET).data)
        self._has_gaps |= bool(gaps.any())
        if mask is not None:
            bits = np.concatenate([self._open_bits, mask])
            whole = len(bits) - len(bits) % 64
            self._mask.write(np.packbits(bits[:whole], bitorder="little").data)
            self._open_bits, self._has_mask = bits[whole:], True
        self._ends.write((ends.astype(OFFSET) + self.tokens).data)
        self.tokens += len(ids)
        self.documents += len(ends)
        data = ids.astype(self._dtype, copy=False).view(np.uint8).data
        if self._compressor is None:
            self._write(data)
        else:
            pending = memoryview(self._open_block + data)
            whole = len(pending) - len(pending) % (BLOCK_TOKENS * self._dtype.itemsize)
            self._write_frames(pending[:whole])
            self._open_block = bytes(pending[whole:])

    def append_segment(self, file: BinaryIO, segment: Segment, gap: int) -> None:
        """All of one that `is_part`, with `gap` added to its gaps."""

        def blocks(at: int, count: int, dtype: np.dtype[Any]) -> Iterator[NDArray[Any]]:
            for first in range(0, count, _ITEMS_AT_ONCE):
                file.seek(at + first * dtype.itemsize)
                yield np.frombuffer(
                    file.read(min(count - first, _ITEMS_AT_ONCE) * dtype.itemsize), dtype
                )

        none = np.zeros(0, OFFSET)
        gaps = blocks(segment.gaps_at, segment.documents * segment.has_gaps, OFFSET)
        for ends in blocks(segment.ends_at, segment.documents, OFFSET):
            self.append(none, ends, next(gaps, ends * 0) + gap)
        for number, ids in enumerate(blocks(0, segment.tokens, self._dtype)):
            file.seek(segment.mask_at + number * _ITEMS_AT_ONCE // 8)
            bits = np.frombuffer(file.read(-(-len(ids) // 8) * segment.has_mask), np.uint8)
            mask = np.unpackbits(bits, bitorder="little")[: len(ids)].view(bool)
            self.append(ids, none, none, mask if segment.has_mask else None)

    def finish(self) -> Segment:
        self._write_frames(memoryview(self._open_block))
        last_bits = np.packbits(self._open_bits, bitorder="little").tobytes()
        self._mask.write(last_bits + bytes(-len(last_bits) % 8))
        if not self._has_gaps:
            self._gaps.truncate(0)
        checks = self._out.finish(self._tables)
        counts = (self._file.size, self.tokens, self.documents)
        return Segment(self._file.checksum(), *counts, self._has_mask, self._has_gaps, *checks)

    def close(self) -> None:
        self._out.close()
        for table in self._tables:
            table.close()

    def _write_frames(self, data: memoryview) -> None:
        block = BLOCK_TOKENS * self._dtype.itemsize
        for start in range(0, len(data), block):
            assert self._compressor is not None
            self._write(self._compressor.compress(data[start : start + block]))
            self._mark_frame_bound()

    def _mark_frame_bound(self) -> None:
        self._frame_bounds.write(struct.pack("<q", self._file.size))

    def _write(self, data: bytes | memoryview) -> None:
        self._out.write(data)
        if not self._is_part and self._file.size >= self._released + _BYTES_BETWEEN_RELEASES:
            self._released = self._file.size
            _release_pages(self._file.file)


def _release_pages(file: BinaryIO) -> None:
    """Start writing a file to the disk, and let the system reuse the pages that are there already.

    Output larger than memory then pushes nothing else out, and used pages are quicker to fill.
    """
    if sys.platform == "linux":
        with suppress(io.UnsupportedOperation):  # an upload has no pages
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
