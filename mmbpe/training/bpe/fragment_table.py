"""The distinct fragments of some words, in a table of fixed size."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mmbpe.kernels.fragments import FragmentCounts
from mmbpe.kernels.hot_pairs import HotPairs
from mmbpe.runtime.arrays import Int64s, view
from mmbpe.training.bpe.pages import Page, symbol_dtype

FEWER_HOT_PAIRS = 5 / 6  # what is left of them when the fragments are too many

_FRAGMENTS_IN_A_PAGE = 1 << 14
_LEAST_FILTER_BITS, _MOST_FILTER_BITS = 11, 22


@dataclass(frozen=True)
class Cutting:
    """How a round cuts."""

    ranked_keys: Int64s  # the best pairs, best first
    vocab_size: int
    most_symbols: int  # that the learner can take
    needed_ids: NDArray[np.bool_] | None  # if given, the learner needs no fragment without one

    def hot_pairs(self, hot: int) -> HotPairs:
        bits = min(max((hot * 3 // 4).bit_length(), _LEAST_FILTER_BITS), _MOST_FILTER_BITS)
        return HotPairs(self.ranked_keys[:hot], bits)

    def needed(self, fragments: Page) -> Page:
        symbols, weights = fragments
        if self.needed_ids is None or not len(weights):
            return fragments
        bounds = np.append(0, np.flatnonzero(symbols < 0) + 1)
        keep = np.logical_or.reduceat(self.needed_ids[symbols] & (symbols >= 0), bounds[:-1])
        return Page(symbols[keep.repeat(np.diff(bounds))], weights[keep])


class FragmentTable:
    def __init__(self, cutting: Cutting, memory: int) -> None:
        self._dtype = symbol_dtype(cutting.vocab_size)
        self.counts = FragmentCounts(memory, self._dtype.itemsize)

    def drain(self) -> Iterator[Page]:
        """The fragments in the order of their numbers. The table is left empty."""
        entries = view(self.counts.entries(), np.int32)
        for first in range(0, len(entries), _FRAGMENTS_IN_A_PAGE):
            data, weights = self.counts.listed(entries[first : first + _FRAGMENTS_IN_A_PAGE])
            yield Page(np.frombuffer(data, self._dtype).astype(np.int32), view(weights, np.int64))
        self.counts.clear()
