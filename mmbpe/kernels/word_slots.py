"""A hash table from words to two integers of the caller's, within a fixed amount of memory.

A slot is four integers: two of key, then the two values, which start at zero. A word of up to
15 bytes is its own key, with its length in the top byte. A longer word's key is its hash, then
`_LONG` with its place in the arena, where its length and its bytes are.
"""

from random import SystemRandom
from typing import Final, final

from librt.strings import BytesWriter, read_u64_le, write_u64_le
from librt.vecs import vec
from mypy_extensions import i32, i64, u64

VALUE: Final = 2  # where in a slot its values begin
BLOCK: Final = 1024  # words looked up at a time
IN_BLOCK: Final = BLOCK - 1
PADDING: Final = b"\0" * 16  # must follow the words, since they are read 16 bytes at a time

_LONGEST_INLINE: Final = 15
_LONG: Final = 16 << 56
_FIRST_PLACE: Final = 1  # so that no slot matches a long word without a look at the arena
_PLACE_MASK: Final = (1 << 56) - 1
_FIRST_SLOT: Final = 3  # with the allocator's usual headers, no slot then straddles a cache line
_LEAST_SLOTS: Final = 4 * BLOCK
_GROWTH_BITS: Final = 2
_MIX_ONE: Final = 0x9E3779B97F4A7C15
_MIX_TWO: Final = 0xD6E8FEB86659FD93


