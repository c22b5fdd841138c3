"""Numbers the distinct fragments of words, and sums their weights."""

from typing import Final, final

from librt.strings import BytesWriter, read_u64_le, write_i16_le, write_i32_le
from librt.vecs import vec
from mypy_extensions import i32, i64, u64

from mmbpe.kernels.buffers import Array, assert_within
from mmbpe.kernels.hot_pairs import POSITION, HotPairs
from mmbpe.kernels.pairs import BREAK
from mmbpe.kernels.word_keys import MIX_ONE, PADDING
from mmbpe.kernels.word_slots import BLOCK, IN_BLOCK, VALUE, WordSlots

_MEMO_BITS: Final = 14
_MEMO_CELLS: Final = 3 << _MEMO_BITS
_NUMBER: Final = (1 << 31) - 1
_TOO_LONG: Final = 9
_KEY_OF_THE_LONG: Final[u64] = 0xFFFFFFFFFFFFFFFF
_NO_KEY: Final[u64] = 0xFFFFFFFFFFFFFFFE


@final
class FragmentCounts:
    """A fragment's slot holds its weight, then its number: how many others came before it.

    A memo in front of the table answers most short fragments. An entry has a key, which is their
    bytes filled up with ones, then `slot << 32 | number`, then the weight that the slot is owed.
    """

    def __init__(self, memory: i64, width: i64) -> None:
        """A symbol takes `width` bytes in the table: 2 or 4."""
        self.table = WordSlots(memory)
        self.width = width
        self.memo = vec[u64]([0] * _MEMO_CELLS)
        self._settle_memo()
        self.fillings = vec[u64]([_KEY_OF_THE_LONG] * 16)  # by length
        for length in range(i64(8)):
            self.fillings[length] = _KEY_OF_THE_LONG << u64(8 * length)
        self.fillings[8] = 0
        # Of the fragments in the last page:
        self.edges = vec[i64]()
        self.numbers = vec[i32]()
        self.lengths = vec[i32]()
        # Of a block of them:
        self.keys = vec[u64]([0] * BLOCK)
        self.weights = vec[u64]([0] * BLOCK)
        self.found = vec[u64]([0] * BLOCK)  # their numbers, or all ones if not in the memo
        self.bounds = vec[i32]([0] * (2 * BLOCK))  # a start and an end for each, in bytes
        self.missed = vec[i32]([0] * BLOCK)  # places in `bounds`

    def __len__(self) -> int:
        return self.table.words

    def symbols(self) -> int:
        """Of all fragments, with a BREAK after each."""
        return self.table.word_bytes // self.width + self.table.words

    def clear(self) -> None:
        self._settle_memo()
        self.table.clear()

    def add(self, symbols: Array, weights: Array, hot: HotPairs) -> bool:
        """Add the fragments of a stream of words (int32) with their weights (int64).

        Adds none, and returns False, if they might not fit. An empty table takes any.
        """
        self.edges, self.lengths = vec[i64](), vec[i32]()  # the old go before the new come
        self.edges = hot.edges_in(symbols)
        count = len(self.edges) >> 1
        if not self.table.make_room(count, self.width * self._measure(count)):
            return False
        data = b"".join((symbols.astype(f"<i{self.width}", copy=False), PADDING))
        word_weights = vec[i64](weights)
        self.numbers = vec[i32]([0] * count)
        for first in range(0, count, BLOCK):
            size = min(count - first, i64(BLOCK))
            self._make_keys(data, word_weights, first, size)
            self._ask_table(data, first, self._ask_memo(first, size))
        return True

    def places(self) -> tuple[vec[i32], vec[i32]]:
        """Of the fragments that were added last, as `FragmentBook.splice` takes them."""
        return self.numbers, self.lengths

    def entries(self) -> vec[i32]:
        """A handle on each fragment, in the order of their numbers."""
        self._settle_memo()
        return self.table.occupied()

    def listed(self, entries: Array) -> tuple[bytes, vec[i64]]:
        """These fragments as a stream of words, `width` bytes a symbol, and their weights."""
        slots = vec[i32](entries)
        weights = vec[i64]([0] * len(slots))
        data = BytesWriter()
        for place in range(len(slots)):
            self.table.write_word(i64(slots[place]), data)
            if self.width == 2:
                write_i16_le(data, BREAK)
            else:
                write_i32_le(data, BREAK)
            weights[place] = i64(self.table.slots[i64(slots[place]) + VALUE])
        return data.getvalue(), weights

    def _measure(self, count: i64) -> i64:
        """Set `lengths`, and return how many symbols the fragments have."""
        edges = self.edges
        lengths = self.lengths = vec[i32]([0] * (2 * count))
        total: i64 = 0
        end: i64 = 0
        for index in range(0, len(lengths) - 1, 2):
            assert_within(index + 1, len(edges))
            start, last_end = (edges[index] & POSITION) - 1, end
            end = edges[index + 1] & POSITION
            lengths[index], lengths[index + 1] = i32(start - last_end), i32(end - start)
            total += end - start
        return total

    def _make_keys(self, data: bytes, word_weights: vec[i64], first: i64, count: i64) -> None:
        fillings, edges, width = self.fillings, self.edges, self.width
        keys, weights, bounds = self.keys, self.weights, self.bounds
        assert len(fillings) == 16
        assert len(keys) == BLOCK
        assert len(weights) == BLOCK
        assert len(bounds) == 2 * BLOCK
        assert count <= BLOCK
        for place in range(count):
            second = edges[2 * (first + place)]
            start = (second - 1) * width & _NUMBER
            end = edges[2 * (first + place) + 1] * width & _NUMBER
            bounds[2 * place], bounds[2 * place + 1] = i32(start), i32(end)
            filling = fillings[i64(min(u64(end - start), u64(_TOO_LONG)))]
            keys[place] = read_u64_le(data, start) | filling
            weights[place] = u64(word_weights[second >> 32])

    def _ask_memo(self, first: i64, count: i64) -> i64:
        """Count the fragments that it knows, and return how many were `missed`."""
        memo, keys, found, missed = self.memo, self.keys, self.found, self.missed
        weights, numbers = self.weights, self.numbers
        assert len(memo) == _MEMO_CELLS
        assert len(keys) == BLOCK
        assert len(found) == BLOCK
        assert len(missed) == BLOCK
        assert len(weights) == BLOCK
        assert count <= BLOCK
        for place in range(count):
            cell = _cell_of(keys[place])
            found[place] = memo[cell + 1] | u64(memo[cell] == keys[place]) - 1
        misses: i64 = 0
        for place in range(count):
            is_missed = found[place] >> 63
            cell, weight = _cell_of(keys[place]), weights[place] & is_missed - 1
            memo[cell + 2] += weight
            numbers[first + place] = i32(found[place] & _NUMBER)
            missed[misses & IN_BLOCK] = i32(2 * place)
            misses += i64(is_missed)
        return misses

    def _ask_table(self, data: bytes, first: i64, misses: i64) -> None:
        table = self.table
        first_new = table.words
        table.locate(data, self.bounds, 0, self.missed, misses)
        slots, located = table.slots, table.found
        for new in range(table.added_count):
            slots[i64(located[i64(table.added[new])]) + VALUE + 1] = u64(first_new + new)
        memo, keys, missed = self.memo, self.keys, self.missed
        weights, numbers = self.weights, self.numbers
        assert len(memo) == _MEMO_CELLS
        assert len(keys) == BLOCK
        assert len(weights) == BLOCK
        for miss in range(misses):
            place, slot = i64(missed[miss]) >> 1 & IN_BLOCK, i64(located[miss])
            weight, value = weights[place], slot + VALUE
            assert_within(value, len(slots))
            slots[value] += weight
            number = slots[value + 1]
            numbers[first + place] = i32(number & _NUMBER)
            # An entry that was of use since it came is settled, and stays for one more turn.
            key = min(keys[place], _NO_KEY)
            cell = _cell_of(key)
            if memo[cell + 2] == 0:
                memo[cell], memo[cell + 1] = key, u64(slot) << 32 | number
            else:
                slots[i64(memo[cell + 1] >> 32) + VALUE] += memo[cell + 2]
                memo[cell + 2] = 0

    def _settle_memo(self) -> None:
        """Give the slots what they are owed, and empty it."""
        memo, slots = self.memo, self.table.slots
        for cell in range(0, len(memo), 3):
            slots[i64(memo[cell + 1] >> 32) + VALUE] += memo[cell + 2]
            memo[cell], memo[cell + 1], memo[cell + 2] = _NO_KEY, 0, 0


def _cell_of(key: u64) -> i64:
    return i64(key * MIX_ONE >> (64 - _MEMO_BITS)) * 3
