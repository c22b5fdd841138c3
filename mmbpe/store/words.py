"""Words with their counts, in bulk: no Python object stands for one word."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmbpe.kernels.word_counts import WordCounts, word_hashes
from mmbpe.runtime.arrays import Int32s, Int64s, bounds_of, view

HASH_BITS = 64
_WORDS_AT_A_TIME = 8192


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
