"""LMDB for one process at a time, behind the caller's own lock file.

LMDB's locks fail on network file systems, so they are off. The map is never written through,
so a full disk is an error and not a SIGBUS. LMDB trusts every byte of its file, so one that may be
damaged is first copied by `salvage`.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self, TypeAlias

import lmdb
import psutil

from mmbpe.errors import Error
from mmbpe.jobs.lmdb_files import close_written, is_disk_full, used_bytes
from mmbpe.runtime.files import disk_full, explained_os_errors
from mmbpe.runtime.integrity import StoredFormat
from mmbpe.runtime.pool.forks import not_inherited
from mmbpe.runtime.sizes import MIB

Row: TypeAlias = tuple[bytes, bytes | None]  # a key with its value, or with None to delete it
Change: TypeAlias = Sequence[Row]

_HEADROOM = 64 * MIB
# Pages read through the map count as this process's memory until the file is mapped anew, and so
# do a transaction's until it commits.
_MOST_GROWTH = 12 * MIB
_ACCESSES_PER_MEASUREMENT = 8
_BYTES_WRITTEN_AT_ONCE = 2 * MIB
_UNREADABLE = (
    lmdb.CorruptedError,
    lmdb.InvalidError,
    lmdb.PageNotFoundError,
    lmdb.VersionMismatchError,
)


class _Growth:
    """The sum of the rises of this process's resident memory.

    It has to be measured: for one byte that is read, the system may map a page or two megabytes.
    """

    def __init__(self) -> None:
        self._process = psutil.Process()
        self.restart()

    def restart(self) -> None:
        self._resident: int = self._process.memory_info().rss
        self._accesses = self._bytes = 0

    def is_too_much(self) -> bool:
        """Ask after each access."""
        self._accesses += 1
        if self._accesses % _ACCESSES_PER_MEASUREMENT == 0:
            before, self._resident = self._resident, self._process.memory_info().rss
            self._bytes += max(self._resident - before, 0)
        return self._bytes > _MOST_GROWTH


class Database:
    """An ordered map from short byte strings to byte strings, in the one file `path`."""

    def __init__(self, path: Path, kind: StoredFormat, *, writable: bool = False) -> None:
        """A writable database is created if need be. `kind` words the error for a damaged one."""
        self.path, self._kind = path, kind
        self._growth = _Growth()
        self._is_written = False
        with explained_os_errors(path):
            if (not writable or path.exists()) and path.stat().st_size == 0:
                raise kind.damaged(path, "it is empty")
            try:
                self._open(writable)
            except lmdb.Error as error:
                raise self._explained(error) from error
        not_inherited.add(self)  # a process may open a database only once

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        """The rows that its header counts."""
        return int(self._environment.stat()["entries"])

    def close(self) -> None:
        if self._is_written:
            self._is_written = False
            with explained_os_errors(self.path):
                close_written(self._environment, self.path)
        else:
            self._environment.close()

    def get(self, key: bytes) -> bytes | None:
        try:
            with self._environment.begin() as transaction:
                value = transaction.get(key)
            if self._growth.is_too_much():
                self._remap()
        except lmdb.Error as error:
            raise self._explained(error) from error
        return value

    def items(self, prefix: bytes, after: bytes | None = None) -> Iterator[tuple[bytes, bytes]]:
        """The rows under `prefix`, in order. The database may be written between two of them."""
        least = prefix if after is None else after + b"\0"
        while True:
            try:
                with self._environment.begin() as transaction:
                    cursor = transaction.cursor()
                    key, value = cursor.item() if cursor.set_range(least) else (b"", b"")
                if self._growth.is_too_much():
                    self._remap()
            except lmdb.Error as error:
                raise self._explained(error) from error
            if not key or not key.startswith(prefix):
                return
            if key < least:
                raise self._kind.damaged(self.path, "its keys are out of order")
            yield key, value
            least = key + b"\0"

    def write(self, changes: Iterable[Change]) -> None:
        """Commit the changes in order, each of them whole, in transactions of bounded memory."""
        waiting: list[Change] = []
        size = 0
        for change in changes:
            waiting.append(change)
            size += sum(len(key) + len(value or b"") for key, value in change)
            if size >= _BYTES_WRITTEN_AT_ONCE:
                self._commit_all(waiting)
                size = 0
        self._commit_all(waiting)

    def _apply(self, transaction: lmdb.Transaction, rows: Iterable[Row]) -> None:
        for key, value in rows:
            if value is None:
                transaction.delete(key)
            else:
                transaction.put(key, value)

    def _commit_all(self, changes: list[Change]) -> None:
        while changes:
            try:
                del changes[: self._commit_some(changes)]
                self._remap()
            except lmdb.MapFullError:
                self._environment.set_mapsize(self._environment.info()["map_size"] * 2)
            except lmdb.Error as error:
                raise self._explained(error) from error

    def _commit_some(self, changes: list[Change]) -> int:
        """Returns how many. The file cannot be mapped anew until the transaction ends."""
        done = 0

        def rows() -> Iterator[Row]:
            nonlocal done
            for change in changes:
                yield from change
                done += 1
                if self._growth.is_too_much():
                    return

        with self._environment.begin(write=True) as transaction:
            self._apply(transaction, rows())
        return done

    def _open(self, writable: bool) -> None:
        self._environment = lmdb.open(
            os.fsencode(self.path),
            subdir=False,
            lock=False,
            readonly=not writable,
            readahead=False,
            map_size=_HEADROOM,  # LMDB raises it to what is in use
            mode=0o666,
            lib_version=0,
        )
        used = used_bytes(self._environment)
        if self.path.stat().st_size < used:  # reading past its end is a SIGBUS
            self.close()
            raise self._kind.damaged(self.path, "it is cut short")
        if writable:  # not from the file's size, which on Windows is the map's
            self._environment.set_mapsize(used + used // 4 + _HEADROOM)
            self._is_written = True

    def _remap(self) -> None:
        self._environment.set_mapsize(self._environment.info()["map_size"])
        self._growth.restart()

    def _explained(self, error: lmdb.Error) -> Error:
        if isinstance(error, _UNREADABLE):
            return self._kind.damaged(self.path, "LMDB cannot read it")
        if is_disk_full(error):
            return disk_full(self.path)
        return Error(f"{self.path}: {error}. Check the path and its permissions.")
