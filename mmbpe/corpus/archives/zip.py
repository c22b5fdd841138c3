"""A zip as a folder, and each of its members as a source."""

import io
import json
import lzma
import sqlite3
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import IO, Any, cast

from mmbpe.corpus.archives.zip_index import IndexEntry, entries_of
from mmbpe.corpus.file_view import FileView
from mmbpe.corpus.listing.folders import Folder, Listing, Reached, noted_listing
from mmbpe.corpus.listing.name_set import temporary_database
from mmbpe.corpus.reading.compression import BLOCK_BYTES, BlockFile, damaged
from mmbpe.corpus.source import Source
from mmbpe.errors import Error

_HEADER = struct.Struct("<4s22x2H")  # a mark, and the lengths of a name and an extra field
_USUAL_EXTRA = 48
_ENCRYPTED = 1
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)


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
            with io.BufferedReader(BlockFile(self._inflated(start))) as inflated:
                yield inflated

    def _inflated(self, skipped: int) -> Iterator[bytes]:
        """With its checksum checked."""
        entry, about = self.entry, zipfile.ZipInfo(self.entry.path)
        about.compress_type, about.CRC = entry.method, entry.crc
        about.compress_size, about.file_size = entry.stored, entry.size
        with self.archive.open(*self._extent) as file:
            self._after_header(file)
            try:
                inflating, size = zipfile.ZipExtFile(file, "r", about), 0
                while block := inflating.read(BLOCK_BYTES):
                    yield block[max(skipped - size, 0) :]
                    size += len(block)
                if size != entry.size:
                    raise EOFError
            except (zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError) as error:
                raise damaged(self.name, str(error) or "it ends too early") from None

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

    def fetch_ahead(self, start: int, end: int) -> bool:
        return (start, end) != (0, self.size) or self.archive.fetch_ahead(*self._extent)

    def for_a_glance(self) -> Source:
        return replace(self, archive=self.archive.for_a_glance())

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
        return self.entry.method == zipfile.ZIP_STORED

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

    def listing(self) -> AbstractContextManager[Listing]:
        rows = self.index.execute("SELECT entry, note FROM tree WHERE folder = ?", [self.inside])
        return noted_listing(((entry, json.loads(note)) for entry, note in rows), self._listed)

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
    try:  # of two members with one name, the later counts, as it does when they are unpacked
        index.executemany("REPLACE INTO tree VALUES (?, ?, ?)", _rows_of(entries_of(archive)))
    except (ValueError, struct.error) as error:
        raise damaged(archive.name, error) from None
    return _ZipFolder(archive, index, "", archive.name, f"{real}/")


def _rows_of(entries: Iterator[IndexEntry]) -> Iterator[tuple[str, str, str]]:
    latest = ""
    for entry in entries:
        path = entry.path.replace("\\", "/")
        parts = [part for part in path.split("/") if part not in ("", ".", "..")]
        if not parts or path.endswith("/") or stat.S_ISLNK(entry.mode):
            continue
        folder = ""
        for part in parts[:-1]:
            if not latest.startswith(f"{folder}{part}/"):
                yield folder, f"{part}/", "null"
            folder += f"{part}/"
        latest = folder
        yield folder, parts[-1], json.dumps(entry)