@final
class WordSlots:
    def __init__(self, memory: i64) -> None:
        # What the two shares leave is for the moment of growing, and for listing the words.
        self.most_slots = min(max(memory // 2 // 32, i64(_LEAST_SLOTS)), i64(1 << 28))
        self.most_arena = max(memory // 4 // 8, i64(BLOCK))
        self.slot_count = _first_size(self.most_slots, _LEAST_SLOTS)
        self.slots = vec[u64]([0] * (_FIRST_SLOT + 4 * self.slot_count))
        self.arena = vec[u64]([0] * _first_size(self.most_arena, BLOCK))
        self.arena_used: i64 = _FIRST_PLACE
        self.words: i64 = 0
        self.word_bytes: i64 = 0
        # Each table scatters in its own way: filling one in another's order would pile words up.
        self.multiplier = u64(SystemRandom().getrandbits(64) | 1)
        self.fetched: u64 = 0  # keeps the loads that warm the cache from being optimised away
        self.keys = vec[u64]([0] * (2 * BLOCK))
        self.found = vec[i32]([0] * BLOCK)
        self.strays = vec[i32]([0] * BLOCK)
        self.added = vec[i32]([0] * BLOCK)  # the places in `found` of the words that were new
        self.added_count: i64 = 0
        # For a length up to 15, the bits that its bytes fill in the first and the second integer.
        self.masks = vec[u64]([0] * 32)
        for length in range(i64(16)):
            self.masks[2 * length] = _low_bytes(length)
            self.masks[2 * length + 1] = _low_bytes(length - 8)

    def clear(self) -> None:
        slots = self.slots
        for index in range(len(slots)):
            slots[index] = 0
        self.arena_used = _FIRST_PLACE
        self.words = self.word_bytes = 0

    def make_room(self, words: i64, size: i64) -> bool:
        """Whether `words` new words of `size` bytes in all would fit. An empty table takes any."""
        if (self.words + words) * 2 > self.slot_count:
            if self.slot_count == self.most_slots:
                return False
            self._spread_over(_next_size(self.slot_count, self.most_slots))
        wanted = self.arena_used + (size >> 3) + 2 * min(words, size >> 4)
        if wanted > len(self.arena):
            if wanted > self.most_arena and self.words > 0:
                return False
            larger = vec[u64]([0] * max(_next_size(len(self.arena), self.most_arena), wanted))
            for index in range(self.arena_used):
                larger[index] = self.arena[index]
            self.arena = larger
        return True

    def locate(
        self, data: bytes, bounds: vec[i32], first: i64, chosen: vec[i32], count: i64
    ) -> None:
        """Set `found[k]` to the slot of word `first + chosen[k]`, adding those that are new.

        Needs `make_room` first, `count` at most `BLOCK`, and no empty word.
        """
        # One short loop for each stage, since a cache miss takes as long as thirty hits unless
        # many are under way at once.
        self._find_homes(data, bounds, first, chosen, count)
        self.added_count = 0
        slots, keys, found, strays = self.slots, self.keys, self.found, self.strays
        assert len(keys) == 2 * BLOCK
        assert len(found) == len(strays) == BLOCK
        assert count <= BLOCK
        fetched: u64 = 0
        for index in range(count):
            fetched ^= slots[i64(found[index])]
        stray_count: i64 = 0  # of the words that are not in their home slot, or are long
        for index in range(count):
            slot = i64(found[index])
            differences = slots[slot] ^ keys[2 * index] | slots[slot + 1] ^ keys[2 * index + 1]
            strays[stray_count & IN_BLOCK] = i32(index)
            stray_count += i64(differences != 0)
        for stray in range(stray_count):
            slot = i64(found[i64(strays[stray & IN_BLOCK]) & IN_BLOCK])
            fetched ^= slots[min(slot + 8, len(slots) - 1)] ^ self.arena[_place(slots[slot + 1])]
        self.fetched = fetched
        for stray in range(stray_count):
            index = i64(strays[stray & IN_BLOCK]) & IN_BLOCK
            word = first + i64(chosen[index])
            slot = self._slot_of(data, i64(bounds[word]), i64(bounds[word + 1]), index)
            found[index] = i32(slot)

    def _find_homes(
        self, data: bytes, bounds: vec[i32], first: i64, chosen: vec[i32], count: i64
    ) -> None:
        """Fill `keys`, and set `found` to the words' home slots."""
        masks, keys, found = self.masks, self.keys, self.found
        assert len(masks) == 32
        assert len(keys) == 2 * BLOCK
        assert len(found) == len(chosen) == BLOCK
        assert count <= BLOCK
        for index in range(count):
            word = first + i64(chosen[index])
            start, end = i64(bounds[word]), i64(bounds[word + 1])
            length = end - start
            if u64(length) <= _LONGEST_INLINE:  # as `_key`, with the masks looked up
                low = read_u64_le(data, start) & masks[2 * length]
                high = read_u64_le(data, start + 8) & masks[2 * length + 1] | u64(length) << 56
            else:
                low, high = _key(data, start, end)
            keys[2 * index], keys[2 * index + 1] = low, high
        multiplier, slot_count = self.multiplier, self.slot_count
        for index in range(count):
            found[index] = i32(_home(keys[2 * index], keys[2 * index + 1], multiplier, slot_count))

    def _slot_of(self, data: bytes, start: i64, end: i64, index: i64) -> i64:
        """The slot of a word whose key and home are known. A new word takes the first free."""
        slot, low, high = i64(self.found[index]), self.keys[2 * index], self.keys[2 * index + 1]
        while (held := self.slots[slot + 1]) != 0:
            if (
                self.slots[slot] == low
                and _tag(held) == high
                and (high != _LONG or self._arena_holds(_place(held), data, start, end))
            ):
                return slot
            slot = _next_slot(slot, len(self.slots))
        if high == _LONG:
            high |= u64(self._store(data, start, end))
        self.slots[slot], self.slots[slot + 1] = low, high
        self.added[self.added_count] = i32(index)
        self.added_count += 1
        self.words += 1
        self.word_bytes += end - start
        return slot

    def fetch(self, listed: vec[i32], first: i64, last: i64) -> None:
        """Bring some slots, and their long words, into the processor's cache."""
        slots, arena = self.slots, self.arena
        fetched: u64 = 0
        for index in range(first, last):
            fetched ^= slots[i64(listed[index])]
        for index in range(first, last):
            fetched ^= arena[_place(slots[i64(listed[index]) + 1])]
        self.fetched = fetched

    def occupied(self) -> vec[i32]:
        slots = self.slots
        listed = vec[i32]([0] * self.words)
        count: i64 = 0
        slot: i64 = _FIRST_SLOT
        while count < len(listed):
            listed[count] = i32(slot)
            count += i64(slots[slot + 1] != 0)
            slot += 4
        return listed

    def hash_at(self, slot: i64) -> u64:
        """What `word_hash` gives for the word in a slot."""
        return _mix(self.slots[slot], _tag(self.slots[slot + 1]))

    def write_word(self, slot: i64, out: BytesWriter) -> None:
        high = self.slots[slot + 1]
        size: i64 = len(out)
        if _tag(high) == _LONG:
            place = _place(high)
            size += i64(self.arena[place])
            while i64(len(out)) < size:
                place += 1
                write_u64_le(out, self.arena[place])
        else:
            size += i64(high >> 56)
            write_u64_le(out, self.slots[slot])
            write_u64_le(out, high)
        out.truncate(size)

    def _store(self, data: bytes, start: i64, end: i64) -> i64:
        arena, place = self.arena, self.arena_used
        arena[place] = u64(end - start)
        used = place + 1
        while start < end:
            arena[used] = _eight_bytes(data, start, end)
            used += 1
            start += 8
        self.arena_used = used
        return place

    def _arena_holds(self, place: i64, data: bytes, start: i64, end: i64) -> bool:
        if self.arena[place] != u64(end - start):
            return False
        while start < end:
            place += 1
            if self.arena[place] != _eight_bytes(data, start, end):
                return False
            start += 8
        return True

    def _spread_over(self, slot_count: i64) -> None:
        old = self.slots
        slots = vec[u64]([0] * (_FIRST_SLOT + 4 * slot_count))
        for listed in self.occupied():
            source = i64(listed)
            slot = _home(old[source], _tag(old[source + 1]), self.multiplier, slot_count)
            while slots[slot + 1] != 0:
                slot = _next_slot(slot, len(slots))
            for offset in range(i64(4)):
                slots[slot + offset] = old[source + offset]
        self.slots, self.slot_count = slots, slot_count


def word_hash(data: bytes, start: i64, end: i64) -> u64:
    """The hash that orders a store's words. It is part of the store's format."""
    low, high = _key(data, start, end)
    return _mix(low, high)


def _key(data: bytes, start: i64, end: i64) -> tuple[u64, u64]:
    length = end - start
    if length <= _LONGEST_INLINE:
        high = _eight_bytes(data, start + 8, end) | u64(length) << 56
        return _eight_bytes(data, start, end), high
    digest = u64(length)
    while start < end:
        digest = (digest ^ _eight_bytes(data, start, end)) * _MIX_ONE
        digest ^= digest >> 32
        start += 8
    return digest, _LONG


def _tag(high: u64) -> u64:
    """The second half of a key, less a long word's place."""
    return u64(_LONG) if high >> 56 == _LONG >> 56 else high


def _place(high: u64) -> i64:
    """Where a long word is in the arena, and 0 for a short one."""
    return i64(high & _PLACE_MASK) * i64(high >> 60)


def _eight_bytes(data: bytes, start: i64, end: i64) -> u64:
    return read_u64_le(data, start) & _low_bytes(end - start)


def _low_bytes(count: i64) -> u64:
    half = u64(min(max(count, i64(0)), i64(8)) << 2)
    return (u64(1) << half << half) - 1  # in two steps, since a shift by 64 is undefined


def _home(low: u64, high: u64, multiplier: u64, slot_count: i64) -> i64:
    folded = low ^ high * _MIX_TWO
    scattered = (folded ^ folded >> 29) * multiplier
    return _FIRST_SLOT + 4 * i64((scattered >> 32) * u64(slot_count) >> 32)


def _next_slot(slot: i64, end: i64) -> i64:
    return slot + 4 if slot + 4 < end else i64(_FIRST_SLOT)


def _mix(low: u64, high: u64) -> u64:
    mixed = (low ^ low >> 32) * _MIX_ONE ^ high
    mixed = (mixed ^ mixed >> 32) * _MIX_TWO
    return (mixed ^ mixed >> 32) * _MIX_ONE


def _first_size(most: i64, least: i64) -> i64:
    """A small size from which steps of growth arrive at `most`."""
    while most >> _GROWTH_BITS >= least:
        most >>= _GROWTH_BITS
    return most


def _next_size(size: i64, most: i64) -> i64:
    return _first_size(most, size + 1)
