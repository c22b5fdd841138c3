"""Stretches of one file of a cache, checked as they are read.

Reads are positioned, not mapped: a file cut short is an error and not a SIGBUS, the ids do not
count as the process's memory, and threads can share a descriptor.
"""

import os
import sys
from functools import lru_cache, partial
from pathlib import Path
from typing import cast

from isal.isal_zlib import crc32

from mmbpe.cache.checks import Checks
from mmbpe.cache.layout import FORMAT
from mmbpe.corpus.sources.remote.addresses import is_remote
from mmbpe.corpus.sources.remote.paths import RemotePath
from mmbpe.kernels.checked_reads import CHECKED_BYTES, CheckedReader, QuickReads, Read
from mmbpe.runtime.files import explained_os_errors
from mmbpe.runtime.integrity import Damaged
from mmbpe.runtime.sizes import GIB

_MOST_OPEN_FILES = 24  # in the whole process, however many caches it reads
_MOST_EDGES = 3 << 13  # about 30 MB in the whole process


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


def stored_file(path: Path) -> "StoredFile":
    return _RemoteFile(path) if is_remote(path) else StoredFile(path)


class StoredFile:
    def __init__(self, path: Path) -> None:
        self.path, self._name = path, str(path)

    def checked(self, size: int, checks: Checks) -> Read:
        """As `read`, for a file of this size. With no checks, none are made."""
        read: Read = self.read
        if sys.platform != "win32":
            read = QuickReads(_opened, self._name, os.pread, read).read
        return CheckedReader(read, size, checks, crc32, self._damaged).read if checks.size else read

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


# By reader and position, the first and last blocks of remote reads, which the next document shares.
_edges: dict[tuple[object, int], bytes] = {}


class _RemoteFile(StoredFile):
    """Checks show that it is the manifest's file. One with none stays at the version first seen."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._remote = cast(RemotePath, path)

    def checked(self, size: int, checks: Checks) -> Read:
        def unchecked(position: int, count: int) -> bytes:
            FORMAT.check_file(self.path, size)
            return self.read(position, count)

        def fresh() -> Read:
            fetch = partial(self._fetch, object(), size, range(checks.at, checks.at + checks.size))
            return CheckedReader(fetch, size, checks, crc32, self._damaged).read

        latest = fresh()

        def read(position: int, count: int) -> bytes:
            nonlocal latest
            try:
                return latest(position, count)
            except Damaged:  # perhaps on the way, and perhaps in what is kept of earlier reads
                latest = again = fresh()
            return again(position, count)

        return read if checks.size else unchecked

    def read(self, position: int, size: int) -> bytes:
        if len(data := b"".join(self._remote.chunks(position, position + size))) != size:
            raise FORMAT.damaged(self.path, "it is cut short")
        return data

    def _fetch(self, reader: object, size: int, table: range, position: int, count: int) -> bytes:
        stop, last = position + count, position + (count - 1) // CHECKED_BYTES * CHECKED_BYTES
        if position in table:  # whose pages the checked reader keeps
            return self._remote.read_any_version(size, position, stop)
        head = _edges.get((reader, position), b"")
        tail = _edges.get((reader, last), b"") if last > position else b""
        middle = self._remote.read_any_version(size, position + len(head), stop - len(tail))
        data = head + middle + tail
        if len(_edges) >= _MOST_EDGES:
            for key in [*_edges][: _MOST_EDGES // 4]:
                _edges.pop(key, None)
        for at in (position, last):
            _edges.pop((reader, at), None)  # the latest come last
            _edges[reader, at] = data[at - position : at - position + CHECKED_BYTES]
        return data

    def _damaged(self, start: int, stop: int) -> Damaged:
        return Damaged(
            f"{self.path} has changed or is damaged: its bytes {start:,} to {stop:,} are not as "
            "written.",
            "Delete it, and export the cache there again.",
        )
