"""A hash table from words to two integers of the caller's, within a fixed amount of memory.

A slot is a row of four integers: two of key, then the two values, which start at zero. The bytes
of a word that is too long to be its own key fill the next rows.

Slots lie in the order that their words first came, so the common ones are close together and no
memory is touched before it is used. A sparse index of 32-bit cells leads to them. A cell holds a
row's number in its low bits and more of the word's hash above, which spares most wrong visits.
"""

from random import SystemRandom
from typing import Any, Final, final

from librt.strings import BytesWriter, read_u64_le, write_u64_le
from librt.vecs import extend, vec
from mypy_extensions import i32, i64, u32, u64

from mmbpe.kernels.buffers import assert_within, prefer_huge_pages
from mmbpe.kernels.word_keys import (
    LONG,
    LONGEST_INLINE,
    MIX_TWO,
    eight_bytes,
    hash_of_key,
    key_of,
    low_bytes,
)

VALUE: Final = 2  # where in a slot its values begin
BLOCK: Final = 1024  # words looked up at a time
IN_BLOCK: Final = BLOCK - 1

_ROW: Final = 4
_ROW_ZERO: Final = 3  # with the allocator's usual headers, no row then straddles a cache line
_FIRST_SLOT: Final = _ROW_ZERO + _ROW  # row 0 matches no word, so that a cell of 0 is empty
_BYTES_PER_ROW: Final = 80  # the row, its cells in the index, and room to grow or to list the words
_CELL_MASK: Final = (1 << 32) - 1


