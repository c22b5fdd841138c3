"""A zip as a folder, and each of its members as a source."""

import io
import json
import re
import sqlite3
import stat
import struct
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import IO, Any, NamedTuple, cast

from mmbpe.corpus.sources.decoding import BLOCK_BYTES, BlockFile, damaged, inflate_member
from mmbpe.corpus.sources.folders import Entries, Folder, Reached, noted_entries
from mmbpe.corpus.sources.name_set import temporary_database
from mmbpe.corpus.sources.source import FileView, Source
from mmbpe.errors import Error

_END = struct.Struct("<4s2H4x2L2x")  # mark, two disk numbers, the directory's size and offset
_END_64 = struct.Struct("<4s36x2Q")
_LOCATOR_BYTES = 20
_ENTRY = struct.Struct("<4s4x2H4x3L3H4x2L")
_LONGEST_COMMENT = 0xFFFF
_IN_EXTRA = 0xFFFFFFFF  # the true number is in the Zip64 field
_HEADER = struct.Struct("<4s22x2H")  # a mark, and the lengths of a name and an extra field
_USUAL_EXTRA = 48
_ENCRYPTED = 1
_STORED = 0
_METHODS = {_STORED: "", 8: "deflate", 12: "bzip2", 14: "lzma"}


class IndexEntry(NamedTuple):
    path: str
    offset: int  # of its own header
    method: int
    flags: int
    crc: int
    stored: int
    size: int
    mode: int  # as in `stat`, or 0


