"""Pairs of token ids: packed into one integer, and looked up without a branch.

Training keeps words as one stream of symbols (token ids) with a `BREAK` after each word.
"""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i64, u64

from mmbpe.kernels.buffers import Array

BREAK: Final = -1
ID_BITS: Final = 21
ID_MASK: Final = (1 << ID_BITS) - 1
MOST_IDS: Final = ID_MASK  # the id of all ones is how a BREAK packs
NO_RANK: Final = ID_MASK

_EMPTY: Final = (1 << 63) - 1  # two breaks, with no rank
_FIRST_MULTIPLIER: Final = 0x9E3779B97F4A7C15
_SECOND_MULTIPLIER: Final = 0xD6E8FEB86659FD93
_MOST_EVICTIONS: Final = 200


def pair_key(left: i64, right: i64) -> i64:
    """One integer that sorts as (left, right) does."""
    return (left & ID_MASK) << ID_BITS | right & ID_MASK


@final
class PairRanks:
    """The place of each pair in a list of pairs. If a pair stands twice, its last place.

    A cuckoo table: an entry, `key << ID_BITS | rank`, sits in one of its key's two slots.
    """

    def __init__(self, keys: Array) -> None:
        """`keys` is int64."""
        listed = vec[i64](keys)
        self.slots = vec[i64]()
        self.shift: u64 = 60
        while (1 << i64(64 - self.shift)) * 2 < len(listed) * 5:
            self.shift -= 1
        while not self._fill(listed):
            self.shift -= 1

    def rank(self, left: i64, right: i64) -> i64:
        """The pair's place, or `NO_RANK`."""
        key = pair_key(left, right)
        # XOR clears the key from the right entry, and leaves any other above NO_RANK.
        first, second = self._first_slot(key), self._second_slot(key)
        first, second = self.slots[first] ^ key << ID_BITS, self.slots[second] ^ key << ID_BITS
        excess = min(first, second) - NO_RANK
        return NO_RANK + (excess & excess >> 63)  # a second `min` would compile to a branch

    def _first_slot(self, key: i64) -> i64:
        return i64(u64(key) * _FIRST_MULTIPLIER >> self.shift)

    def _second_slot(self, key: i64) -> i64:
        return i64(u64(key ^ key >> 17) * _SECOND_MULTIPLIER >> self.shift)

    def _fill(self, keys: vec[i64]) -> bool:
        self.slots = vec[i64]([_EMPTY] * (1 << i64(64 - self.shift)))
        rank = len(keys)
        while rank > 0:
            rank -= 1
            key = keys[rank]
            if self.rank(key >> ID_BITS, key) == NO_RANK and not self._place(key << ID_BITS | rank):
                return False
        return True

    def _place(self, entry: i64) -> bool:
        slot = self._first_slot(entry >> ID_BITS)
        for _ in range(_MOST_EVICTIONS):
            evicted = self.slots[slot]
            self.slots[slot] = entry
            if evicted == _EMPTY:
                return True
            entry = evicted
            slot ^= self._first_slot(entry >> ID_BITS) ^ self._second_slot(entry >> ID_BITS)
        return False
