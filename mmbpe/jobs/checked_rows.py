"""A database in which no row can change, vanish or appear unnoticed.

A value is JSON after a checksum of the key and that JSON, and one row holds the sum of all the
checksums. A seal beside the file has its checksum as a job left it, which spares the next job from
salvaging it and reading every row.
"""

import json
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash
from lmdb import Transaction

from mmbpe.jobs.database import Database, Row
from mmbpe.jobs.salvage import salvage
from mmbpe.runtime.files import delete, explained_os_errors, move, sync_folder
from mmbpe.runtime.integrity import StoredFormat, file_checksum

_SUM = b"#"
_CHECKSUM_BYTES = 8
_MODULUS = 1 << 8 * _CHECKSUM_BYTES
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def packed(key: bytes, record: object) -> tuple[bytes, bytes]:
    text = _to_json(record).encode()
    return key, xxhash.xxh3_64_digest(key + text) + text


class CheckedRows(Database):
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


def make_sound(path: Path, kind: StoredFormat) -> None:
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
