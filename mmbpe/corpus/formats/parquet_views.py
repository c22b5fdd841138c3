"""Views of a file that steer what pyarrow reads of it."""

import io
from typing import IO

from mmbpe.corpus.file_view import FileView


class WithGap(FileView):
    """`file` without the `gap` bytes that begin at `gap_start`, and with nothing from `end` on."""

    def __init__(self, file: IO[bytes], gap_start: int, gap: int, end: int) -> None:
        super().__init__(file.seek(0, io.SEEK_END))
        self._file, self._gap_start, self._gap, self._end = file, gap_start, gap, end - gap

    def read(self, size: int = -1) -> bytes:
        start = self._position
        self._position = max(start, self._end if size < 0 else min(start + size, self._end))
        middle = min(max(start, self._gap_start), self._position)
        self._file.seek(start)
        before = self._file.read(middle - start)
        self._file.seek(middle + self._gap)
        return before + self._file.read(self._position - middle)


class Stopped(Exception):
    """pyarrow got as far as reading."""


class Unreadable(WithGap):
    """Lets pyarrow check a row group's metadata, and stops it before it holds a page."""

    def read(self, size: int = -1) -> bytes:
        raise Stopped
