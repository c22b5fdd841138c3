"""Pairs of token ids: packed into one integer, and looked up without a branch.

Training keeps words as one stream of symbols (token ids) with a `BREAK` after each word.
"""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i32, i64, u64

from mmbpe.kernels.buffers import Array, with_room

BREAK: Final = -1
ID_BITS: Final = 21
ID_MASK: Final = (1 << ID_BITS) - 1
MOST_IDS: Final = ID_MASK  # the id of all ones is how a BREAK packs
NO_RANK: Final = ID_MASK

_EMPTY: Final = (1 << 63) - 1  # two breaks, with no rank
_PASSED: Final = -(1 << 63)  # the sign bit
_MULTIPLIER: Final = 0x9E3779B97F4A7C15
_ROOMY_SLOTS: Final = 1 << 15  # so small a table may as well be sparse


def pair_key(left: i64, right: i64) -> i64:
    """One integer that sorts as (left, right) does."""
    return (left & ID_MASK) << ID_BITS | right & ID_MASK


@final
class PairRanks:
    """The place of each pair in a list of pairs. If a pair stands twice, its last place.

    An entry is `key << ID_BITS | rank`. Its sign bit says that some later pair found the slot
    taken and moved on, so most lookups read one slot and take no branch, hit or miss.
    """

    def __init__(self, keys: Array) -> None:
        """`keys` is int64."""
        listed = vec[i64](keys)
        size: i64 = 16
        self.shift: u64 = 60
        while size * 2 < len(listed) * 5 or size < min(len(listed) * 8, i64(_ROOMY_SLOTS)):
            size *= 2
            self.shift -= 1
        self.found = vec[i32]()
        slots = self.slots = vec[i64]([_EMPTY] * size)
        for rank in range(len(listed)):  # the early pairs are the frequent ones, and get first pick
            entry = listed[rank] << ID_BITS | rank
            slot = self._home(listed[rank])
            while slots[slot] != _EMPTY and (slots[slot] ^ entry) & _EMPTY > NO_RANK:
                slots[slot] |= _PASSED
                slot = slot + 1 & size - 1
            slots[slot] = slots[slot] & _PASSED | entry

    def rank(self, left: i64, right: i64) -> i64:
        """The pair's place, or `NO_RANK`."""
        excess = self._probe(pair_key(left, right)) - NO_RANK
        return NO_RANK + (excess & excess >> 63)  # `min` would compile to a branch

    def find(self, symbols: vec[i32], below: i64) -> i64:
        """Put in `self.found` where the pairs begin that rank below `below`, and count them."""
        self.found = with_room(self.found, len(symbols) + 1)
        found = self.found
        count: i64 = 0
        position: i64 = -1
        left: i64 = BREAK
        for right in symbols:
            found[count] = i32(position)
            count += i64(self._probe(pair_key(left, i64(right))) < below)
            left = i64(right)
            position += 1
        return count

    def _probe(self, key: i64) -> i64:
        """XOR clears the key from the right entry, and leaves any other at NO_RANK or above."""
        slot = self._home(key)
        rank = self.slots[slot] ^ key << ID_BITS
        while rank < 0:
            rank &= _EMPTY
            if rank > NO_RANK:
                slot = slot + 1 & len(self.slots) - 1
                rank = self.slots[slot] ^ key << ID_BITS
        return rank

    def _home(self, key: i64) -> i64:
        return i64(u64(key) * _MULTIPLIER >> self.shift)
