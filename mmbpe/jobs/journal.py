"""The journal: for each piece that is done, its digest and its place in a task's output.

A piece's entry counts only while its task has a row. That row is committed last, so a job that is
stopped anywhere has done a task whole or not at all. docs/formats.md lists the keys.
"""

import os
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_64_digest

from mmbpe.corpus.piece import Piece
from mmbpe.corpus.recipe import Recipe, recipe_json
from mmbpe.corpus.sources.source import Source
from mmbpe.jobs import JOURNAL
from mmbpe.jobs.database import (
    Change,
    CheckedRows,
    Row,
    copy_of,
    packed,
    recover,
    seal_of,
    write_seal,
)
from mmbpe.runtime.files import delete
from mmbpe.runtime.integrity import Damaged, Json, StoredFormat, checksum

_PIECE, _CONTENT, _HASHED, _TASK, _NOTE, _UNINDEXED = b"p", b"c", b"h", b"t", b"n", b"u"
_LOCATION_BYTES = 300  # of a key, so that a folder's rows lie together; a hash stands for the rest
_TASKS_REMEMBERED = 4096


class Entry(NamedTuple):
    """A piece that is done."""

    location: str
    source_size: int
    version: list[int | str]
    inode: int
    start: int
    end: int
    recipe: str  # its checksum
    position: int  # among the pieces taken from its source
    is_last: bool
    digest: str
    task: str
    result: Any  # what the job wants to know of it

    @classmethod
    def of(cls, piece: Piece, digest: str, task: str, result: Any) -> "Entry":
        source = piece.source
        about_source = (source.location, source.size, list(source.version), source.inode)
        place = (piece.start, piece.end, recipe_checksum(piece.recipe))
        return cls(*about_source, *place, piece.index, piece.is_last, digest, task, result)

    def moved_to(self, source: Source) -> "Entry":
        return self._replace(
            location=source.location, version=list(source.version), inode=source.inode
        )

    @property
    def key(self) -> bytes:
        return _piece_key(self.location, self.start, self.end, self.recipe)

    @property
    def content_key(self) -> bytes:
        content = _content_key(self.end - self.start, self.recipe, self.digest, self.inode)
        return content + xxh3_64_digest(self.key)

    def content_row(self) -> Row:
        return packed(self.content_key, self.key.decode("latin-1"))


def rows_of(entries: list[Entry]) -> list[Change]:
    """What to commit for some entries.

    Rows by content lie scattered and cost more than all else. So only the need for them is noted,
    for a job that looks for duplicates, which many journals never meet.
    """
    rows = [packed(entry.key, entry) for entry in entries]
    unindexed = packed(_UNINDEXED + os.urandom(8), [key.decode("latin-1") for key, _ in rows])
    return [[row] for row in (*rows, unindexed)]


class Output(NamedTuple):
    """The immutable file that a task wrote."""

    task: str
    checksum: str
    size: int
    facts: Json  # what the job wants to know of it


