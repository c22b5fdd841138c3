"""A heap of pairs in the order that BPE prefers them."""

from typing import Final, final

from librt.vecs import append, vec
from mypy_extensions import i64

LAST_KEY: Final = (1 << 63) - 1  # loses every tie, so a floor with this key admits its own count
NO_COUNT_REACHES: Final = (1 << 63) - 1


def beats(count: i64, key: i64, other_count: i64, other_key: i64) -> bool:
    """The higher count wins, and a tie goes to the smaller (left id, right id)."""
    return count > other_count or (count == other_count and key < other_key)


@final
class PairHeap:
    def __init__(self) -> None:
        self.counts = vec[i64]()
        self.keys = vec[i64]()
        self.size: i64 = 0

    def push(self, count: i64, key: i64) -> None:
        if self.size == len(self.keys):
            self.counts = append(self.counts, 0)
            self.keys = append(self.keys, 0)
        counts, keys = self.counts, self.keys
        node = self.size
        self.size += 1
        while node > 0:
            parent = node - 1 >> 1
            if not beats(count, key, counts[parent], keys[parent]):
                break
            counts[node], keys[node] = counts[parent], keys[parent]
            node = parent
        counts[node], keys[node] = count, key

    def pop(self) -> tuple[i64, i64]:
        """Remove the best pair, and return its count and key."""
        counts, keys = self.counts, self.keys
        best = counts[0], keys[0]
        self.size -= 1
        count, key = counts[self.size], keys[self.size]
        node: i64 = 0
        while 2 * node + 1 < self.size:
            child = 2 * node + 1
            if beats(counts[child + 1], keys[child + 1], counts[child], keys[child]):
                child += 1
            if not beats(counts[child], keys[child], count, key):
                break
            counts[node], keys[node] = counts[child], keys[child]
            node = child
        counts[node], keys[node] = count, key
        return best
