"""`words.lmdb`: the most frequent words, and the pages of all words. See docs/formats.md."""

import os
import struct
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any

import lmdb
import numpy as np

from mmbpe.errors import Error
from mmbpe.jobs.lmdb_files import close_written, is_disk_full
from mmbpe.runtime.files import attempt_path, disk_full, explained_os_errors
from mmbpe.runtime.integrity import Json, file_checksum
from mmbpe.runtime.sizes import MIB
from mmbpe.store.chunks import Frame, read_page
from mmbpe.store.layout import CHUNKS, DATABASE, STORE
from mmbpe.store.words import WordList, hash_of

# Minus the count, a serial number in the store's order, and the word or what stands for it.
Ranked = tuple[int, int, bytes]
_LONGEST_KEPT_WORD = 255  # a longer one is ranked by its place in a page
_PAGE, _RANK, _WORD = b"p", b"r", b"w"
_NUMBER = struct.Struct(">Q")
_PAGE_KEY = struct.Struct(">cQQ")  # the last hash, and the offset
_PAGE_VALUE = struct.Struct(">QQQ")  # the first hash, the size and the checksum; then the chunk
_PAGE_RECORD_BYTES = _PAGE_KEY.size + _PAGE_VALUE.size

# A process may open an LMDB file only once, and a fork must not inherit an open one.
_one_reader = threading.Lock()


class FrequentWords:
    """The `wanted` most frequent words of the pages that it is shown, in the store's order.

    Of equal counts, the first wins.
    """

    def __init__(self, wanted: int) -> None:
        self.wanted = wanted
        self._held: list[Ranked] = []
        self._floor = 0  # a later word has to beat this count
        self._serial = 0

    def candidates(self, page: WordList) -> list[tuple[int, int, bytes]]:
        """The row, count and bytes of each word of a page that may be among them."""
        rows = np.flatnonzero(page.counts > self._floor)
        if len(rows) > self.wanted:
            rows = np.sort(rows[np.argsort(-page.counts[rows], kind="stable")[: self.wanted]])
        columns = (rows, page.counts[rows], page.bounds[rows], page.bounds[rows + 1])
        return [
            (row, count, page.data[start:end])
            for row, count, start, end in zip(*(each.tolist() for each in columns), strict=True)
        ]

    def add(self, candidates: Iterable[tuple[int, bytes]]) -> None:
        for count, word in candidates:
            self._held.append((-count, self._serial, word))
            self._serial += 1
        if len(self._held) >= self.wanted + self.wanted // 2:
            self._floor = self.best()[-1][0]

    def best(self) -> list[tuple[int, bytes]]:
        """Counts and words, the most frequent first."""
        self._held.sort()
        del self._held[self.wanted :]
        return [(-count, word) for count, _, word in self._held]


def merged_rankings(
    rankings: list[tuple[list[tuple[int, bytes]], bool]], wanted: int
) -> list[tuple[int, bytes]]:
    """The beginning of the ranking of all chunks, from each one's, and whether that is whole.

    It ends where a partial ranking does, since the word that this left out might come next.
    """
    marked = [
        (count, word, not is_whole and place == len(best))
        for best, is_whole in rankings
        for place, (count, word) in enumerate(best, 1)
    ]
    marked.sort(key=itemgetter(0), reverse=True)  # of equal counts, the first stays first
    ranking = []
    for count, word, is_last in marked[:wanted]:
        ranking.append((count, word))
        if is_last:
            break
    return ranking


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_one_reader.acquire,
        after_in_parent=_one_reader.release,
        after_in_child=_one_reader.release,
    )


@dataclass
class ChunkIndex:
    """One chunk's share of the index, gathered as its pages are written."""

    frequent: FrequentWords  # by their keys in the database
    words: int = 0
    pages: bytearray = field(default_factory=bytearray)  # the key and value of each, end to end

    def add(self, page: WordList, frame: Frame) -> None:
        first, last = page.word(0), page.word(len(page.counts) - 1)
        key = _PAGE_KEY.pack(_PAGE, hash_of(last), frame.offset)
        self.pages += key + _PAGE_VALUE.pack(hash_of(first), frame.size, frame.checksum)
        self.words += len(page.counts)
        self.frequent.add(
            (count, _WORD + word if len(word) <= _LONGEST_KEPT_WORD else key + _NUMBER.pack(row))
            for row, count, word in self.frequent.candidates(page)
        )


