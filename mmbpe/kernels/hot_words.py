"""A small memo of short words, which answers most of a text before the large table is asked.

Each word has one place, and the last word to be remembered there keeps it. A key is the word's
bytes, filled up to eight with 0xFF, which UTF-8 never holds.
"""

from typing import Final, final

from librt.strings import read_u64_le
from librt.vecs import vec
from mypy_extensions import i32, i64, u64

from mmbpe.kernels.buffers import assert_within
from mmbpe.kernels.word_keys import MIX_ONE
from mmbpe.kernels.word_slots import BLOCK, IN_BLOCK

_PLACE_BITS: Final = 14  # a quarter of a megabyte, to stay in the processor's cache
_CELLS: Final = 2 << _PLACE_BITS
_TOO_LONG: Final = 9
_KEY_OF_THE_LONG: Final[u64] = 0xFFFFFFFFFFFFFFFF
_NO_KEY: Final = 0xFF


@final
class HotWords:
    def __init__(self) -> None:
        self.cells = vec[u64]([_NO_KEY] * _CELLS)  # a key, then its value
        self.fillings = vec[u64]([_KEY_OF_THE_LONG] * 16)  # by length
        for length in range(i64(_TOO_LONG)):
            self.fillings[length] = _KEY_OF_THE_LONG << u64(8 * length)
        self.keys = vec[u64]([0] * BLOCK)
        self.values = vec[u64]([0] * BLOCK)
        self.missed = vec[i32]([0] * BLOCK)
        self.answers = vec[u64]([0] * BLOCK)  # for the caller to fill: a value for each missed word

    def look_up(self, data: bytes, bounds: vec[i32], first: i64, count: i64) -> i64:
        """Set `values[k]` for word `first + k`, or list k in `missed`. Returns how many missed."""
        cells, keys, values, missed = self.cells, self.keys, self.values, self.missed
        fillings = self.fillings
        assert len(cells) == _CELLS
        assert len(keys) == BLOCK
        assert len(values) == BLOCK
        assert len(missed) == BLOCK
        assert len(fillings) == 16
        assert count <= BLOCK
        misses: i64 = 0
        start = i64(bounds[first])
        for index in range(count):
            first += 1
            assert_within(first, len(bounds))
            end = i64(bounds[first])
            key = read_u64_le(data, start) | fillings[i64(min(u64(end - start), u64(_TOO_LONG)))]
            place = _place(key)
            keys[index], values[index] = key, cells[place + 1]
            missed[misses & IN_BLOCK] = i32(index)
            misses += i64(cells[place] != key)
            start = end
        return misses

    def answer(self, misses: i64, most: u64) -> None:
        """Give the missed words their `answers`, and remember those that are at most `most`."""
        cells, keys, values = self.cells, self.keys, self.values
        missed, answers = self.missed, self.answers
        assert len(cells) == _CELLS
        assert len(keys) == BLOCK
        assert len(values) == BLOCK
        assert len(missed) == BLOCK
        assert len(answers) == BLOCK
        assert misses <= BLOCK
        for miss in range(misses):
            index, value = i64(missed[miss]) & IN_BLOCK, answers[miss]
            values[index] = value
            key = keys[index]
            is_kept = u64(value <= most) & u64(key != _KEY_OF_THE_LONG)
            key = _NO_KEY + (key - _NO_KEY) * is_kept  # the others clear one place, with no branch
            cells[_place(key)], cells[_place(key) + 1] = key, value


def _place(key: u64) -> i64:
    return i64(key * MIX_ONE >> (64 - _PLACE_BITS)) * 2
