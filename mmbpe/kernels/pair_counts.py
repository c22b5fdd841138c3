"""Sums a weight for each pair of tokens."""

from random import SystemRandom
from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i32, i64, u64

from mmbpe.kernels.buffers import Array, assert_within
from mmbpe.kernels.pair_sieve import PairSieve
from mmbpe.kernels.pairs import BREAK, ID_BITS
from mmbpe.kernels.word_keys import MIX_TWO

BYTES_PER_PAIR: Final = 64  # of a full table, with room to grow and to be listed

_EMPTY: Final = -1
_BLOCK: Final = 512
_IN_BLOCK: Final = _BLOCK - 1
_LEAST_SLOTS: Final = 4 * _BLOCK


@final
class PairCounts:
    """An open-addressed table: slot s is the key at `2 * s` and its count after it."""

    def __init__(self, most_pairs: i64) -> None:
        self.most_slots = min(max(2 * most_pairs, i64(_LEAST_SLOTS)), i64(1 << 30))
        self.slots = vec[i64]([_EMPTY] * (2 * self._size_above(_LEAST_SLOTS - 1)))
        self.pairs: i64 = 0
        # Each table scatters in its own way: filling one in another's order would pile pairs up.
        self.multiplier = u64(SystemRandom().getrandbits(64) | 1)
        self.fetched: i64 = 0  # keeps the loads that warm the cache from being optimised away
        self.homes = vec[i64]([0] * _BLOCK)
        self.collisions = vec[i64]([0] * _BLOCK)  # a block's pairs that are not in their home slot
        self.sieve: PairSieve | None = None  # that `add_words` passes the pairs through

    def __len__(self) -> int:
        return self.pairs

    def count_of(self, key: i64) -> i64:
        slot = self._slot_of(key)
        return i64(0) if self.slots[slot] == _EMPTY else self.slots[slot + 1]

    def add(self, key: i64, weight: i64) -> None:
        """Needs `make_room` first."""
        slot = self._slot_of(key)
        if self.slots[slot] == _EMPTY:
            self.slots[slot] = key
            self.slots[slot + 1] = 0
            self.pairs += 1
        self.slots[slot + 1] += weight

    def make_room(self, pairs: i64) -> bool:
        """Whether that many new pairs would fit."""
        while (self.pairs + pairs) * 4 > len(self.slots):
            if len(self.slots) == 2 * self.most_slots:
                return False
            old = self.slots
            self.slots = vec[i64]([_EMPTY] * (2 * self._size_above(len(old) >> 1)))
            self.pairs = 0
            for slot in range(0, len(old), 2):
                if old[slot] != _EMPTY:
                    self.add(old[slot], old[slot + 1])
        return True

    def add_all(self, keys: Array, weights: Array) -> i64:
        """Add int64 weights to int64 keys, and return how many of them fitted."""
        listed, amounts = vec[i64](keys), vec[i64](weights)
        first: i64 = 0
        while first < len(listed) and self.make_room(_BLOCK):
            last = min(first + _BLOCK, len(listed))
            self._add_block(listed, amounts, first, last)
            first = last
        return first

    def add_words(self, symbols: Array, weights: Array, resume_at: i64) -> i64:
        """Count the pairs in a stream of words (int32) with their weights (int64).

        Returns the stream's length or, if the table filled, the position to resume at.
        """
        stream, word_weights = vec[i32](symbols), vec[i64](weights)
        keys, amounts = vec[i64]([0] * _BLOCK), vec[i64]([0] * _BLOCK)
        assert len(keys) == _BLOCK
        assert len(amounts) == _BLOCK
        word: i64 = 0
        for position in range(resume_at):
            word += i64(stream[position] == BREAK)
        while resume_at < len(stream) - 1:
            if not self.make_room(_BLOCK):
                return resume_at
            last = min(resume_at + _BLOCK, len(stream) - 1)
            count: i64 = 0
            left = i64(stream[resume_at])
            for position in range(resume_at + 1, last + 1):
                assert_within(position, len(stream))
                right = i64(stream[position])
                keys[count & _IN_BLOCK] = key = left << ID_BITS | right  # negative beside a BREAK
                assert_within(word, len(word_weights))
                amounts[count & _IN_BLOCK] = word_weights[word]
                count += i64(key >= 0)
                word -= left >> 63
                left = right
            if self.sieve is not None:
                count = self.sieve.sift(keys, amounts, count)
            self._add_block(keys, amounts, 0, count)
            resume_at = last
        return len(stream)

    def drain(self) -> tuple[vec[i64], vec[i64]]:
        """The keys and their counts, in no order. The table is left empty."""
        slots = self.slots
        keys, counts = vec[i64]([0] * self.pairs), vec[i64]([0] * self.pairs)
        index: i64 = 0
        slot: i64 = 0
        while index < len(keys):
            keys[index], counts[index] = slots[slot], slots[slot + 1]
            index += i64(slots[slot] != _EMPTY)
            slots[slot] = _EMPTY
            slot += 2
        self.pairs = 0
        return keys, counts

    def _add_block(self, keys: vec[i64], weights: vec[i64], first: i64, last: i64) -> None:
        """In stages with no branch, so that the cache misses overlap."""
        slots, homes, collisions = self.slots, self.homes, self.collisions
        count = last - first
        assert len(homes) == _BLOCK
        assert len(collisions) == _BLOCK
        assert count <= _BLOCK
        multiplier = self.multiplier
        fetched: i64 = 0
        for index in range(count):
            home = homes[index] = _home(keys[first + index], multiplier, len(slots))
            assert_within(home, len(slots))
            fetched ^= slots[home]
        self.fetched = fetched
        for index in range(count):  # most pairs that are not at home are in the next slot
            home, key = homes[index], keys[first + index]
            assert_within(home, len(slots))
            home += 2 * i64(slots[home] != key)
            home &= home - len(slots) >> 63
            assert_within(home, len(slots))
            homes[index] = home + 1 & -i64(slots[home] == key)
        collision_count: i64 = 0
        for index in range(count):
            place, is_found = homes[index], homes[index] & 1
            weight = weights[first + index] & -is_found
            assert_within(place, len(slots))
            slots[place] += weight
            collisions[collision_count & _IN_BLOCK] = index
            collision_count += 1 - is_found
        for collision in range(collision_count):
            self.add(keys[first + collisions[collision]], weights[first + collisions[collision]])

    def _slot_of(self, key: i64) -> i64:
        slot = _home(key, self.multiplier, len(self.slots))
        while self.slots[slot] != key and self.slots[slot] != _EMPTY:
            slot = slot + 2 if slot + 2 < len(self.slots) else i64(0)
        return slot

    def _size_above(self, slots: i64) -> i64:
        """The next size on the way to `most_slots`, in steps of two."""
        size = self.most_slots
        while size >> 1 > slots:
            size >>= 1
        return size


def _home(key: i64, multiplier: u64, size: i64) -> i64:
    scattered = u64(key) * MIX_TWO
    scattered = (scattered ^ scattered >> 32) * multiplier
    return 2 * i64((scattered >> 32) * u64(size) >> 33)