@final
class WordSlots:
    def __init__(self, memory: i64) -> None:
        most_rows = min(max(memory // _BYTES_PER_ROW, i64(4 * BLOCK)), i64(1 << 28))
        self.most_used = _ROW * most_rows
        self.slots = vec[u64]([0] * _FIRST_SLOT)
        self.capacity: i64 = 0  # of `slots`
        self.used: i64 = _FIRST_SLOT
        self.index = vec[u32]([0] * 2)
        self.index_bits: u64 = 1
        self.words: i64 = 0
        self.word_bytes: i64 = 0
        # Each table scatters in its own way, so that no text can be made to pile words up.
        self.multiplier = u64(SystemRandom().getrandbits(64) | 1)
        self.fetched: u64 = 0  # keeps the loads that warm the cache from being optimised away
        self.keys = vec[u64]([0] * (2 * BLOCK))
        self.probes = vec[u64]([0] * BLOCK)  # see `_probe`
        self.found = vec[i32]([0] * BLOCK)
        self.collisions = vec[i32]([0] * BLOCK)
        self.added = vec[i32]([0] * BLOCK)  # the places in `found` of the words that were new
        self.added_count: i64 = 0
        # For a length up to 15, the bits that its bytes fill in the first and the second integer.
        self.masks = vec[u64]([0] * 32)
        for length in range(i64(16)):
            self.masks[2 * length] = low_bytes(length)
            self.masks[2 * length + 1] = low_bytes(length - 8)

    def clear(self) -> None:
        index = self.index
        for cell in range(len(index)):
            index[cell] = 0
        self.used = _FIRST_SLOT
        self.words = self.word_bytes = 0

    def make_room(self, words: i64, size: i64) -> bool:
        """Whether `words` new words of `size` bytes in all would fit. An empty table takes any."""
        wanted = self.used + _ROW * (words + min(words, size >> 4)) + (size >> 3)
        if wanted > self.most_used and self.words > 0:
            return False
        if wanted > len(self.slots):
            self._lengthen(wanted)
        return True

    def locate(
        self, data: bytes, bounds: vec[i32], first: i64, chosen: vec[i32], count: i64
    ) -> None:
        """Set `found[k]` to the slot of word `first + chosen[k]`, adding those that are new.

        Needs `make_room` first, `count` at most `BLOCK`, and no empty word. A slot is a word's
        until the table is cleared.
        """
        # One short loop for each stage, since a cache miss takes as long as thirty hits unless
        # many are under way at once.
        self._make_keys(data, bounds, first, chosen, count)
        self._guess_slots(count)
        collision_count = self._list_collisions(count)
        self._guess_again(collision_count)
        self.added_count = 0
        for collision in range(collision_count):
            place = i64(self.collisions[collision])
            word = first + i64(chosen[place])
            slot = self._slot_of(data, i64(bounds[word]), i64(bounds[word + 1]), place)
            self.found[place] = i32(slot)

    def _make_keys(
        self, data: bytes, bounds: vec[i32], first: i64, chosen: vec[i32], count: i64
    ) -> None:
        masks, keys, probes = self.masks, self.keys, self.probes
        assert len(masks) == 32
        assert len(keys) == 2 * BLOCK
        assert len(probes) == len(chosen) == BLOCK
        assert count <= BLOCK
        multiplier, bits = self.multiplier, self.index_bits
        for place in range(count):
            word = first + i64(chosen[place])
            start, end = i64(bounds[word]), i64(bounds[word + 1])
            length = end - start
            if u64(length) <= LONGEST_INLINE:  # as `key_of`, with the masks looked up
                low = read_u64_le(data, start) & masks[2 * length]
                high = read_u64_le(data, start + 8) & masks[2 * length + 1] | u64(length) << 56
            else:
                low, high = key_of(data, start, end)
            keys[2 * place], keys[2 * place + 1] = low, high
            probes[place] = _probe(low, high, multiplier, bits)

    def _guess_slots(self, count: i64) -> None:
        """Set `found` to the slot that each word's first cell names, or to row 0."""
        index, probes, found = self.index, self.probes, self.found
        assert len(probes) == BLOCK
        assert len(found) == BLOCK
        assert count <= BLOCK
        cells = u64(len(index))
        for place in range(count):
            cell = i64(probes[place] >> 32)
            assert_within(cell, len(index))
            row = u64(index[cell]) ^ probes[place] & _CELL_MASK
            found[place] = i32(_ROW_ZERO + _ROW * row * u64(row < cells))

    def _list_collisions(self, count: i64) -> i64:
        """List the words that were guessed wrongly, or are long."""
        slots, keys, found, collisions = self.slots, self.keys, self.found, self.collisions
        assert len(keys) == 2 * BLOCK
        assert len(found) == len(collisions) == BLOCK
        assert count <= BLOCK
        fetched: u64 = 0
        for place in range(count):
            fetched ^= slots[i64(found[place])]
        self.fetched = fetched
        collision_count: i64 = 0
        for place in range(count):
            slot, high = i64(found[place]), keys[2 * place + 1]
            assert_within(slot, len(slots))
            differences = slots[slot] ^ keys[2 * place] | slots[slot + 1] ^ high | high & LONG
            collisions[collision_count & IN_BLOCK] = i32(place)
            collision_count += i64(differences != 0)
        return collision_count

    def _guess_again(self, collision_count: i64) -> None:
        """Move the collisions' probes past other words' cells, and fetch their likely slots."""
        index, probes, found, collisions = self.index, self.probes, self.found, self.collisions
        cells = u64(len(index))
        for collision in range(collision_count):
            place = i64(collisions[collision])
            probe = probes[place]
            while (cell := u64(index[i64(probe >> 32)])) != 0:
                if cell ^ probe & _CELL_MASK < cells:
                    break
                probe = _next_probe(probe, cells)
            probes[place], found[place] = probe, i32(_ROW_ZERO + _ROW * (cell & cells - 1))
        slots = self.slots
        fetched: u64 = 0
        for collision in range(collision_count):
            slot = i64(found[i64(collisions[collision])])
            fetched ^= slots[slot] ^ slots[slot + _ROW]
        self.fetched = fetched

    def _slot_of(self, data: bytes, start: i64, end: i64, place: i64) -> i64:
        """The slot of a word whose key and probe are known. A new word takes the next free."""
        probe, low, high = self.probes[place], self.keys[2 * place], self.keys[2 * place + 1]
        cells = u64(len(self.index))
        while (cell := u64(self.index[i64(probe >> 32)])) != 0:
            if (row := cell ^ probe & _CELL_MASK) < cells:
                slot = _ROW_ZERO + _ROW * i64(row)
                if (
                    self.slots[slot] == low
                    and self.slots[slot + 1] == high
                    and (high < LONG or self._holds(slot + _ROW, data, start, end))
                ):
                    return slot
            probe = _next_probe(probe, cells)
        slot = self.used
        self.index[i64(probe >> 32)] = _cell(probe, slot)
        self.slots[slot], self.slots[slot + 1] = low, high
        self.slots[slot + VALUE] = self.slots[slot + VALUE + 1] = 0
        if high >= LONG:
            self._store(slot + _ROW, data, start, end)
        self.used = slot + _extent(high)
        self.added[self.added_count] = i32(place)
        self.added_count += 1
        self.words += 1
        self.word_bytes += end - start
        return slot

    def fetch(self, listed: vec[i32], first: i64, last: i64) -> None:
        """Bring some slots, and the start of their long words, into the processor's cache."""
        slots = self.slots
        fetched: u64 = 0
        for place in range(first, last):
            slot = i64(listed[place])
            fetched ^= slots[slot] ^ slots[min(slot + _ROW, len(slots) - 1)]
        self.fetched = fetched

    def occupied(self) -> vec[i32]:
        slots = self.slots
        listed = vec[i32]([0] * self.words)
        slot: i64 = _FIRST_SLOT
        for place in range(len(listed)):
            listed[place] = i32(slot)
            slot += _extent(slots[slot + 1])
        return listed

    def hash_at(self, slot: i64) -> u64:
        """What `word_hash` gives for the word in a slot."""
        return hash_of_key(self.slots[slot], self.slots[slot + 1])

    def write_word(self, slot: i64, out: BytesWriter) -> None:
        high = self.slots[slot + 1]
        size: i64 = len(out)
        if high >= LONG:
            size += i64(high - LONG)
            slot += _ROW
            while i64(len(out)) < size:
                write_u64_le(out, self.slots[slot])
                slot += 1
        else:
            size += i64(high >> 56)
            write_u64_le(out, self.slots[slot])
            write_u64_le(out, high)
        out.truncate(size)

    def _store(self, at: i64, data: bytes, start: i64, end: i64) -> None:
        while start < end:
            self.slots[at] = eight_bytes(data, start, end)
            at += 1
            start += 8

    def _holds(self, at: i64, data: bytes, start: i64, end: i64) -> bool:
        while start < end:
            if self.slots[at] != eight_bytes(data, start, end):
                return False
            at += 1
            start += 8
        return True

    def _lengthen(self, wanted: i64) -> None:
        if wanted > self.capacity:
            self.capacity = self.most_used
            while self.capacity >> 2 >= wanted:
                self.capacity >>= 2
            self.capacity = max(self.capacity, wanted)
            held: Any = self.slots  # from a buffer, the rest of the capacity is left untouched
            self.slots = vec[u64](memoryview(held), capacity=self.capacity)
            prefer_huge_pages(self.slots, 8 * self.capacity)
        length = min(wanted + _ROW * BLOCK, self.capacity)
        self.slots = extend(self.slots, vec[u64]([0] * (length - len(self.slots))))
        if 2 * length > _ROW * len(self.index):
            self._rebuild_index(2 * length // _ROW)

    def _rebuild_index(self, least_cells: i64) -> None:
        while i64(1) << i64(self.index_bits) <= least_cells:
            self.index_bits += 1
        self.index = vec[u32]()  # the old one goes before the new one comes
        cells = u64(1) << self.index_bits
        zeros = vec[u32]([0] * min(i64(cells), i64(BLOCK)))
        held: Any = zeros
        index = vec[u32](memoryview(held), capacity=i64(cells))
        prefer_huge_pages(index, 4 * i64(cells))
        while len(index) < i64(cells):
            index = extend(index, zeros)
        self.index = index
        slots, probes, found = self.slots, self.probes, self.found
        slot: i64 = _FIRST_SLOT
        while slot < self.used:
            count: i64 = 0
            while count < BLOCK and slot < self.used:
                probe = _probe(slots[slot], slots[slot + 1], self.multiplier, self.index_bits)
                probes[count], found[count] = probe, i32(slot)
                count += 1
                slot += _extent(slots[slot + 1])
            fetched: u32 = 0
            for place in range(count):
                fetched ^= index[i64(probes[place] >> 32)]
            self.fetched = u64(fetched)
            for place in range(count):
                probe = probes[place]
                while index[i64(probe >> 32)] != 0:
                    probe = _next_probe(probe, cells)
                index[i64(probe >> 32)] = _cell(probe, i64(found[place]))


def _extent(high: u64) -> i64:
    """How many integers a word takes, given the second half of its key."""
    if high < LONG:  # a branch, so that a walk over the slots need not wait for each
        return _ROW
    return _ROW + _ROW * (i64(high - LONG) + 31 >> 5)


def _probe(low: u64, high: u64, multiplier: u64, index_bits: u64) -> u64:
    """Which cell to look at, above 32 bits that are the word's cell less its row."""
    folded = low ^ high * MIX_TWO
    return (folded ^ folded >> 29) * multiplier >> 32 << index_bits


def _next_probe(probe: u64, cells: u64) -> u64:
    return probe + (1 << 32) & (cells << 32) - 1


def _cell(probe: u64, slot: i64) -> u32:
    return u32(probe & _CELL_MASK | u64(slot // _ROW))
