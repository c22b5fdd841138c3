"""Cuts words at the pairs that are not hot."""

from typing import Any, Final, final

from librt.vecs import extend, vec
from mypy_extensions import i32, i64, u64

from mmbpe.kernels.buffers import Array, assert_within
from mmbpe.kernels.pairs import BREAK, ID_BITS
from mmbpe.kernels.word_keys import MIX_ONE, MIX_TWO

POSITION: Final = (1 << 32) - 1  # masks an edge, which has its word's number above

_BLOCK: Final = 8192
_PATTERNS: Final = 1024
_BITS_IN_A_PATTERN: Final = 4


@final
class HotPairs:
    """A Bloom filter: a pair hashes to a cell, and to a pattern of bits that it clears there.

    So a cold pair may pass for a hot one. That only leaves a fragment longer than it need be.
    """

    def __init__(self, keys: Array, cell_bits: i64) -> None:
        """`keys` is int64. With a cell for each, about one cold pair in 1,000 passes."""
        self.shift = u64(64 - cell_bits)
        self.cells = vec[i64]([-1] * (i64(1) << cell_bits))
        self.patterns = vec[i64]([0] * _PATTERNS)
        scattered: u64 = 1
        for index in range(i64(_BITS_IN_A_PATTERN * _PATTERNS)):
            scattered = scattered * MIX_TWO + MIX_ONE
            self.patterns[index & _PATTERNS - 1] |= i64(1) << i64(scattered >> 58)
        for key in vec[i64](keys):
            cell, pattern = _place_of(key, self.shift)
            self.cells[cell] &= ~self.patterns[pattern]

    def edges_in(self, symbols: Array) -> vec[i64]:
        """Two for each fragment in a stream of words (int32): at its second symbol, and its end."""
        stream, cells, patterns, shift = vec[i32](symbols), self.cells, self.patterns, self.shift
        edges, block = vec[i64](), vec[i64]([0] * _BLOCK)
        assert len(patterns) == _PATTERNS
        assert len(block) == _BLOCK
        edge: i64 = 0
        left: i64 = BREAK
        was_cold: i64 = 1
        for first in range(0, len(stream), _BLOCK):
            count: i64 = 0
            for position in range(first, min(first + _BLOCK, len(stream))):
                assert_within(position, len(stream))
                right = i64(stream[position])
                key = left << ID_BITS | right  # negative beside a BREAK
                cell, pattern = _place_of(key, shift)
                assert_within(cell, len(cells))
                is_cold = i64(patterns[pattern] & cells[cell] | key >> 63 != 0)
                block[count & _BLOCK - 1] = edge
                count += is_cold ^ was_cold
                edge += 1 + (right & POSITION + 1)
                left, was_cold = right, is_cold
            whole: Any = block
            edges = extend(edges, memoryview(whole)[:count])
        return edges


def _place_of(key: i64, shift: u64) -> tuple[i64, i64]:
    hashed = u64(key) * MIX_ONE
    return i64(hashed >> (shift & 63)), i64(hashed >> 32 & _PATTERNS - 1)
