"""Keeps rare pairs out of a table of counts, at the price of a known error."""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i64, u16, u64

from mmbpe.kernels.buffers import assert_within
from mmbpe.kernels.word_keys import MIX_ONE

BYTES_PER_CELL: Final = 2
MOST_HELD: Final = (1 << 16) - 1


@final
class PairSieve:
    """Each pair hashes to a cell, which holds back the first `held` of the weight that comes.

    So what passes is at most `held` short of a pair's count, and of most rare pairs nothing does.
    """

    def __init__(self, held: i64, cells: i64) -> None:
        self.held = held
        self.cells = vec[u16]([0] * cells)
        self.fetched: u16 = 0  # keeps the loads that warm the cache from being optimised away

    def sift(self, keys: vec[i64], weights: vec[i64], count: i64) -> i64:
        """Leave of the first `count` keys and weights what passes, and return how many do."""
        cells, held = self.cells, self.held
        fetched: u16 = 0
        for index in range(count):  # with no store between them, the cache misses overlap
            fetched ^= cells[_cell_of(keys[index], len(cells))]
        self.fetched = fetched
        for index in range(count):
            assert_within(index, len(keys))
            assert_within(index, len(weights))
            cell = _cell_of(keys[index], len(cells))
            assert_within(cell, len(cells))
            excess = i64(cells[cell]) + weights[index] - held
            cells[cell] = u16(held + (excess & excess >> 63) & MOST_HELD)
            weights[index] = excess
        passed: i64 = 0
        for index in range(count):
            key, weight = keys[index], weights[index]
            assert_within(passed, len(keys))
            assert_within(passed, len(weights))
            keys[passed], weights[passed] = key, weight
            passed += i64(weight > 0)
        return passed


def _cell_of(key: i64, cells: i64) -> i64:
    return i64((u64(key) * MIX_ONE >> 32) * u64(cells) >> 32)
