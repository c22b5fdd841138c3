"""Checksums and format versions, the same for everything that mmbpe stores."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from os import stat_result
from pathlib import Path
from stat import S_ISREG
from typing import Any, BinaryIO, TypeAlias, TypeGuard

import xxhash

from mmbpe.errors import Error, printable
from mmbpe.runtime.files import atomic_write, explained_os_errors
from mmbpe.runtime.sizes import MIB

Json: TypeAlias = dict[str, Any]
Hasher = xxhash.xxh3_128

_ITEMS_AT_ONCE = 1000


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def canonical_json(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def json_checksum(value: object) -> str:
    """A checksum of what a JSON value says, whatever its layout and the order of its keys."""
    hasher = Hasher()
    for part in _canonical_parts(value):
        hasher.update(part)
    return hasher.hexdigest()


def _canonical_parts(value: object) -> Iterator[bytes]:
    """`canonical_json`, with the long lists of a record in parts: a manifest may take 30 MB."""
    if _is_long(value):
        for first in range(0, len(value), _ITEMS_AT_ONCE):
            items = canonical_json(value[first : first + _ITEMS_AT_ONCE])[1:-1]
            yield (b"," if first else b"[") + items
        yield b"]"
    elif isinstance(value, dict) and any(map(_is_long, value.values())):
        for place, key in enumerate(sorted(value)):
            yield (b"," if place else b"{") + canonical_json({key: 0})[1:-2]
            yield from _canonical_parts(value[key])
        yield b"}"
    else:
        yield canonical_json(value)


def _is_long(value: object) -> TypeGuard[list[object]]:
    return isinstance(value, list) and len(value) > _ITEMS_AT_ONCE


def file_checksum(path: Path) -> str:
    hasher = Hasher()
    with explained_os_errors(path), path.open("rb", buffering=0) as file:
        block = memoryview(bytearray(MIB // 4))
        while size := file.readinto(block):
            hasher.update(block[:size])
    return hasher.hexdigest()


class Damaged(Error):
    """A stored file is not as it was written."""

    @property
    def fault(self) -> str:
        """The message without its remedy, for where the job mends the file by itself."""
        return str(self.args[0])

    def __str__(self) -> str:
        return printable(" ".join(self.args))


@dataclass(frozen=True)
class StoredFormat:
    """A kind of thing that mmbpe stores, and the JSON record that describes one."""

    name: str
    version: int
    remedy: str  # what to do about a damaged one, as a sentence

    def damaged(self, path: Path, how: str = "its checksum does not match") -> Damaged:
        return Damaged(f"{path} is damaged: {how}.", self.remedy)

    def check_file(
        self, path: Path, size: int, expected_checksum: str | None = None
    ) -> stat_result:
        """Refuse a file that is missing, has another size or, if given, another checksum."""
        status = None
        with suppress(FileNotFoundError, NotADirectoryError):
            status = path.stat()
        if status is None or not S_ISREG(status.st_mode):
            raise self.damaged(path, "the file is missing")
        if (found := status.st_size) != size:
            raise self.damaged(path, f"it has {found:,} bytes and should have {size:,}")
        if expected_checksum is not None and file_checksum(path) != expected_checksum:
            raise self.damaged(path)
        return status

    def is_named_in(self, path: Path) -> bool:
        """Whether `path` is a record of this kind, if only its beginning is sound."""
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return f'"{self.name}"'.encode() in file.read(100)

    def record_of(self, fields: Json) -> Json:
        record = {"format": self.name, "format_version": self.version, **fields}
        return {**record, "checksum": json_checksum(record)}

    def dumps(self, fields: Json) -> bytes:
        return json.dumps(self.record_of(fields), indent=1).encode()

    def loads(self, data: bytes, path: Path, *, with_version: bool = False) -> Json:
        """The fields that `dumps` was given. `path` names the place in an error."""
        try:
            record = json.loads(data)
        except (ValueError, RecursionError):
            raise self.damaged(path, "it is not valid JSON") from None
        if not isinstance(record, dict) or record.get("format") != self.name:
            raise Error(f"{path} does not describe an {self.name}. Check the path.")
        # The version comes first: a later release may compute the checksum in another way.
        version = record.get("format_version")
        if isinstance(version, int) and version > self.version:
            raise Error(
                f"{path} has format version {version}, newer than this mmbpe reads "
                f"({self.version}). Upgrade mmbpe."
            )
        if record.pop("checksum", None) != json_checksum(record):
            raise self.damaged(path)
        del record["format"]
        if not with_version:
            del record["format_version"]
        return record

    def write(self, path: Path, fields: Json) -> None:
        """Hold the lock of the folder that this describes."""
        with atomic_write(path, alone=True) as file:
            file.write(self.dumps(fields))

    def read(self, path: Path, *, with_version: bool = False) -> Json:
        with explained_os_errors(path):
            return self.loads(path.read_bytes(), path, with_version=with_version)


def faults_of(checks: Iterable[Callable[[], object]]) -> list[Error]:
    """Run every check, and give the errors of those that fail."""
    faults = []
    for check in checks:
        try:
            check()
        except Error as fault:
            faults.append(fault)
    return faults


class OutputFile:
    """Takes the checksum of what is written, on the way."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.size = file, 0
        self._hasher = Hasher()

    def write(self, data: Any) -> None:
        self._hasher.update(data)
        self.size += self.file.write(data)

    def checksum(self) -> str:
        return self._hasher.hexdigest()