class Journal:
    """Every call but `in_use` belongs inside `opened`."""

    def __init__(
        self,
        folder: Path,
        kind: StoredFormat,
        lock: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """With a `lock`, several jobs may share it."""
        self.path, self._kind, self._lock = folder / JOURNAL, kind, lock
        self._open_rows: CheckedRows | None = None
        self._is_indexed = False
        self._outputs: dict[str, Output | None] = {}

    @property
    def files(self) -> tuple[Path, ...]:
        return self.path, seal_of(self.path), copy_of(self.path)

    @contextmanager
    def in_use(self, on_damage: Callable[[Damaged], None] | None = None) -> Iterator["Journal"]:
        """For the length of a job. With `on_damage`, a damaged journal is begun anew."""
        with self._lock():
            try:
                recover(self.path, self._kind)
            except Damaged as damage:
                if on_damage is None:
                    raise
                on_damage(damage)
                delete(self.path)
                recover(self.path, self._kind)
        # Ctrl-C can land while the lock is held, so after one the seal is left to the next job.
        try:
            yield self
        except Exception:
            self._seal()
            raise
        self._seal()

    def _seal(self) -> None:
        with self._lock():
            if self.path.exists():
                write_seal(self.path)

    @contextmanager
    def opened(self) -> Iterator[None]:
        if self._open_rows is not None:
            yield
            return
        with self._lock(), CheckedRows(self.path, self._kind, writable=True) as self._open_rows:
            try:
                yield
            finally:
                self._open_rows = None

    @property
    def _rows(self) -> CheckedRows:
        assert self._open_rows is not None, "the journal is not open"
        return self._open_rows

    def commit(self, tasks: Iterable[tuple[Output, Iterable[Change]]]) -> None:
        """Each task's output, with the `rows_of` its pieces."""
        self._write(
            change
            for output, entries in tasks
            for change in chain(entries, [[packed(_TASK + output.task.encode(), output)]])
        )

    def forget(self, task: str) -> None:
        self._write([[(_TASK + task.encode(), None)]])

    def move(self, moves: Iterable[list[tuple[Entry, Entry]]]) -> None:
        """For each source, replace entries by others."""
        self._write(
            [(key, None) for old, _ in move for key in (old.key, old.content_key)]
            + [row for _, new in move for row in (packed(new.key, new), new.content_row())]
            for move in moves
        )

    def record_digests(self, digests: Iterable[tuple[Piece, str]]) -> None:
        """Of pieces that were only hashed."""
        self._write(
            [packed(_HASHED + _key_of(piece), [piece.source.version, digest])]
            for piece, digest in digests
        )

    def write_note(self, name: str, record: object) -> None:
        self._write([[packed(_NOTE + name.encode(), record)]])

    def note(self, name: str) -> Any:
        return self._rows.record(_NOTE + name.encode())

    def output(self, task: str) -> Output | None:
        if task not in self._outputs:
            if len(self._outputs) == _TASKS_REMEMBERED:
                self._outputs.clear()
            record = self._rows.record(_TASK + task.encode())
            self._outputs[task] = record and Output(*record)
        return self._outputs[task]

    def outputs(self) -> Iterator[Output]:
        return (Output(*self._rows.unpacked(*row)) for row in self._rows.items(_TASK))

    def entries(self, location: str | None = None, after: Entry | None = None) -> Iterator[Entry]:
        """All of them by location, or those of one source."""
        prefix = _PIECE if location is None else _source_key(location)
        for row in self._rows.items(prefix, after and after.key):
            if self.output((entry := Entry(*self._rows.unpacked(*row))).task):
                yield entry

    def entry(self, piece: Piece) -> Entry | None:
        """Of this very piece, in this version of its source."""
        entry = self._entry_at(_key_of(piece))
        return entry if entry and entry.version == list(piece.source.version) else None

    def digest(self, piece: Piece) -> str | None:
        """If it is known without reading."""
        if piece.known_digest:
            return piece.known_digest
        if entry := self.entry(piece):
            return entry.digest
        version, digest = self._rows.record(_HASHED + _key_of(piece)) or (None, None)
        return digest if version == list(piece.source.version) else None

    def may_have_duplicate(self, piece: Piece) -> bool:
        """Whether a piece of this size and recipe was done. If not, it has no duplicate."""
        self._index_contents()
        shape = _content_key(piece.end - piece.start, recipe_checksum(piece.recipe))
        return any(self._rows.items(shape))

    def duplicates(
        self, piece: Piece, digest: str, *, inode: int | None = None, after: bytes | None = None
    ) -> Iterator[tuple[bytes, Entry]]:
        """The entries with this digest, each with a key to go on `after`."""
        self._index_contents()
        size, recipe = piece.end - piece.start, recipe_checksum(piece.recipe)
        for key, value in self._rows.items(_content_key(size, recipe, digest, inode), after):
            entry = self._entry_at(self._rows.unpacked(key, value).encode("latin-1"))
            if entry and entry.digest == digest:  # else its source has changed and was done again
                yield key, entry

    def _index_contents(self) -> None:
        def changes() -> Iterator[Change]:
            for key, value in self._rows.items(_UNINDEXED):
                keys = (name.encode("latin-1") for name in self._rows.unpacked(key, value))
                yield from ([entry.content_row()] for entry in map(self._entry_at, keys) if entry)
                yield [(key, None)]

        if not self._is_indexed and any(self._rows.items(_UNINDEXED)):
            self._write(changes())
        self._is_indexed = True

    def _entry_at(self, key: bytes) -> Entry | None:
        entry = (record := self._rows.record(key)) and Entry(*record)
        return entry if entry and self.output(entry.task) else None

    def _write(self, changes: Iterable[Change]) -> None:
        delete(seal_of(self.path))
        self._outputs.clear()
        self._rows.write(changes)


@lru_cache(maxsize=64)
def recipe_checksum(recipe: Recipe) -> str:
    return checksum(recipe_json(recipe))


def _key_of(piece: Piece) -> bytes:
    return _piece_key(piece.source.location, piece.start, piece.end, recipe_checksum(piece.recipe))


def _source_key(location: str) -> bytes:
    name = location.encode(errors="surrogatepass")
    rest = xxh3_64_digest(name).hex().encode() if len(name) > _LOCATION_BYTES else b""
    return _PIECE + name[:_LOCATION_BYTES] + rest + b"\0"


def _piece_key(location: str, start: int, end: int, recipe: str) -> bytes:
    return _source_key(location) + b"%x-%x %b" % (start, end, recipe[:16].encode())


def _content_key(size: int, recipe: str, digest: str = "", inode: int | None = None) -> bytes:
    """Any prefix of the arguments gives a prefix of the key."""
    number = b"" if inode is None else struct.pack(">Q", inode % (1 << 64))
    return (
        _CONTENT
        + xxh3_64_digest(b"%d %b" % (size, recipe.encode()))
        + bytes.fromhex(digest)
        + number
    )
