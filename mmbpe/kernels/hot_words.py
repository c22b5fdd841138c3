"""A memo of words of up to 15 bytes, which answers most of a text before the large table is asked.

Each word has one place, and the last word to be remembered there keeps it. A place is a copy of the
word's slot in `WordSlots`. It takes one cache miss to reach, where the slot takes two.
"""

from typing import Final, final

from librt.strings import read_u64_le
from librt.vecs import extend, vec
from mypy_extensions import i32, i64, u32, u64

from mmbpe.kernels.buffers import address_of, prefer_huge_pages
from mmbpe.kernels.word_keys import LONG, MIX_ONE, low_bytes
from mmbpe.kernels.word_slots import BLOCK, IN_BLOCK, VALUE, WordSlots

_PLACE_BITS: Final = 17
_ROW: Final = 4
_IN_CELLS: Final = (_ROW << _PLACE_BITS) - 1
_CELLS: Final = _IN_CELLS + _ROW
_TOO_LONG: Final = 16  # such a word is sought by a key that none has
_LENGTHS: Final = _TOO_LONG + 1

MEMO_BYTES: Final = 8 * _ROW << _PLACE_BITS
WINDOW: Final = 1 << 13
IN_HALF_WINDOW: Final = (WINDOW >> 1) - 1


@final
class HotWords:
    def __init__(self) -> None:
        zeros = memoryview(bytes(8 * BLOCK)).cast("Q")
        cells = vec[u64](zeros[: _CELLS % BLOCK], capacity=_CELLS)
        prefer_huge_pages(cells, MEMO_BYTES)
        while len(cells) < _CELLS:
            cells = extend(cells, zeros)
        self.cells = cells
        self.row_zero = -address_of(cells) >> 3 & _ROW - 1  # so no row straddles a cache line
        # By length: the bits that a word fills in each half of its key, and the key's top byte.
        self.masks = vec[u64]([0] * (3 * _LENGTHS))
        for length in range(i64(_TOO_LONG)):
            self.masks[length] = low_bytes(length)
            self.masks[_LENGTHS + length] = low_bytes(length - 8)
            self.masks[2 * _LENGTHS + length] = u64(length) << 56
        self.masks[2 * _LENGTHS + _TOO_LONG] = LONG
        self.window = vec[i32]([0] * WINDOW)
        self.values = vec[u64]([0] * (2 * BLOCK))
        self.rows = vec[i32]([0] * BLOCK)
        self.missed = vec[i32]([0] * BLOCK)
        self.fetched: u64 = 0  # as in `WordSlots`

    def clear(self) -> None:
        cells = self.cells
        for cell in range(len(cells)):
            cells[cell] = 0

    def look_up(self, data: bytes, bounds: vec[i32], first: i64, count: i64) -> i64:
        """Set the kth two `values` for word `first + k`, or list k in `missed`. Counts those."""
        self._find_rows(data, bounds, first, count)
        cells, values, missed, rows = self.cells, self.values, self.missed, self.rows
        assert len(cells) == _CELLS
        assert len(values) == 2 * BLOCK
        assert len(missed) == BLOCK
        assert len(rows) == BLOCK
        assert count <= BLOCK
        fetched: u64 = 0
        for index in range(count):  # so short a loop has many cache misses under way at once
            fetched ^= cells[i64(rows[index]) & _IN_CELLS]
        self.fetched = fetched
        misses: i64 = 0
        for index in range(count):
            row = i64(rows[index]) & _IN_CELLS
            differences = cells[row] ^ values[2 * index] | cells[row + 1] ^ values[2 * index + 1]
            values[2 * index], values[2 * index + 1] = cells[row + VALUE], cells[row + VALUE + 1]
            missed[misses & IN_BLOCK] = i32(index)
            misses += i64(differences != 0)
        return misses

    def answer(self, misses: i64, table: WordSlots) -> None:
        """Give the missed words their values in `table`, which has just located them."""
        cells, values, missed, rows = self.cells, self.values, self.missed, self.rows
        keys, found, slots = table.keys, table.found, table.slots
        assert len(cells) == _CELLS
        assert len(keys) == len(values) == 2 * BLOCK
        assert len(missed) == len(found) == len(rows) == BLOCK
        assert misses <= BLOCK
        for miss in range(misses):
            slot, index = i64(found[miss]), i64(missed[miss]) & IN_BLOCK
            one, two = slots[slot + VALUE], slots[slot + VALUE + 1]
            values[2 * index], values[2 * index + 1] = one, two
            row = i64(rows[index]) & _IN_CELLS
            cells[row], cells[row + 1] = keys[2 * miss], keys[2 * miss + 1]
            cells[row + VALUE], cells[row + VALUE + 1] = one, two

    def _find_rows(self, data: bytes, bounds: vec[i32], first: i64, count: i64) -> None:
        """Put the words' keys in `values`, and their places in `rows`."""
        bounds, first = windowed(bounds, first, count, self.window)
        keys, masks, rows, row_zero = self.values, self.masks, self.rows, self.row_zero
        assert len(keys) == 2 * BLOCK
        assert len(masks) == 3 * _LENGTHS
        assert len(rows) == BLOCK
        assert len(bounds) >= WINDOW
        assert count <= BLOCK
        first &= IN_HALF_WINDOW
        start = i64(u32(bounds[first]))  # unsigned, which spares the check for a negative index
        for index in range(count):
            end = i64(u32(bounds[first + index + 1]))
            length = i64(min(u64(end - start), u64(_TOO_LONG)))
            high, low = read_u64_le(data, start + 8), read_u64_le(data, start)
            low &= masks[length]
            high = high & masks[_LENGTHS + length] | masks[2 * _LENGTHS + length]
            keys[2 * index], keys[2 * index + 1] = low, high
            rows[index] = i32(row_zero + _ROW * i64((low ^ high) * MIX_ONE >> 64 - _PLACE_BITS))
            start = end


def windowed(bounds: vec[i32], first: i64, count: i64, window: vec[i32]) -> tuple[vec[i32], i64]:
    """A block's bounds, starting in the first half of `WINDOW` cells, where reads need no check.

    A scanner's are such already. Others are copied to `window`.
    """
    if first <= IN_HALF_WINDOW and len(bounds) >= WINDOW:
        return bounds, first
    for index in range(count + 1):
        window[index] = bounds[first + index]
    return window, 0
