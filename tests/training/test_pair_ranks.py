"""The perfect hash of pairs, against a dict."""

import random

import numpy as np
import pytest

from mmbpe.kernels.pairs import BREAK, MOST_IDS, NO_RANK, PairRanks, pair_key

RNG = random.Random(5)
PAIR_LISTS = {
    "none": [],
    "one": [(0, 0)],
    "with repeats": [(RNG.randrange(40), RNG.randrange(40)) for _ in range(3000)],
    "a grid, as full as a table gets": [divmod(number, 256) for number in range(52_428)],
    "one right token": [(left, 7) for left in range(50_000)],
    "one left token": [(7, right) for right in range(50_000)],
    "the highest ids": [(MOST_IDS - 1 - step, MOST_IDS - 1) for step in range(0, 1 << 20, 1024)],
}


@pytest.mark.parametrize("name", PAIR_LISTS)
def test_ranks(name):
    pairs = PAIR_LISTS[name]
    keys = np.array([pair_key(*pair) for pair in pairs], np.int64)
    ranks = PairRanks(keys)
    again = PairRanks(keys, np.frombuffer(ranks.layout(), np.uint16))
    expected = {pair: rank for rank, pair in enumerate(pairs)}
    others = [(BREAK, BREAK), (0, BREAK), (BREAK, 0), *((right, left + 1) for left, right in pairs)]
    for pair in pairs + others:
        assert ranks.rank(*pair) == again.rank(*pair) == expected.get(pair, NO_RANK)
