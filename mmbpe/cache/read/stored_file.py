"""Stretches of one file of a cache, checked as they are read.

Reads are positioned, not mapped: a file cut short is an error and not a SIGBUS, the ids do not
count as the process's memory, and threads can share a descriptor.
"""

import os
import sys
from functools import lru_cache
from pathlib import Path

from isal.isal_zlib import crc32

from mmbpe.cache.checks import Checks
from mmbpe.cache.layout import FORMAT
from mmbpe.kernels.checked_reads import CheckedReader, Read
from mmbpe.runtime.files import explained_os_errors
from mmbpe.runtime.integrity import Damaged
from mmbpe.runtime.sizes import GIB

_MOST_OPEN_FILES = 24  # in the whole process, however many caches it reads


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

    def checked(self, size: int, checks: Checks) -> Read:
        """As `read`, for a file of this size. With no checks it is `read`."""
        if not checks.size:
            return self.read
        return CheckedReader(self.read, size, checks, crc32, self._damaged).read

    def _damaged(self, start: int, stop: int) -> Damaged:
        return FORMAT.damaged(self.path, f"its bytes {start:,} to {stop:,} are not as written")

    def read(self, position: int, size: int) -> bytes:
        try:
            if sys.platform == "win32":
                with open(self._name, "rb") as file:
                    file.seek(position)
                    data = file.read(size)
            else:
                file = _opened(self._name)  # a name keeps it open if another thread pushes it out
                data = os.pread(file.descriptor, size if size < GIB else GIB, position)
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
