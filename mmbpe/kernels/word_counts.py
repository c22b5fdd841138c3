"""Sums the counts of equal byte strings: words when ingesting, fragments when training."""

from typing import final

from librt.strings import BytesWriter
from librt.vecs import vec
from mypy_extensions import i32, i64, u64

from mmbpe.kernels.buffers import Array
from mmbpe.kernels.hot_counts import MOST_HITS, HotCounts
from mmbpe.kernels.scan import Scanner
from mmbpe.kernels.word_keys import PADDING, with_padding, word_hash
from mmbpe.kernels.word_slots import BLOCK, VALUE, WordSlots


@final
class WordCounts:
    def __init__(self, memory: i64) -> None:
        self.table = WordSlots(memory)
        self.hot: HotCounts | None = None  # it holds part of some words' counts
        self.hot_hits: i64 = 0  # at most
        self.whole_block = vec[i32](range(BLOCK))
        self.words_fitted: i64 = 0  # of the text at which `add_texts` last stopped

    def __len__(self) -> int:
        return self.table.words

    def word_bytes(self) -> int:
        return self.table.word_bytes

    def clear(self) -> None:
        self.table.clear()
        self.hot = None

    def add(self, data: bytes, bounds: Array, counts: Array) -> i64:
        """Count the words `data[bounds[k]:bounds[k + 1]]`, and return how many of them fitted.

        `bounds` is int32, with no empty word. `counts` is int64, or None for once each
        in the words of a text, which must be UTF-8.
        """
        padded = data + PADDING
        edges = vec[i32](bounds)
        if counts is None:
            return self._count_words(padded, edges, 0, len(edges) - 1)
        weights, table = vec[i64](counts), self.table
        first: i64 = 0
        while (count := self._next_block(edges, first, len(edges) - 1)) > 0:
            table.locate(padded, edges, first, self.whole_block, count)  # few words come twice
            slots, found = table.slots, table.found
            for index in range(count):
                slots[i64(found[index]) + VALUE] += u64(weights[first + index])
            first += count
        return first

    def add_texts(self, data: bytes, bounds: Array, scanner: Scanner) -> i64:
        """As `add` for texts that `scanner` splits, with no list of all their words.

        The next call must begin with the first text that did not fit whole.
        """
        edges = vec[i32](bounds)
        fitted: i64 = 0
        while fitted < len(edges) - 1:
            if not self._add_text(data, i64(edges[fitted]), i64(edges[fitted + 1]), scanner):
                break
            fitted += 1
        scanner.release()
        return fitted

    def _add_text(self, data: bytes, start: i64, end: i64, scanner: Scanner) -> bool:
        data, start, end = with_padding(data, start, end)
        scanner.begin(start, end)
        before: i64 = 0
        while scanner.has_more:
            words = scanner.next_words(data)
            first = min(max(self.words_fitted - before, i64(0)), words)
            if (fitted := self._count_words(data, scanner.bounds, first, words)) < words:
                self.words_fitted = before + fitted
                return False
            before += words
        self.words_fitted = 0
        return True

    def _next_block(self, bounds: vec[i32], first: i64, last: i64) -> i64:
        """How many words to take next: none if the table may have no room for them."""
        count = min(last - first, i64(BLOCK))
        size = i64(bounds[first + count] - bounds[first])
        return count if count > 0 and self.table.make_room(count, size) else i64(0)

    def _count_words(self, data: bytes, bounds: vec[i32], first: i64, last: i64) -> i64:
        while (count := self._next_block(bounds, first, last)) > 0:
            self._count_block(data, bounds, first, count)
            first += count
        return first

    def _count_block(self, data: bytes, bounds: vec[i32], first: i64, count: i64) -> None:
        hot = self.hot = self.hot or HotCounts()
        misses = hot.count(data, bounds, first, count)
        self.table.locate(data, bounds, first, hot.missed, misses)
        hot.count_missed(misses, self.table)
        self.hot_hits += count
        if self.hot_hits > MOST_HITS - BLOCK:
            self._take_hot_counts()

    def _take_hot_counts(self) -> None:
        if (hot := self.hot) is not None:
            hot.hand_over(self.table)
        self.hot_hits = 0

    def entries(self) -> vec[i32]:
        """A handle on each word, valid until the table next changes."""
        self._take_hot_counts()
        return self.table.occupied()

    def hashes(self, entries: Array) -> vec[u64]:
        slots = vec[i32](entries)
        hashes = vec[u64]([0] * len(slots))
        for index in range(len(slots)):
            hashes[index] = self.table.hash_at(i64(slots[index]))
        return hashes

    def words(self, entries: Array) -> tuple[bytes, vec[i32], vec[i64]]:
        """The data, bounds and counts of these entries' words."""
        slots = vec[i32](entries)
        bounds = vec[i32]([0] * (len(slots) + 1))
        counts = vec[i64]([0] * len(slots))
        data = BytesWriter()
        for index in range(len(slots)):
            if index % BLOCK == 0:
                self.table.fetch(slots, index, min(index + BLOCK, len(slots)))
            self.table.write_word(i64(slots[index]), data)
            bounds[index + 1] = i32(len(data))
            counts[index] = i64(self.table.slots[i64(slots[index]) + VALUE])
        return data.getvalue(), bounds, counts


def word_hashes(data: bytes, bounds: Array) -> vec[u64]:
    padded = data + PADDING
    edges = vec[i32](bounds)
    hashes = vec[u64]([0] * (len(edges) - 1))
    for index in range(len(hashes)):
        hashes[index] = word_hash(padded, i64(edges[index]), i64(edges[index + 1]))
    return hashes
