"""Segments: the immutable files that hold ids, and how one is written.

A segment is its ids, zeros up to a multiple of 8 bytes, then for each document that ends in it the
int64 position just past its last token. In a compressed segment the ids are zstd frames of
`BLOCK_TOKENS` each, and the frames' int64 byte bounds stand before the document ends.
"""

import struct
import tempfile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from mmbpe.cache.cache_layout import FORMAT, SEGMENT_SUFFIX
from mmbpe.runtime.arrays import Integers
from mmbpe.runtime.files import release_pages
from mmbpe.runtime.integrity import Hasher
from mmbpe.runtime.sizes import MIB

BLOCK_TOKENS = 1 << 14
OFFSET = np.dtype("<i8")
_ZSTD_LEVEL = 1
_BYTES_BETWEEN_RELEASES = 2 * MIB


class Segment(NamedTuple):
    checksum: str
    size: int
    tokens: int
    documents: int

    def path_in(self, folder: Path) -> Path:
        return folder / (self.checksum + SEGMENT_SUFFIX)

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
    def is_empty(self) -> bool:
        return not (self.tokens or self.documents)

    @property
    def start(self) -> tuple[Segment, int, int]:
        return self.segment, self.token_start, self.document_start

    @property
    def stop(self) -> tuple[Segment, int, int]:
        return self.segment, self.token_stop, self.document_stop


class SegmentWriter:
    """Streams a segment into `file`, hashing it on the way. Its tables wait in `scratch`."""

    def __init__(self, file: BinaryIO, scratch: Path, dtype: np.dtype[Any], compress: bool) -> None:
        self.tokens = self.documents = 0
        self._file, self._dtype = file, dtype
        self._hasher, self._size = Hasher(), 0
        self._released = 0
        self._frame_bounds, self._ends = (
            tempfile.SpooledTemporaryFile(MIB // 2, dir=str(scratch))  # noqa: SIM115
            for _ in range(2)
        )
        self._open_block = b""
        self._compressor = None
        if compress:
            import zstandard

            self._compressor = zstandard.ZstdCompressor(_ZSTD_LEVEL, write_checksum=True)
            self._mark_frame_bound()

    def append(self, ids: Integers, ends: Integers) -> None:
        """Add ids, and the positions among them at which documents end."""
        self._ends.write((ends.astype(OFFSET) + self.tokens).data)
        self.tokens += len(ids)
        self.documents += len(ends)
        data = ids.astype(self._dtype).view(np.uint8).data
        if self._compressor is None:
            self._write(data)
        else:
            pending = memoryview(self._open_block + data)
            whole = len(pending) - len(pending) % (BLOCK_TOKENS * self._dtype.itemsize)
            self._write_frames(pending[:whole])
            self._open_block = bytes(pending[whole:])

    def finish(self) -> Segment:
        self._write_frames(memoryview(self._open_block))
        self._write(bytes(-self._size % OFFSET.itemsize))
        for table in (self._frame_bounds, self._ends):
            table.seek(0)
            while data := table.read(MIB):
                self._write(data)
        return Segment(self._hasher.hexdigest(), self._size, self.tokens, self.documents)

    def close(self) -> None:
        self._frame_bounds.close()
        self._ends.close()

    def _write_frames(self, data: memoryview) -> None:
        block = BLOCK_TOKENS * self._dtype.itemsize
        for start in range(0, len(data), block):
            assert self._compressor is not None
            self._write(self._compressor.compress(data[start : start + block]))
            self._mark_frame_bound()

    def _mark_frame_bound(self) -> None:
        self._frame_bounds.write(struct.pack("<q", self._size))

    def _write(self, data: bytes | memoryview) -> None:
        self._hasher.update(data)
        self._file.write(data)
        self._size += len(data)
        if self._size >= self._released + _BYTES_BETWEEN_RELEASES:
            self._released = self._size
            release_pages(self._file)
