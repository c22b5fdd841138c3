"""LMDB for one process at a time, behind the caller's own lock file.

LMDB's locks fail on network file systems, so they are off. The map is never written through,
so a full disk is an error and not a SIGBUS. LMDB trusts every byte of its file, so one that may be
damaged is first copied by `salvage`.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeAlias

import lmdb
import psutil
import xxhash
from lmdb import Transaction

from mmbpe.errors import Error
from mmbpe.jobs.lmdb_files import close_written, is_disk_full, used_bytes
from mmbpe.runtime.files import delete, disk_full, explained_os_errors, move, sync_folder
from mmbpe.runtime.integrity import StoredFormat, file_checksum
from mmbpe.runtime.pool.worker import not_inherited, python_command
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

_CANNOT_WRITE = 3
_SUM = b"#"
_CHECKSUM_BYTES = 8
_MODULUS = 1 << 8 * _CHECKSUM_BYTES
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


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


def salvage(path: Path, copy: Path, kind: StoredFormat) -> None:
    """Copy a database that may be damaged, in a process that may crash for it.

    One flipped bit can send LMDB outside its map. The copy is sound as a database, whatever its
    rows say, so the driver can read it and check them.
    """
    path.open("rb").close()  # a file that may not be read is not damaged
    delete(copy)
    done = subprocess.run(
        python_command("from mmbpe.jobs.database import copy_rows; copy_rows()"),
        input=b"\0".join(map(bytes, (path, copy))),
        capture_output=True,
    )
    if done.returncode:
        delete(copy)
    if done.returncode == _CANNOT_WRITE:
        raise Error(done.stdout.decode(errors="replace"))
    if done.returncode:
        raise kind.damaged(path, "LMDB cannot read all its rows")


def copy_rows() -> None:
    """The process's main. Whatever reading does to it, other than succeed, means damage."""
    path, copy = (Path(os.fsdecode(name)) for name in sys.stdin.buffer.read().split(b"\0"))
    kind = StoredFormat("database", 0, "")
    try:
        with Database(copy, kind, writable=True) as new, Database(path, kind) as old:
            new.write([row] for row in old.items(b""))
            sys.exit(len(new) != len(old))
    except Error as error:
        if str(copy) not in str(error):
            raise
        sys.stdout.buffer.write(str(error).encode(errors="replace"))
        sys.exit(_CANNOT_WRITE)


def packed(key: bytes, record: object) -> tuple[bytes, bytes]:
    text = _to_json(record).encode()
    return key, xxhash.xxh3_64_digest(key + text) + text


class CheckedRows(Database):
    """A database in which no row can change, vanish or appear unnoticed.

    A value is JSON after a checksum of the key and that JSON, and one row holds the sum of all the
    checksums. A seal beside the file has its checksum as a job left it, which spares the next job
    from salvaging it and reading every row.
    """

    def unpacked(self, key: bytes, value: bytes) -> Any:
        text = value[_CHECKSUM_BYTES:]
        if value[:_CHECKSUM_BYTES] != xxhash.xxh3_64_digest(key + text):
            raise self._kind.damaged(self.path, "a row fails its checksum")
        return json.loads(text.decode())

    def record(self, key: bytes) -> Any:
        return None if (value := self.get(key)) is None else self.unpacked(key, value)

    def adds_up(self) -> bool:
        total = -_number(self.get(_SUM))
        for key, value in self.items(b""):
            if key != _SUM:
                total += _number(value)
                if _number(value) != xxhash.xxh3_64_intdigest(key + value[_CHECKSUM_BYTES:]):
                    return False
        return total % _MODULUS == 0

    def _apply(self, transaction: Transaction, rows: Iterable[Row]) -> None:
        total = _number(transaction.get(_SUM))
        for key, value in rows:
            old = transaction.pop(key) if value is None else transaction.replace(key, value)
            total += _number(value) - (_number(old) if old else 0)
        transaction.put(_SUM, (total % _MODULUS).to_bytes(_CHECKSUM_BYTES))


def _number(value: bytes | memoryview | None) -> int:
    return int.from_bytes(value[:_CHECKSUM_BYTES]) if value else 0


def seal_of(path: Path) -> Path:
    return path.with_suffix(".seal")


def copy_of(path: Path) -> Path:
    return path.with_suffix(".copy")


def is_sealed(path: Path) -> bool:
    seal = seal_of(path)
    return seal.is_file() and seal.read_bytes() == file_checksum(path).encode()


def write_seal(path: Path) -> None:
    """A seal that is lost or half written costs the next job a salvage, and no more."""
    with suppress(OSError):
        seal_of(path).write_text(file_checksum(path), encoding="ascii")


def recover(path: Path, kind: StoredFormat) -> None:
    """Leave at `path` a file that is safe to open and holds all its rows, or raise `Damaged`."""
    copy = copy_of(path)
    with explained_os_errors(path):
        if not path.exists():
            delete(copy)
            Database(copy, kind, writable=True).close()
        elif is_sealed(path):
            return
        else:
            _copy_checked(path, copy, kind)
        move(copy, path)
        sync_folder(path.parent)


def verify_rows(path: Path, kind: StoredFormat) -> None:
    """Raise `Damaged` if the file is not as a job left it. Nothing beside it is written."""
    with explained_os_errors(path):
        if not path.is_file():
            raise kind.damaged(path, "the file is missing")
        if not seal_of(path).exists():  # its job was killed
            with tempfile.TemporaryDirectory(prefix="mmbpe-") as scratch:
                _copy_checked(path, Path(scratch, path.name), kind)
        elif not is_sealed(path):
            raise kind.damaged(path, f"its checksum is not that in {seal_of(path).name}")


def _copy_checked(path: Path, copy: Path, kind: StoredFormat) -> None:
    salvage(path, copy, kind)
    with CheckedRows(copy, kind) as rows:
        if rows.adds_up():
            return
    delete(copy)
    raise kind.damaged(path, "its rows fail their checksums")
