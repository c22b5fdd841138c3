"""Keeps rare pairs out of a table of counts, at the price of a known error."""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i64, u8, u64

from mmbpe.kernels.buffers import assert_within
from mmbpe.kernels.word_keys import MIX_ONE

SIEVE_BYTES: Final = 1 << 22
MOST_HELD: Final = 255

_SHIFT: Final = 64 - 22


@final
class PairSieve:
    """Each pair hashes to a cell, which holds back the first `held` of the weight that comes.

    So what passes is at most `held` short of a pair's count, and of most rare pairs nothing does.
    """

    def __init__(self, held: i64) -> None:
        self.held = held
        self.cells = vec[u8](bytes(SIEVE_BYTES))

    def sift(self, keys: vec[i64], weights: vec[i64], count: i64) -> i64:
        """Leave of the first `count` keys and weights what passes, and return how many do."""
        cells, held = self.cells, self.held
        assert len(cells) == SIEVE_BYTES
        for index in range(count):
            assert_within(index, len(keys))
            assert_within(index, len(weights))
            cell = i64(u64(keys[index]) * MIX_ONE >> _SHIFT)
            excess = i64(cells[cell]) + weights[index] - held
            cells[cell] = u8(held + (excess & excess >> 63))
            weights[index] = excess
        passed: i64 = 0
        for index in range(count):
            key, weight = keys[index], weights[index]
            keys[passed], weights[passed] = key, weight
            passed += i64(weight > 0)
        return passed