@dataclass(frozen=True, kw_only=True)
class ZipMember(Source):
    archive: Source
    entry: IndexEntry

    @contextmanager
    def open(self, start: int = 0, end: int | None = None) -> Iterator[IO[bytes]]:
        entry = self.entry
        if entry.flags & _ENCRYPTED or entry.method not in _METHODS:
            how = "encrypted" if entry.flags & _ENCRYPTED else f"packed by method {entry.method}"
            raise Error(f"{self.name} is {how}, which mmbpe does not read. Unpack the zip.")
        if self.can_seek and (start or end != self.size):
            with self.archive.open(entry.offset) as file:
                first = self._after_header(file)
            with self.archive.open(first + start, end and first + end) as file:
                yield cast(IO[bytes], _Slice(file, first, self.size))
        else:
            with io.BufferedReader(
                BlockFile(self._inflated(start, is_for_all=end is not None))
            ) as inflated:
                yield inflated

    def _inflated(self, skipped: int, *, is_for_all: bool) -> Iterator[bytes]:
        """With its checksum checked. `zipfile` would inflate a bzip2 or LZMA member whole."""
        entry, size, crc = self.entry, 0, 0
        with self.archive.open(entry.offset, self._extent[1] if is_for_all else None) as file:
            first = self._after_header(file)
            packed = cast(IO[bytes], _Slice(file, first, entry.stored))
            if entry.method == _STORED:
                blocks = iter(lambda: packed.read(BLOCK_BYTES), b"")
            else:
                blocks = inflate_member(packed, _METHODS[entry.method], self.name)
            while size < entry.size and (block := next(blocks, None)) is not None:
                block = block[: entry.size - size]
                crc, size = zlib.crc32(block, crc), size + len(block)
                if size == entry.size and crc != entry.crc:
                    raise damaged(self.name, "its checksum does not match")
                yield block[max(skipped - size + len(block), 0) :]
        if size != entry.size:
            raise damaged(self.name, "it ends too early")

    def _after_header(self, file: IO[bytes]) -> int:
        header = file.read(_HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(b"PK\3\4"):
            raise damaged(self.name, "it is not where the index says")
        return file.seek(sum(_HEADER.unpack(header)[1:]), io.SEEK_CUR)

    @property
    def _extent(self) -> tuple[int, int]:
        """In the archive, as far as the index tells."""
        header = _HEADER.size + len(self.entry.path.encode()) + _USUAL_EXTRA
        return self.entry.offset, self.entry.offset + header + self.entry.stored

    def prefetch(self, start: int, end: int) -> bool:
        return (start, end) != (0, self.size) or self.archive.prefetch(*self._extent)

    def require_unchanged(self) -> None:
        self.archive.require_unchanged()

    def replaces(self, location: str) -> bool:
        inside = self.location.removeprefix(self.archive.location)
        return location.endswith(inside) and self.archive.replaces(location.removesuffix(inside))

    def sample(self) -> bytes:
        return b"%d" % self.entry.crc

    @property
    def is_remote(self) -> bool:
        return self.archive.is_remote

    @property
    def can_seek(self) -> bool:
        return self.entry.method == _STORED

    @property
    def memory(self) -> int:
        return self.archive.memory


class _Slice(FileView):
    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        super().__init__(size, file.tell() - start)
        self._file, self._start = file, start

    def read(self, size: int = -1) -> bytes:
        left = max(self._size - self._position, 0)
        self._file.seek(self._start + self._position)
        data = self._file.read(left if size < 0 else min(size, left))
        self._position += len(data)
        return data


@dataclass
class _ZipFolder(Folder):
    archive: Source
    index: sqlite3.Connection
    inside: str  # empty, or ending with a slash
    name: str
    real: str

    def entries(self) -> AbstractContextManager[Entries]:
        rows = self.index.execute("SELECT entry, note FROM tree WHERE folder = ?", [self.inside])
        return noted_entries(((entry, json.loads(note)) for entry, note in rows), self._listed)

    def _listed(self, name: str, fields: list[Any] | None) -> Reached:
        path, inside, real = self.path_of(name), self.inside + name, self.real + name
        if fields is None:
            return replace(self, inside=inside, name=path.rstrip("/"), real=real), real
        entry, archive = IndexEntry(*fields), self.archive
        member = ZipMember(
            name=path,
            location=f"{archive.location}/{inside}",
            size=entry.size,
            version=(*archive.version, entry.crc),
            is_named=False,
            archive=archive,
            entry=entry,
        )
        return member, real


def folder_in(archive: Source, real: str) -> Folder:
    is_too_deep = isinstance(archive, ZipMember) and isinstance(archive.archive, ZipMember)
    if not archive.can_seek or is_too_deep:
        raise Error(
            f"{archive.name} can be read only from its start, and a zip's index is at its end. "
            "Download or unpack it."
        )
    index = temporary_database()
    index.execute("CREATE TABLE tree (folder, entry, note, PRIMARY KEY (folder, entry))")
    # Of two members with one name, the later counts, as it does when they are unpacked.
    index.executemany("REPLACE INTO tree VALUES (?, ?, ?)", _rows_of(files_in(archive)))
    return _ZipFolder(archive, index, "", archive.name, f"{real}/")


def files_in(archive: Source) -> Iterator[IndexEntry]:
    try:
        for entry in _entries_of(archive):
            if not entry.path.endswith("/") and not stat.S_ISLNK(entry.mode):
                yield entry
    except (ValueError, struct.error) as error:
        raise damaged(archive.name, error) from None


def _rows_of(entries: Iterator[IndexEntry]) -> Iterator[tuple[str, str, str]]:
    latest = ""
    for entry in entries:
        parts = [part for part in entry.path.split("/") if part not in ("", ".", "..")]
        if not parts:
            continue
        folder = ""
        for part in parts[:-1]:
            if not latest.startswith(f"{folder}{part}/"):
                yield folder, f"{part}/", "null"
            folder += f"{part}/"
        latest = folder
        yield folder, parts[-1], json.dumps(entry)


def _entries_of(source: Source) -> Iterator[IndexEntry]:
    """The index, which `zipfile` would hold whole."""
    start, end, shift = _directory_of(source)
    file = io.BufferedReader(BlockFile(source.blocks(start, end)))
    while header := file.read(_ENTRY.size):
        mark, flags, method, crc, stored, size, *lengths, attributes, offset = _ENTRY.unpack(header)
        if mark != b"PK\1\2":
            raise ValueError("its index makes no sense")
        name, extra, _comment = map(file.read, lengths)
        wide = _zip64_field(extra)
        size, stored, offset = (
            struct.unpack("<Q", wide.read(8))[0] if number == _IN_EXTRA else number
            for number in (size, stored, offset)
        )
        try:  # many programs write UTF-8 and do not say so
            path = name.decode().replace("\\", "/")
        except UnicodeDecodeError:  # in Shift JIS or GBK, a backslash may be half of a character
            path = re.sub(rb"(?<![\x80-\xff])\\", b"/", name).decode("cp437")
        yield IndexEntry(path, offset + shift, method, flags, crc, stored, size, attributes >> 16)


def _directory_of(source: Source) -> tuple[int, int, int]:
    """Where it begins and ends, and the bytes that were put before the archive."""
    tail_start = max(source.size - _LONGEST_COMMENT - _END.size - _LOCATOR_BYTES - _END_64.size, 0)
    tail = source.read(tail_start)
    if (at := tail.rfind(b"PK\5\6", 0, max(len(tail) - _END.size + 4, 0))) < 0:
        raise ValueError("it does not end as a zip does")
    _, disk, _, size, offset = _END.unpack_from(tail, at)
    if disk not in (0, 0xFFFF):
        raise ValueError("it is one part of a split zip")
    if tail[:at][-_LOCATOR_BYTES:].startswith(b"PK\6\7"):
        at -= _LOCATOR_BYTES + _END_64.size
        mark, size, offset = _END_64.unpack_from(tail, at)
        if mark != b"PK\6\6":
            raise ValueError("its index makes no sense")
    end = tail_start + at
    if size + offset > end:
        raise ValueError("its index makes no sense")
    return end - size, end, end - size - offset


def _zip64_field(extra: bytes) -> IO[bytes]:
    while len(extra) >= 4:
        kind, length = struct.unpack_from("<2H", extra)
        if kind == 1:
            return io.BytesIO(extra[4 : 4 + length])
        extra = extra[4 + length :]
    return io.BytesIO()
