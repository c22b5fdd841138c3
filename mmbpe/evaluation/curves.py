"""What a smaller vocabulary would have made of the same text, with no second encoding.

BPE with fewer merges stops on the way to the full result. So undoing the merges from the last to
the first, each turning its token into two, passes through the result of every smaller size.
"""

from typing import NamedTuple

import numpy as np

from mmbpe.runtime.arrays import Int64s
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.segmenters import Bpe

# Sizes that people choose, and enough between them to draw a curve.
_SIZES = sorted(
    step * 10**power for step in (10, 12, 16, 20, 24, 32, 40, 50, 64, 80) for power in range(1, 6)
)


class Point(NamedTuple):
    vocab_size: int
    tokens: int


def compression_curve(model: Model, token_counts: Int64s) -> list[Point]:
    """From no merges to all of them. `token_counts` goes by id, with all merges."""
    if not isinstance(model.segmenter, Bpe):  # a smaller Unigram has other scores
        return [Point(model.vocab_size, int(token_counts.sum()))]
    merges = model.segmenter.merges
    # Where several merges make one token, as in files converted from ranks, the first stands in.
    _, firsts = np.unique(merges[:, 2], return_index=True)
    counts = token_counts.tolist()
    size, tokens = model.vocab_size, sum(counts)
    totals = {size: tokens}
    for left, right, merged in merges[np.sort(firsts)[::-1]].tolist():
        counts[left] += counts[merged]
        counts[right] += counts[merged]
        size, tokens = size - 1, tokens + counts[merged]
        totals[size] = tokens
    sizes = sorted({size, *filter(totals.__contains__, _SIZES), model.vocab_size})
    return [Point(size, totals[size]) for size in sizes]
