"""A small memo of short words, which answers most of a text before the large table is asked.

Each word has one place, and the last word to be remembered there keeps it. A key is the word's
bytes, filled up to eight with 0xFF, which UTF-8 never holds. A memo either gives its words' values
or counts them.
"""

from typing import Final, final

from librt.strings import read_u64_le
from librt.vecs import vec
from mypy_extensions import i32, i64, u32, u64

from mmbpe.kernels.word_keys import MIX_ONE, low_bytes
from mmbpe.kernels.word_slots import BLOCK, IN_BLOCK, VALUE, WordSlots

MOST_HITS: Final = (1 << 32) - 1  # between two calls of `hand_over`

_PLACE_BITS: Final = 14  # a quarter of a megabyte, to stay in the processor's cache
_CELLS: Final = 2 << _PLACE_BITS
_IN_WINDOW: Final = (1 << 13) - 1  # bounds up to here, such as a scanner's, are read with no check
_TOO_LONG: Final = 9
_KEY_OF_THE_LONG: Final[u64] = 0xFFFFFFFFFFFFFFFF
_NO_KEY: Final = 0xFF


@final
class HotWords:
    def __init__(self) -> None:
        self.cells = vec[u64]([_NO_KEY] * _CELLS)  # a key, then its value
        for place in range(i64(0), i64(_CELLS), 2):
            self.cells[place + 1] = 0
        self.fillings = vec[u64]([_KEY_OF_THE_LONG] * (_TOO_LONG + 1))  # by length
        for length in range(i64(_TOO_LONG)):
            self.fillings[length] = ~low_bytes(length)
        self.window = vec[i32]([0] * (_IN_WINDOW + 1))
        self.values = vec[u64]([0] * BLOCK)
        self.missed = vec[i32]([0] * BLOCK)

    def look_up(self, data: bytes, bounds: vec[i32], first: i64, count: i64) -> i64:
        """Set `values[k]` for word `first + k`, or list k in `missed`. Returns how many missed."""
        self._make_keys(data, bounds, first, count)
        cells, values, missed = self.cells, self.values, self.missed
        assert len(cells) == _CELLS
        assert len(values) == len(missed) == BLOCK
        assert count <= BLOCK
        misses: i64 = 0
        for index in range(count):
            key = values[index]
            place = _place(key)
            values[index] = cells[place + 1]
            missed[misses & IN_BLOCK] = i32(index)
            misses += i64(cells[place] != key)
        return misses

    def answer(self, misses: i64, table: WordSlots, most: u64) -> None:
        """Give the missed words their first values in `table`, which has just located them.

        Those that are at most `most` are remembered.
        """
        cells, values, missed, fillings = self.cells, self.values, self.missed, self.fillings
        keys, found, slots = table.keys, table.found, table.slots
        assert len(cells) == _CELLS
        assert len(fillings) == _TOO_LONG + 1
        assert len(keys) == 2 * BLOCK
        assert len(values) == len(missed) == len(found) == BLOCK
        assert misses <= BLOCK
        for miss in range(misses):
            value = values[i64(missed[miss]) & IN_BLOCK] = slots[i64(found[miss]) + VALUE]
            key = _kept_key(keys[2 * miss] | fillings[_length(keys[2 * miss + 1])], value <= most)
            cells[_place(key)], cells[_place(key) + 1] = key, value

    def count(self, data: bytes, bounds: vec[i32], first: i64, count: i64) -> i64:
        """As `look_up`, but a word that is here is counted, in the low half of its value."""
        self._make_keys(data, bounds, first, count)
        cells, keys, missed = self.cells, self.values, self.missed
        assert len(cells) == _CELLS
        assert len(keys) == len(missed) == BLOCK
        assert count <= BLOCK
        misses: i64 = 0
        for index in range(count):
            place = _place(keys[index])
            is_hit = i64(cells[place] == keys[index])
            cells[place + 1] += u64(is_hit)
            missed[misses & IN_BLOCK] = i32(index)
            misses += 1 - is_hit
        return misses

    def count_missed(self, misses: i64, table: WordSlots) -> None:
        """Count the missed words in `table`, which has just located them, and remember them.

        A value's high half is the word's slot, which gets the count when the word loses its place.
        """
        cells, fillings = self.cells, self.fillings
        keys, found, slots = table.keys, table.found, table.slots
        assert len(cells) == _CELLS
        assert len(fillings) == _TOO_LONG + 1
        assert len(keys) == 2 * BLOCK
        assert len(found) == BLOCK
        assert misses <= BLOCK
        for miss in range(misses):
            slot = i64(found[miss])
            slots[slot + VALUE] += 1
            key = _kept_key(keys[2 * miss] | fillings[_length(keys[2 * miss + 1])], True)
            place = _place(key)
            hits = cells[place + 1] & MOST_HITS
            # With none, as is usual, the word's slot is spared a visit.
            slots[i64(cells[place + 1] >> 32) * i64(hits != 0) + VALUE] += hits
            cells[place], cells[place + 1] = key, u64(slot) << 32

    def hand_over(self, table: WordSlots) -> None:
        """Move every count to `table`."""
        cells, slots = self.cells, table.slots
        for place in range(i64(0), i64(_CELLS), 2):
            if (hits := cells[place + 1] & MOST_HITS) != 0:
                slots[i64(cells[place + 1] >> 32) + VALUE] += hits
                cells[place + 1] -= hits

    def _make_keys(self, data: bytes, bounds: vec[i32], first: i64, count: i64) -> None:
        """In `values`. With a loop of their own, more of the lookups are under way at once."""
        if first + count > _IN_WINDOW or len(bounds) <= _IN_WINDOW:
            window = self.window
            for index in range(count + 1):
                window[index] = bounds[first + index]
            bounds, first = window, 0
        values, fillings = self.values, self.fillings
        assert len(values) == BLOCK
        assert len(fillings) == _TOO_LONG + 1
        assert len(bounds) > _IN_WINDOW
        assert count <= BLOCK
        start = i64(u32(bounds[first]))  # unsigned, which spares the check for a negative index
        for index in range(count):
            end = i64(u32(bounds[first + index + 1 & _IN_WINDOW]))
            filling = fillings[i64(min(u64(end - start), u64(_TOO_LONG)))]
            values[index] = read_u64_le(data, start) | filling
            start = end


def _length(high_key: u64) -> i64:
    return i64(min(high_key >> 56, u64(_TOO_LONG)))


def _kept_key(key: u64, is_wanted: bool) -> u64:
    """A word that is not kept clears one place instead, which takes no branch."""
    return _NO_KEY + (key - _NO_KEY) * (u64(is_wanted) & u64(key != _KEY_OF_THE_LONG))


def _place(key: u64) -> i64:
    return i64(key * MIX_ONE >> 63 - _PLACE_BITS) & _CELLS - 2
