"""A small memo that counts short words, so that most of a text never reaches the large table.

Each word has one place, and the last word to be remembered there keeps it. A key is the word's
bytes, filled up to eight with 0xFF, which UTF-8 never holds. The longer keys of `HotWords` do not
pay here, where a table is soon cleared.
"""

from typing import Final, final

from librt.strings import read_u64_le
from librt.vecs import vec
from mypy_extensions import i32, i64, u32, u64

from mmbpe.kernels.hot_words import IN_HALF_WINDOW, WINDOW, windowed
from mmbpe.kernels.word_keys import MIX_ONE, low_bytes
from mmbpe.kernels.word_slots import BLOCK, IN_BLOCK, VALUE, WordSlots

MOST_HITS: Final = (1 << 32) - 1  # between two calls of `hand_over`

_PLACE_BITS: Final = 14  # a quarter of a megabyte, to stay in the processor's cache
_CELLS: Final = 2 << _PLACE_BITS
_TOO_LONG: Final = 9
_KEY_OF_THE_LONG: Final[u64] = 0xFFFFFFFFFFFFFFFF
_NO_KEY: Final = 0xFF


@final
class HotCounts:
    def __init__(self) -> None:
        self.cells = vec[u64]([_NO_KEY] * _CELLS)  # a key, then its value
        for place in range(i64(0), i64(_CELLS), 2):
            self.cells[place + 1] = 0
        self.fillings = vec[u64]([_KEY_OF_THE_LONG] * (_TOO_LONG + 1))  # by length
        for length in range(i64(_TOO_LONG)):
            self.fillings[length] = ~low_bytes(length)
        self.window = vec[i32]([0] * WINDOW)
        self.evicted = vec[u64]([0] * BLOCK)
        self.missed = vec[i32]([0] * BLOCK)

    def count(self, data: bytes, bounds: vec[i32], first: i64, count: i64) -> i64:
        """Count word `first + k` in its value's low half, or list k in `missed`. Counts those."""
        bounds, first = windowed(bounds, first, count, self.window)
        cells, fillings, missed = self.cells, self.fillings, self.missed
        assert len(cells) == _CELLS
        assert len(fillings) == _TOO_LONG + 1
        assert len(missed) == BLOCK
        assert len(bounds) >= WINDOW
        assert count <= BLOCK
        first &= IN_HALF_WINDOW
        start = i64(u32(bounds[first]))  # unsigned, which spares the check for a negative index
        misses: i64 = 0
        for index in range(count):
            end = i64(u32(bounds[first + index + 1]))
            filling = fillings[i64(min(u64(end - start), u64(_TOO_LONG)))]
            key, start = read_u64_le(data, start) | filling, end
            place = _place(key)
            is_hit = i64(cells[place] == key)
            cells[place + 1] += u64(is_hit)
            missed[misses & IN_BLOCK] = i32(index)
            misses += 1 - is_hit
        return misses

    def count_missed(self, misses: i64, table: WordSlots) -> None:
        """Count the missed words in `table`, which has just located them, and remember them.

        A value's high half is the word's slot, which gets the count when the word loses its place.
        """
        cells, fillings, evicted = self.cells, self.fillings, self.evicted
        keys, found, slots = table.keys, table.found, table.slots
        assert len(cells) == _CELLS
        assert len(fillings) == _TOO_LONG + 1
        assert len(keys) == 2 * BLOCK
        assert len(found) == BLOCK
        assert len(evicted) == BLOCK
        assert misses <= BLOCK
        for miss in range(misses):
            slots[i64(found[miss]) + VALUE] += 1
        count: i64 = 0
        for miss in range(misses):
            key = _kept_key(keys[2 * miss] | fillings[_length(keys[2 * miss + 1])])
            place = _place(key)
            evicted[count & IN_BLOCK] = value = cells[place + 1]
            count += i64(value & MOST_HITS != 0)  # most have no hits, and need no visit
            cells[place], cells[place + 1] = key, u64(i64(found[miss])) << 32
        assert count <= BLOCK
        for index in range(count):
            slots[i64(evicted[index] >> 32) + VALUE] += evicted[index] & MOST_HITS

    def hand_over(self, table: WordSlots) -> None:
        """Move every count to `table`."""
        cells, slots = self.cells, table.slots
        for place in range(i64(0), i64(_CELLS), 2):
            if (hits := cells[place + 1] & MOST_HITS) != 0:
                slots[i64(cells[place + 1] >> 32) + VALUE] += hits
                cells[place + 1] -= hits


def _length(high_key: u64) -> i64:
    return i64(min(high_key >> 56, u64(_TOO_LONG)))


def _kept_key(key: u64) -> u64:
    """A long word clears one place instead, which takes no branch."""
    return _NO_KEY + (key - _NO_KEY) * u64(key != _KEY_OF_THE_LONG)


def _place(key: u64) -> i64:
    return i64(key * MIX_ONE >> 63 - _PLACE_BITS) & _CELLS - 2