def write_index(chunks: dict[str, ChunkIndex], wanted: int, scratch: Path) -> tuple[Path, Json]:
    """Draft the database of these chunks, by name and in order. Returns it and its record."""
    rankings = [
        (each.frequent.best(), each.words <= each.frequent.wanted) for each in chunks.values()
    ]
    ranking = merged_rankings(rankings, wanted)

    def entries() -> Iterator[tuple[bytes, bytes]]:
        for name, chunk in chunks.items():
            for start in range(0, len(chunk.pages), _PAGE_RECORD_BYTES):
                record = bytes(chunk.pages[start : start + _PAGE_RECORD_BYTES])
                yield record[: _PAGE_KEY.size], record[_PAGE_KEY.size :] + name.encode()
        for rank, (count, key) in enumerate(ranking):
            yield _RANK + _NUMBER.pack(rank), _NUMBER.pack(count) + key
        yield from sorted((key, _NUMBER.pack(count)) for count, key in ranking if key[:1] == _WORD)

    path = attempt_path(scratch, ".lmdb")
    room = sum(4 * len(chunk.pages) for chunk in chunks.values())
    room += sum(4 * (len(key) + 32) for _, key in ranking)
    with _opened(path, map_size=(room // MIB + 2) * MIB, mode=0o666, lib_version=0) as database:
        with database.begin(write=True) as transaction:  # which syncs as it commits
            offered, added = transaction.cursor().putmulti(entries(), append=True)
        assert added == offered, "the keys are in order"
        close_written(database, path)
    return path, {"size": path.stat().st_size, "checksum": file_checksum(path)}


def indexed_count(folder: Path, index: Json, word: bytes) -> int:
    """How often a word stands in a store. `index` is the manifest's record of the database."""
    word_hash = hash_of(word)
    frames = []
    with _reading(folder, index) as transaction:
        if len(word) <= _LONGEST_KEPT_WORD and (count := transaction.get(_WORD + word)):
            return int.from_bytes(count)
        cursor = transaction.cursor()
        if cursor.set_range(_PAGE_KEY.pack(_PAGE, word_hash, 0)):
            for key, value in cursor:  # words with one hash may lie on both sides of a page's end
                if key[:1] != _PAGE or _PAGE_VALUE.unpack_from(value)[0] > word_hash:
                    break
                frames.append(_frame_of(folder, bytes(key), bytes(value)))
    return sum(read_page(*frame).count_of(word) for frame in frames)


def indexed_ranking(folder: Path, index: Json, wanted: int) -> list[tuple[int, bytes]] | None:
    """The counts and bytes of the `wanted` most frequent words. None if it keeps fewer."""
    with _reading(folder, index) as transaction:
        if transaction.get(_RANK + _NUMBER.pack(wanted - 1)) is None:
            return None
        cursor = transaction.cursor()
        cursor.set_key(_RANK + _NUMBER.pack(0))
        ranking = []
        for _, (_, value) in zip(range(wanted), cursor, strict=False):
            count, key = int.from_bytes(value[: _NUMBER.size]), bytes(value[_NUMBER.size :])
            word = key[1:]
            if key[:1] == _PAGE:
                key, row = key[: _PAGE_KEY.size], int.from_bytes(key[_PAGE_KEY.size :])
                place = bytes(transaction.get(key, b""))
                word = read_page(*_frame_of(folder, key, place)).word(row)
            ranking.append((count, word))
        return ranking


def _frame_of(folder: Path, key: bytes, value: bytes) -> tuple[Path, Frame]:
    _, size, checksum = _PAGE_VALUE.unpack_from(value)
    name = value[_PAGE_VALUE.size :].decode()
    return folder / CHUNKS / name, Frame(_PAGE_KEY.unpack(key)[2], size, checksum)


@contextmanager
def _reading(folder: Path, index: Json) -> Iterator[lmdb.Transaction]:
    """LMDB trusts its file, and dies of a signal on a bad one. So every use checks it first."""
    path = folder / DATABASE
    with explained_os_errors(path):
        STORE.check_file(path, index["size"], index["checksum"])
    with (
        _one_reader,
        _opened(path, readonly=True, readahead=False, map_size=index["size"]) as database,
        database.begin() as transaction,
    ):
        yield transaction


@contextmanager
def _opened(path: Path, **options: Any) -> Iterator[lmdb.Environment]:
    """LMDB's locks are off: the file never changes, and they fail on network file systems."""
    try:
        with (
            explained_os_errors(path),
            lmdb.open(os.fsencode(path), subdir=False, lock=False, **options) as database,
        ):
            yield database
    except lmdb.Error as error:
        if is_disk_full(error) and not options.get("readonly"):
            raise disk_full(path) from error
        raise Error(f"{path}: {error}. Check the path and its permissions.") from error
