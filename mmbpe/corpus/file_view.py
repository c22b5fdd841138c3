"""The plumbing of a file object that stands for other bytes."""

import io


class FileView(io.RawIOBase):
    """A file of `size` bytes for a library to seek in. A subclass reads at `_position`."""

    def __init__(self, size: int, position: int = 0) -> None:
        self._size, self._position = size, position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position
