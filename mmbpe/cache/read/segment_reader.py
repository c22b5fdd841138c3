"""Random access to a segment.

Reads are positioned, not mapped: a file cut short is an error and not a SIGBUS, the ids do not
count as the process's memory, and threads and forked children can share a descriptor.
"""

import os
import struct
import sys
from bisect import bisect_left
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mmbpe.cache.cache_layout import FORMAT
from mmbpe.cache.segment import BLOCK_TOKENS, OFFSET, Segment
from mmbpe.runtime.arrays import Int64s
from mmbpe.runtime.files import explained_os_errors
from mmbpe.runtime.sizes import GIB

_MOST_OPEN_FILES = 24  # in the whole process, however many caches it reads
_ENDS_READ_AT_ONCE = 2048

if sys.platform == "win32":

    def _read_at(path: str, size: int, position: int) -> bytes:
        with open(path, "rb") as file:
            file.seek(position)
            return file.read(size)

else:

    def _read_at(path: str, size: int, position: int) -> bytes:
        file = _opened(path)  # a name keeps it open while another thread pushes it out
        return os.pread(file.descriptor, size, position)


class _OpenFile:
    descriptor = -1

    def __init__(self, path: str) -> None:
        self._close = os.close  # the module may be gone when the interpreter ends
        self.descriptor = os.open(path, os.O_RDONLY)

    def __del__(self) -> None:
        if self.descriptor >= 0:
            self._close(self.descriptor)


_opened = lru_cache(_MOST_OPEN_FILES)(_OpenFile)


def close_segments() -> None:
    """Let go of every open segment. Whoever still reads one opens it again."""
    _opened.cache_clear()


class SegmentReader:
    def __init__(self, segment: Segment, folder: Path, id_size: int) -> None:
        self._segment, self._id_size = segment, id_size
        self._path = str(segment.path_in(folder))
        self._ends_at = segment.ends_at

    def ids(self, start: int, count: int) -> bytes:
        return self._read(start * self._id_size, count * self._id_size)

    def ends(self, start: int, stop: int) -> Int64s:
        """Where the documents from `start` up to `stop` end."""
        data = self._read(self._ends_at + start * OFFSET.itemsize, (stop - start) * OFFSET.itemsize)
        return np.frombuffer(data, OFFSET)

    def end(self, document: int) -> int:
        data = self._read(self._ends_at + document * OFFSET.itemsize, OFFSET.itemsize)
        return int.from_bytes(data, "little")

    def span(self, document: int) -> tuple[int, int]:
        """Where a document other than the first begins and ends."""
        position = self._ends_at + (document - 1) * OFFSET.itemsize
        return struct.unpack("<2q", self._read(position, 2 * OFFSET.itemsize))

    def gaps(self, start: int, stop: int) -> Int64s:
        """How many records of its piece were left out before each of these documents."""
        if not self._segment.has_gaps:
            return np.zeros(stop - start, OFFSET)
        position = self._segment.gaps_at + start * OFFSET.itemsize
        return np.frombuffer(self._read(position, (stop - start) * OFFSET.itemsize), OFFSET)

    def mask(self, start: int, count: int) -> NDArray[np.bool_]:
        """Which of these tokens are learned. With no mask, all are."""
        if not self._segment.has_mask or not count:
            return np.ones(count, bool)
        first, skipped = divmod(start, 8)
        data = self._read(self._segment.mask_at + first, (skipped + count + 7) // 8)
        bits = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")
        return bits[skipped : skipped + count].view(bool)

    def ends_between(self, low: int, high: int) -> Int64s:
        """The document ends `end` with `low < end <= high`."""
        documents = self._segment.documents
        pages = range(_ENDS_READ_AT_ONCE - 1, documents, _ENDS_READ_AT_ONCE)
        first_page = bisect_left(pages, low + 1, key=self.end)
        found = [np.empty(0, OFFSET)]
        for start in range(first_page * _ENDS_READ_AT_ONCE, documents, _ENDS_READ_AT_ONCE):
            ends = self.ends(start, min(start + _ENDS_READ_AT_ONCE, documents))
            first, last = ends.searchsorted((low, high), "right")
            found.append(ends[first:last])
            if last < len(ends):
                break
        return np.concatenate(found)

    def _read(self, position: int, size: int) -> bytes:
        try:
            data = _read_at(self._path, size if size < GIB else GIB, position)
        except FileNotFoundError:
            raise FORMAT.damaged(Path(self._path), "the file is missing, perhaps pruned") from None
        except OSError:
            with explained_os_errors(self._path):
                raise
        if len(data) == size:
            return data
        if not data:
            raise FORMAT.damaged(Path(self._path), "it is cut short")
        return data + self._read(position + len(data), size - len(data))


class CompressedSegmentReader(SegmentReader):
    def ids(self, start: int, count: int) -> bytes:
        first, skipped = divmod(start, BLOCK_TOKENS)
        blocks = range(first, (start + count - 1) // BLOCK_TOKENS + 1)
        data = b"".join([_recent_block(self, block) for block in blocks])
        return data[skipped * self._id_size : (skipped + count) * self._id_size]

    def block(self, number: int) -> bytes:
        import zstandard

        blocks = -(-self._segment.tokens // BLOCK_TOKENS)
        bounds_at = self._segment.mask_at - (blocks + 1 - number) * OFFSET.itemsize
        start, stop = struct.unpack("<2q", self._read(bounds_at, 2 * OFFSET.itemsize))
        size = min(BLOCK_TOKENS, self._segment.tokens - number * BLOCK_TOKENS) * self._id_size
        try:
            if 0 <= start < stop <= self._ends_at:
                frame = self._read(start, stop - start)
                if zstandard.frame_content_size(frame) == size:
                    return zstandard.decompress(frame)
        except zstandard.ZstdError:
            pass
        raise FORMAT.damaged(Path(self._path), f"block {number} does not decompress")


# Short documents read in order lie in the same block.
_recent_block = lru_cache(16)(CompressedSegmentReader.block)
