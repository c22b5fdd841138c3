"""Sums the counts of equal byte strings: words when ingesting, fragments when training."""

from typing import final

from librt.strings import BytesWriter
from librt.vecs import vec
from mypy_extensions import i32, i64, u64

from mmbpe.kernels.buffers import Array, assert_within
from mmbpe.kernels.hot_words import HotWords
from mmbpe.kernels.word_keys import PADDING, word_hash
from mmbpe.kernels.word_slots import BLOCK, IN_BLOCK, VALUE, WordSlots


@final
class WordCounts:
    def __init__(self, memory: i64) -> None:
        self.table = WordSlots(memory)
        self.hot: HotWords | None = None  # where in the table some words' counts are
        self.whole_block = vec[i32](range(BLOCK))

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
        weights = vec[i64]() if counts is None else vec[i64](counts)
        table = self.table
        first: i64 = 0
        while first < len(edges) - 1:
            count = min(len(edges) - 1 - first, i64(BLOCK))
            if not table.make_room(count, i64(edges[first + count] - edges[first])):
                break
            if counts is None:
                self._count_text(padded, edges, first, count)
            else:  # in a list, few words come twice
                table.locate(padded, edges, first, self.whole_block, count)
                slots, found = table.slots, table.found
                for index in range(count):
                    slots[i64(found[index]) + VALUE] += u64(weights[first + index])
            first += count
        return first

    def _count_text(self, data: bytes, bounds: vec[i32], first: i64, count: i64) -> None:
        hot = self.hot = self.hot or HotWords()
        misses = hot.look_up(data, bounds, first, count)
        self.table.locate(data, bounds, first, hot.missed, misses)
        slots, found, answers, places = self.table.slots, self.table.found, hot.answers, hot.values
        assert len(places) == BLOCK
        for miss in range(misses):
            answers[miss] = u64(found[miss] + VALUE)
        hot.answer(misses, u64(len(slots)))
        for index in range(count):
            place = i64(places[index & IN_BLOCK])
            assert_within(place, len(slots))
            slots[place] += 1

    def entries(self) -> vec[i32]:
        """A handle on each word, valid until the table next changes."""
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
