"""Word counts in bulk: in memory, and in the spills where they wait until the store is sealed.

No Python object stands for one word.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import zstandard
from numpy.typing import NDArray

from mmbpe.kernels.word_counts import WordCounts, word_hashes
from mmbpe.runtime import progress
from mmbpe.runtime.arrays import Int32s, Int64s, bounds_of, view
from mmbpe.runtime.budget import table_memory
from mmbpe.runtime.files import Sink, attempt_path, explained_os_errors
from mmbpe.runtime.spill import PARTITION_BITS, PARTITIONS, append_run, read_blocks
from mmbpe.store.layout import STORE

HASH_BITS = 64
_WORDS_AT_A_TIME = 8192
_LEAST_WORDS_IN_BLOCK = 1 << 9
_WORD_COUNT = struct.Struct("<I")
# Spills last only until the store is sealed, so speed counts for more than size.
_LEVEL = -5


class WordList(NamedTuple):
    """Word k is `data[bounds[k]:bounds[k + 1]]`, and occurs `counts[k]` times."""

    data: bytes
    bounds: Int32s
    counts: Int64s

    @classmethod
    def from_table(cls, table: WordCounts, entries: Int32s) -> "WordList":
        data, bounds, counts = table.words(entries)
        return cls(data, view(bounds, np.int32), view(counts, np.int64))

    @property
    def lengths(self) -> Int32s:
        return self.bounds[1:] - self.bounds[:-1]

    @property
    def text_bytes(self) -> int:
        """The size of the text that these words stand for, which may be past 64 bits."""
        return sum(map(int.__mul__, self.counts.tolist(), self.lengths.tolist()))

    def between(self, first: int, last: int) -> "WordList":
        bounds = self.bounds[first : last + 1]
        return WordList(
            self.data[bounds[0] : bounds[-1]], bounds - bounds[0], self.counts[first:last]
        )

    def where(self, keep: NDArray[np.bool_]) -> "WordList":
        lengths = self.lengths
        data = np.frombuffer(self.data, np.uint8)[np.repeat(keep, lengths)]
        return WordList(data.tobytes(), bounds_of(lengths[keep], np.int32), self.counts[keep])

    def followed_by(self, other: "WordList") -> "WordList":
        return WordList(
            self.data + other.data,
            np.concatenate([self.bounds, other.bounds[1:] + len(self.data)]),
            np.concatenate([self.counts, other.counts]),
        )

    def word(self, row: int) -> bytes:
        return self.data[self.bounds[row] : self.bounds[row + 1]]

    def count_of(self, word: bytes) -> int:
        hashes = view(word_hashes(self.data, self.bounds), np.uint64)
        rows = np.flatnonzero(hashes == np.uint64(hash_of(word))).tolist()
        return sum(int(self.counts[row]) for row in rows if self.word(row) == word)

    def words(self) -> list[bytes]:
        return [self.data[start:end] for start, end in pairwise(self.bounds.tolist())]


NO_WORDS = WordList(b"", np.zeros(1, np.int32), np.zeros(0, np.int64))


def hash_of(word: bytes) -> int:
    return int(view(word_hashes(word, np.array([0, len(word)], np.int32)), np.uint64)[0])


class HashRange(NamedTuple):
    """The words whose hash begins with the `bits` bits `prefix`."""

    prefix: int
    bits: int

    def parts(self, bits: int) -> list["HashRange"]:
        """This range cut into ranges of `bits` bits, in order. Itself, if it is that fine."""
        more = max(bits - self.bits, 0)
        return [HashRange(self.prefix << more | low, self.bits + more) for low in range(1 << more)]

    def contains(self, other: "HashRange") -> bool:
        return other.bits >= self.bits and other.prefix >> other.bits - self.bits == self.prefix

    def overlaps(self, other: "HashRange") -> bool:
        return self.contains(other) or other.contains(self)

    def select(self, words: WordList, their_range: "HashRange") -> WordList:
        if self.contains(their_range):
            return words
        hashes = view(word_hashes(words.data, words.bounds), np.uint64)
        return words.where(hashes >> np.uint64(HASH_BITS - self.bits) == self.prefix)


ALL_HASHES = HashRange(0, 0)


def summed(
    words_in: Callable[[HashRange], Iterable[WordList]], wanted: HashRange, table: WordCounts
) -> Iterator[WordList]:
    """Each distinct word of a range once, with its counts added up, in the order of the hashes.

    A range that overflows the table is read again in two halves.
    """
    table.clear()
    if not all(table.add(*words) == len(words.counts) for words in words_in(wanted)):
        for half in wanted.parts(wanted.bits + 1):
            yield from summed(words_in, half, table)
        return
    entries = view(table.entries(), np.int32)
    entries = entries[np.argsort(view(table.hashes(entries), np.uint64))]
    for first in range(0, len(entries), _WORDS_AT_A_TIME):
        yield WordList.from_table(table, entries[first : first + _WORDS_AT_A_TIME])


class WordSpill(NamedTuple):
    """The runs of one store's words in a spill file."""

    path: Path
    start: int
    end: int


