"""Sums the counts of equal byte strings: words when ingesting, fragments when training."""

from typing import final

from librt.strings import BytesWriter
from librt.vecs import vec
from mypy_extensions import i32, i64, u64

from mmbpe.kernels.buffers import Array
from mmbpe.kernels.word_slots import BLOCK, PADDING, VALUE, WordSlots, word_hash


@final
class WordCounts:
    def __init__(self, memory: i64) -> None:
        self.table = WordSlots(memory)

    def __len__(self) -> int:
        return self.table.words

    def word_bytes(self) -> int:
        return self.table.word_bytes

    def clear(self) -> None:
        self.table.clear()

    def add(self, data: bytes, bounds: Array, counts: Array) -> i64:
        """Count the words `data[bounds[k]:bounds[k + 1]]`, and return how many of them fitted.

        `bounds` is int32, with no empty word. `counts` is int64, or None for once each.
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
            table.locate(padded, edges, first, count)
            slots, found = table.slots, table.found
            for index in range(count):
                weight = weights[first + index] if len(weights) > 0 else i64(1)
                slots[i64(found[index]) + VALUE] += u64(weight)
            first += count
        return first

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
