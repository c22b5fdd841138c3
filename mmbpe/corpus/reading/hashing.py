"""Takes the checksum of a stretch of a source from the bytes that its reader reads anyway."""

import io
from typing import IO

from mmbpe.corpus.source import Source
from mmbpe.runtime.integrity import Hasher


class RangeHasher:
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


class HashedFile(io.RawIOBase):
    """`file` for a library that seeks about in it, with each read shown to `hasher`."""

    def __init__(self, file: IO[bytes], hasher: RangeHasher) -> None:
        self._file, self._hasher = file, hasher

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        position = self._file.tell()
        data = self._file.read(size)
        self._hasher.note(position, data)
        return data
