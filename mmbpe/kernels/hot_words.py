"""A small memo of short words, which answers most of a text before the large table is asked.

Each word has one place, and the last word to be remembered there keeps it. A key is the word's
bytes, filled up to eight with 0xFF, which UTF-8 never holds.
"""

from typing import Final, final

from librt.strings import read_u64_le
from librt.vecs import vec
from mypy_extensions import i32, i64, u32, u64

from mmbpe.kernels.word_keys import MIX_ONE, low_bytes
from mmbpe.kernels.word_slots import BLOCK, IN_BLOCK

_PLACE_BITS: Final = 14  # a quarter of a megabyte, to stay in the processor's cache
_TOO_LONG: Final = 9
_CELLS: Final = 2 << _PLACE_BITS
_IN_WINDOW: Final = (1 << 13) - 1  # bounds up to here, such as a scanner's, are read with no check
_KEY_OF_THE_LONG: Final[u64] = 0xFFFFFFFFFFFFFFFF
_NO_KEY: Final = 0xFF


@final
class HotWords:
    def __init__(self) -> None:
        self.cells = vec[u64]([_NO_KEY] * _CELLS)  # a key, then its value
        self.fillings = vec[u64]([_KEY_OF_THE_LONG] * (_TOO_LONG + 1))  # by length
        for length in range(i64(_TOO_LONG)):
            self.fillings[length] = ~low_bytes(length)
        self.window = vec[i32]([0] * (_IN_WINDOW + 1))
        self.values = vec[u64]([0] * BLOCK)
        self.missed = vec[i32]([0] * BLOCK)
        self.answers = vec[u64]([0] * BLOCK)  # for the caller to fill: a value for each missed word

    def look_up(self, data: bytes, bounds: vec[i32], first: i64, count: i64) -> i64:
        """Set `values[k]` for word `first + k`, or list k in `missed`. Returns how many missed."""
        if first + count > _IN_WINDOW or len(bounds) <= _IN_WINDOW:
            window = self.window
            for index in range(count + 1):
                window[index] = bounds[first + index]
            bounds, first = window, 0
        self._make_keys(data, bounds, first, count)
        cells, values, missed = self.cells, self.values, self.missed
        assert len(cells) == _CELLS
        assert len(values) == BLOCK
        assert len(missed) == BLOCK
        assert count <= BLOCK
        misses: i64 = 0
        for index in range(count):
            key = values[index]
            place = _place(key)
            values[index] = cells[place + 1]
            missed[misses & IN_BLOCK] = i32(index)
            misses += i64(cells[place] != key)
        return misses

    def _make_keys(self, data: bytes, bounds: vec[i32], first: i64, count: i64) -> None:
        """In `values`. With a loop of their own, more of the lookups are under way at once."""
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

    def answer(self, misses: i64, table_keys: vec[u64], most: u64) -> None:
        """Give the missed words their `answers`, and remember those that are at most `most`.

        `table_keys` are the `keys` of the `WordSlots` that located them.
        """
        cells, values, missed, answers = self.cells, self.values, self.missed, self.answers
        assert len(cells) == _CELLS
        fillings = self.fillings
        assert len(fillings) == _TOO_LONG + 1
        assert len(table_keys) == 2 * BLOCK
        assert len(values) == BLOCK
        assert len(missed) == BLOCK
        assert len(answers) == BLOCK
        assert misses <= BLOCK
        for miss in range(misses):
            value = values[i64(missed[miss]) & IN_BLOCK] = answers[miss]
            length = i64(min(table_keys[2 * miss + 1] >> 56, u64(_TOO_LONG)))
            key = table_keys[2 * miss] | fillings[length]
            is_kept = u64(value <= most) & u64(key != _KEY_OF_THE_LONG)
            key = _NO_KEY + (key - _NO_KEY) * is_kept  # the others clear one place, with no branch
            cells[_place(key)], cells[_place(key) + 1] = key, value


def _place(key: u64) -> i64:
    return i64(key * MIX_ONE >> 63 - _PLACE_BITS) & _CELLS - 2
