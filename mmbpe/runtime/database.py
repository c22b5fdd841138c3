"""LMDB for one process at a time, behind the caller's own lock file.

LMDB's locks fail on network file systems, so they are off. The map is never written through,
so a full disk is an error and not a SIGBUS.
"""

import errno
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Self, TypeVar

import lmdb
import psutil

from mmbpe.errors import Error
from mmbpe.runtime.files import DISK_FULL, PARTIAL_SUFFIX, disk_full, explained_os_errors
from mmbpe.runtime.integrity import Format
from mmbpe.runtime.pool.forks import not_inherited
from mmbpe.runtime.sizes import MIB

Value = TypeVar("Value")

_HEADROOM = 64 * MIB
# Pages read through the map count as this process's memory until the file is mapped anew.
_MOST_MAPPED_BYTES = 8 * MIB
_ACCESSES_PER_MEASUREMENT = 4
# A transaction's pages stay in memory until it commits.
_MOST_HELD_BYTES = 4 * MIB
_BYTES_HELD_PER_PUT = 4 << 10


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

    def after_access(self) -> int:
        self._accesses += 1
        if self._accesses % _ACCESSES_PER_MEASUREMENT == 0:
            before, self._resident = self._resident, self._process.memory_info().rss
            self._bytes += max(self._resident - before, 0)
        return self._bytes


class Database:
    """An ordered map from short byte strings to byte strings, in the one file `path`."""

    def __init__(self, path: Path, kind: Format, *, writable: bool = False) -> None:
        """A writable database is created if need be. `kind` words the error for a damaged one."""
        self.path, self._kind, self._writable = path, kind, writable
        self._growth = _Growth()
        if writable and not path.exists():
            draft = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
            with self._explained():
                draft.unlink(missing_ok=True)
                lmdb.open(
                    os.fsencode(draft), subdir=False, lock=False, mode=0o666, lib_version=0
                ).close()
                draft.replace(path)
        self._open()
        not_inherited.add(self)  # a process may open a database only once

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self.close()

    def close(self) -> None:
        self._environment.close()

    def get(self, key: bytes) -> bytes | None:
        with self._explained(), self._environment.begin() as transaction:
            value = transaction.get(key)
        self._note_read()
        return value

    def items(self, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        """The entries under `prefix`, in order. The database may be written between two of them."""
        least = prefix
        while True:
            with self._explained(), self._environment.begin() as transaction:
                cursor = transaction.cursor()
                if not cursor.set_range(least) or not cursor.key().startswith(prefix):
                    return
                key, value = cursor.item()
            self._note_read()
            yield key, value
            least = key + b"\0"

    def write(self, change: Callable[[lmdb.Transaction], Value]) -> Value:
        """Commit all that `change` does, or nothing. It is called again if the map must grow."""
        with self._explained():
            while True:
                try:
                    with self._environment.begin(write=True) as transaction:
                        result = change(transaction)
                    break
                except lmdb.MapFullError:
                    self._environment.set_mapsize(self._environment.info()["map_size"] * 2)
        self._remap()
        return result

    def put_all(self, entries: Iterable[tuple[bytes, bytes]]) -> None:
        """Put any number of entries, in transactions that stay small in memory."""
        batch: list[tuple[bytes, bytes]] = []
        held = 0
        for key, value in entries:
            batch.append((key, value))
            held += len(value) + _BYTES_HELD_PER_PUT
            if held >= _MOST_HELD_BYTES:
                self._drain(batch)
                held = 0
        self._drain(batch)

    def _drain(self, batch: list[tuple[bytes, bytes]]) -> None:
        while batch:
            del batch[: self.write(partial(self._put_some, batch))]

    def _put_some(self, batch: list[tuple[bytes, bytes]], transaction: lmdb.Transaction) -> int:
        """Returns how many. The file cannot be mapped anew until the transaction ends."""
        for done, entry in enumerate(batch, 1):
            transaction.put(*entry)
            if self._growth.after_access() > _MOST_MAPPED_BYTES + _MOST_HELD_BYTES:
                return done
        return len(batch)

    def _open(self) -> None:
        with self._explained():
            size = self.path.stat().st_size
            if size == 0:
                raise self._kind.damaged(self.path, "it is empty")
            self._environment = lmdb.open(
                os.fsencode(self.path),
                subdir=False,
                lock=False,
                readonly=not self._writable,
                readahead=False,
                map_size=_HEADROOM,  # LMDB raises it to what is in use
                mode=0o666,
            )
            # The two header pages say how long the file was. Reading past its end is a SIGBUS.
            pages = self._environment.info()["last_pgno"] + 1
            used = pages * self._environment.stat()["psize"]
            if size < used:
                self.close()
                raise self._kind.damaged(self.path, "it is cut short")
            if self._writable:  # not from the file's size, which on Windows is the map's
                self._environment.set_mapsize(used + used // 4 + _HEADROOM)

    def _note_read(self) -> None:
        if self._growth.after_access() > _MOST_MAPPED_BYTES:
            self._remap()

    def _remap(self) -> None:
        with self._explained():
            self._environment.set_mapsize(self._environment.info()["map_size"])
        self._growth.restart()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with explained_os_errors(self.path):
                yield
        except (
            lmdb.CorruptedError,
            lmdb.InvalidError,
            lmdb.PageNotFoundError,
            lmdb.VersionMismatchError,
        ) as error:
            raise self._kind.damaged(self.path, "LMDB cannot read it") from error
        except lmdb.Error as error:
            # LMDB reports a short write, which is how a disk fills, as an input/output error.
            if isinstance(error, lmdb.DiskError) or error.code in (errno.EIO, *DISK_FULL):
                raise disk_full(self.path) from error
            raise Error(f"{self.path}: {error}. Check the path and its permissions.") from error
