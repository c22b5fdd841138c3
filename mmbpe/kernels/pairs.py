"""Pairs of token ids: packed into one integer, and looked up without a branch.

Training keeps words as one stream of symbols (token ids) with a `BREAK` after each word.
"""

from typing import Final, final

from librt.vecs import append, vec
from mypy_extensions import i32, i64, u16, u64

from mmbpe.kernels.buffers import Array, assert_within, with_room
from mmbpe.kernels.word_keys import MIX_ONE, MIX_TWO

BREAK: Final = -1
ID_BITS: Final = 21
ID_MASK: Final = (1 << ID_BITS) - 1
MOST_IDS: Final = ID_MASK  # the id of all ones is how a BREAK packs
NO_RANK: Final = ID_MASK

_EMPTY: Final = (1 << 63) - 1  # two breaks, with no rank
_PILOTS: Final = 1 << 16
_SLOTS_PER_BUCKET_BITS: Final = 2


def pair_key(left: i64, right: i64) -> i64:
    """One integer that sorts as (left, right) does."""
    return (left & ID_MASK) << ID_BITS | right & ID_MASK


@final
class PairRanks:
    """The place of each pair in a list of pairs. If a pair stands twice, its last place.

    The hash is perfect, so a lookup takes no branch, hit or miss. A pair's hash picks a bucket,
    and the bucket's pilot is a number that scatters its few pairs to slots of their own. A slot
    holds `key << ID_BITS | rank`.
    """

    def __init__(self, keys: Array, layout: Array = None) -> None:
        """`keys` is int64. The `layout` of a table of the same keys spares the search for one."""
        listed = vec[i64](keys)
        bits: i64 = 4
        while i64(4) << bits < 5 * len(listed):
            bits += 1
        self.shift = u64(64 - bits)
        self.multiplier: u64 = MIX_ONE
        self.found = vec[i32]()
        self.slots, self.pilots = vec[i64](), vec[u16]()
        if layout is not None:
            self._place_by(vec[u16](layout), listed, i64(1) << bits)
            return
        while not self._place_all(listed, i64(1) << bits):
            self.multiplier *= MIX_TWO

    def layout(self) -> vec[u16]:
        """The pilots, and then the multiplier in four parts."""
        layout = self.pilots[:]
        for part in range(i64(4)):
            layout = append(layout, u16(self.multiplier >> u64(16 * part) & 0xFFFF))
        return layout

    def rank(self, left: i64, right: i64) -> i64:
        """The pair's place, or `NO_RANK`."""
        key = pair_key(left, right)
        return _capped(_look_up(key, self.pilots, self.slots, self.multiplier, self.shift))

    def rank_all(self, keys: vec[i64], count: i64) -> None:
        """Replace the first `count` keys by their places, or by `NO_RANK`."""
        pilots, slots, multiplier, shift = self.pilots, self.slots, self.multiplier, self.shift
        for index in range(count):  # two short loops have more cache misses under way than one
            assert_within(index, len(keys))
            keys[index] |= _slot_of(keys[index], pilots, multiplier, shift) << 2 * ID_BITS
        for index in range(count):
            assert_within(index, len(keys))
            slot = i64(u64(keys[index]) >> 2 * ID_BITS)
            assert_within(slot, len(slots))
            keys[index] = _capped((slots[slot] ^ keys[index] << ID_BITS) & _EMPTY)

    def find(self, symbols: vec[i32], below: i64) -> i64:
        """Put in `self.found` where the pairs begin that rank below `below`, and count them."""
        found = self.found = with_room(self.found, len(symbols) + 1)
        pilots, slots, multiplier, shift = self.pilots, self.slots, self.multiplier, self.shift
        left: i64 = BREAK
        for position in range(len(symbols)):
            right = i64(symbols[position])
            key = pair_key(left, right)
            assert_within(position, len(found))
            found[position] = i32(_look_up(key, pilots, slots, multiplier, shift) < below)
            left = right
        count: i64 = 0  # in a loop of its own, where no store waits for a lookup
        for position in range(1, len(symbols)):
            assert_within(position, len(found))
            is_found = i64(found[position])
            assert_within(count, len(found))
            found[count] = i32(position - 1)
            count += is_found
        return count

    def _place_by(self, layout: vec[u16], keys: vec[i64], size: i64) -> None:
        buckets = size >> _SLOTS_PER_BUCKET_BITS
        assert len(layout) == buckets + 4
        self.slots, self.pilots, self.multiplier = vec[i64]([_EMPTY] * size), layout[:buckets], 0
        for part in range(i64(4)):
            self.multiplier |= u64(layout[buckets + part]) << u64(16 * part)
        for rank in range(len(keys)):
            slot = _slot_of(keys[rank], self.pilots, self.multiplier, self.shift)
            self.slots[slot] = keys[rank] << ID_BITS | rank

    def _place_all(self, keys: vec[i64], size: i64) -> bool:
        """Returns False in the rare case that some bucket has no pilot."""
        self.slots = vec[i64]([_EMPTY] * size)
        self.pilots = vec[u16]([0] * (size >> _SLOTS_PER_BUCKET_BITS))
        # Each bucket is a linked list of ranks.
        heads, links = vec[i32]([-1] * len(self.pilots)), vec[i32]([-1] * len(keys))
        sizes = vec[i32]([0] * len(heads))
        largest: i32 = 0
        for rank in range(len(keys) - 1, -1, -1):
            bucket = _bucket(u64(keys[rank]) * self.multiplier, self.shift)
            twin = i64(heads[bucket])
            while twin >= 0 and keys[twin] != keys[rank]:
                twin = i64(links[twin])
            if twin < 0:
                links[rank], heads[bucket] = heads[bucket], i32(rank)
                sizes[bucket] += 1
                largest = max(largest, sizes[bucket])
        while largest > 0:  # the large buckets go first, while many slots are free
            for bucket in range(len(heads)):
                if sizes[bucket] == largest:
                    pilot = self._place(keys, links, i64(heads[bucket]))
                    if pilot < 0:
                        return False
                    self.pilots[bucket] = u16(pilot)
            largest -= 1
        return True

    def _place(self, keys: vec[i64], links: vec[i32], head: i64) -> i64:
        """Enter the pairs of one bucket and return its pilot, or -1."""
        slots, multiplier, shift = self.slots, self.multiplier, self.shift
        for pilot in range(i64(_PILOTS)):
            rank = head
            while rank >= 0:
                slot = _slot(u64(keys[rank]) * multiplier, u64(pilot), shift)
                if slots[slot] != _EMPTY:
                    break
                slots[slot] = keys[rank] << ID_BITS | rank
                rank = i64(links[rank])
            if rank < 0:
                return pilot
            entered = head
            while entered != rank:
                slots[_slot(u64(keys[entered]) * multiplier, u64(pilot), shift)] = _EMPTY
                entered = i64(links[entered])
        return -1


def _look_up(key: i64, pilots: vec[u16], slots: vec[i64], multiplier: u64, shift: u64) -> i64:
    """XOR clears the key from the right slot, and leaves any other at NO_RANK or above."""
    slot = _slot_of(key, pilots, multiplier, shift)
    assert_within(slot, len(slots))
    return (slots[slot] ^ key << ID_BITS) & _EMPTY


def _slot_of(key: i64, pilots: vec[u16], multiplier: u64, shift: u64) -> i64:
    hashed = u64(key) * multiplier
    bucket = _bucket(hashed, shift)
    assert_within(bucket, len(pilots))
    return _slot(hashed, u64(pilots[bucket]), shift)


def _capped(rank: i64) -> i64:
    excess = rank - NO_RANK
    return NO_RANK + (excess & excess >> 63)  # `min` would compile to a branch


def _bucket(hashed: u64, shift: u64) -> i64:
    return i64(hashed >> (shift & 63) >> _SLOTS_PER_BUCKET_BITS)


def _slot(hashed: u64, pilot: u64, shift: u64) -> i64:
    return i64((hashed ^ pilot) * MIX_TWO >> (shift & 63))
