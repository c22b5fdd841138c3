"""Finds the rows that have something to learn. A batch of the others has a mean loss of NaN."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from mmbpe.cache.read.tokens import RunReader
from mmbpe.runtime.arrays import Int64s, Integers

NO_LOSS = -100  # the target that PyTorch's cross entropy ignores

_TOKENS_AT_ONCE = 1 << 22
_LARGEST_GAP_READ = 1 << 15


def have_targets(runs: RunReader, starts: Int64s, stops: Int64s) -> NDArray[np.bool_]:
    """Whether each stretch of tokens holds one that is learned. They ascend and do not overlap."""
    found = stops > starts
    if not runs.has_mask or not len(starts):
        return found
    is_far = starts[1:] - stops[:-1] > _LARGEST_GAP_READ
    breaks = np.flatnonzero(is_far | (np.diff(starts // _TOKENS_AT_ONCE) > 0)) + 1
    for low, high in pairwise([0, *breaks.tolist(), len(starts)]):
        mask = np.append(runs.mask(int(starts[low]), int(stops[high - 1])), False)
        edges = np.column_stack([starts[low:high], stops[low:high]]).ravel() - starts[low]
        found[low:high] &= np.logical_or.reduceat(mask, edges)[::2]
    return found


class SkippedRows:
    """Renumbers rows so that some are passed over."""

    def __init__(self, numbers: Int64s | None = None) -> None:
        numbers = np.empty(0, np.int64) if numbers is None else numbers
        self._kept_before = numbers - np.arange(len(numbers))

    def __len__(self) -> int:
        return len(self._kept_before)

    def among_all(self, kept: Int64s) -> Int64s:
        return kept + self._kept_before.searchsorted(kept, "right")

    def one_among_all(self, kept: int) -> int:
        return kept + int(self._kept_before.searchsorted(kept, "right")) if self else kept


def blocks_without_target(runs: RunReader, first: int, count: int, size: int) -> SkippedRows:
    """Of `count` blocks from the token `first` on."""
    found, at_once = [np.empty(0, np.int64)], max(_TOKENS_AT_ONCE // max(size, 16), 1)
    for done in range(0, count if runs.has_mask else 0, at_once):
        blocks = np.arange(done, min(done + at_once, count))
        starts = first + 1 + blocks * size
        found.append(blocks[~have_targets(runs, starts, starts + size)])
    return SkippedRows(np.concatenate(found))


def learn_only_last(targets: Integers) -> NDArray[np.bool_]:
    """By row. A model that shifts its labels drops the last target, so such a row is given to it
    from one token later."""
    return np.asarray((targets != NO_LOSS).argmax(-1) == max(targets.shape[-1] - 1, 1))
