"""Stretches of one file of a cache.

Reads are positioned, not mapped: a file cut short is an error and not a SIGBUS, the ids do not
count as the process's memory, and threads can share a descriptor.
"""

import os
import sys
from functools import lru_cache
from pathlib import Path

from mmbpe.cache.layout import FORMAT
from mmbpe.runtime.files import explained_os_errors
from mmbpe.runtime.sizes import GIB

_MOST_OPEN_FILES = 24  # in the whole process, however many caches it reads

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


if sys.platform != "win32":  # a forked worker closes all descriptors, and reuses their numbers
    os.register_at_fork(after_in_child=close_segments)


class StoredFile:
    def __init__(self, path: Path) -> None:
        self.path, self._name = path, str(path)

    def read(self, position: int, size: int) -> bytes:
        try:
            data = _read_at(self._name, size if size < GIB else GIB, position)
        except FileNotFoundError:
            raise FORMAT.damaged(self.path, "the file is missing, perhaps pruned") from None
        except OSError:
            with explained_os_errors(self.path):
                raise
        if len(data) == size:
            return data
        if not data:
            raise FORMAT.damaged(self.path, "it is cut short")
        return data + self.read(position + len(data), size - len(data))