def spill_words(table: WordCounts, file: Sink) -> None:
    """Append the table's words to a spill file as one run, and empty the table."""
    entries = view(table.entries(), np.int32)
    compress = zstandard.ZstdCompressor(level=_LEVEL).compress
    append_run(
        file,
        view(table.hashes(entries), np.uint64),
        lambda rows: compress(_pack(WordList.from_table(table, entries[rows]))),
        _LEAST_WORDS_IN_BLOCK,
    )
    table.clear()


def add_or_spill(
    table: WordCounts, file: Sink, data: bytes, bounds: Int32s, counts: Int64s | None
) -> None:
    """As `table.add`, spilling the table whenever it is full."""
    while (fitted := table.add(data, bounds, counts)) < len(bounds) - 1:
        spill_words(table, file)
        bounds, counts = bounds[fitted:], None if counts is None else counts[fitted:]


def spilled_words(spills: list[WordSpill], wanted: HashRange) -> Iterator[WordList]:
    """The words of a hash range, from every run of every spill."""
    shift = max(wanted.bits - PARTITION_BITS, 0)
    covering = HashRange(wanted.prefix >> shift, wanted.bits - shift)
    width = PARTITIONS >> covering.bits
    partitions = range(covering.prefix * width, (covering.prefix + 1) * width)
    decompress = zstandard.ZstdDecompressor().decompress
    for path, start, end in spills:
        for data, first, last in read_blocks(path, partitions, STORE, (start, end)):
            words = unpack_words(decompress(data))
            if last - first < len(words.counts):
                words = words.between(first, last)
            yield wanted.select(words, covering)


def merge_spills(scratch: Path, spills: list[WordSpill]) -> WordSpill:
    """Sum a group of small spills into a new one."""
    path = attempt_path(scratch, ".spill")
    table = WordCounts(table_memory())
    with explained_os_errors(path), path.open("wb") as file:
        for words in spilled_words(spills, ALL_HASHES):
            add_or_spill(table, file, *words)
        spill_words(table, file)
    progress.keep_alive()
    return WordSpill(path, 0, path.stat().st_size)


def _pack(words: WordList) -> bytes:
    counts, lengths = words.counts.astype("<i8"), words.lengths.astype("<i4")
    return _WORD_COUNT.pack(len(counts)) + counts.tobytes() + lengths.tobytes() + words.data


def unpack_words(packed: bytes) -> WordList:
    (words,) = _WORD_COUNT.unpack_from(packed)
    counts = np.frombuffer(packed, "<i8", words, _WORD_COUNT.size)
    lengths = np.frombuffer(packed, "<i4", words, _WORD_COUNT.size + counts.nbytes)
    data = packed[_WORD_COUNT.size + counts.nbytes + lengths.nbytes :]
    return WordList(data, bounds_of(lengths, np.int32), counts.astype(np.int64))
