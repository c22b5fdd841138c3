"""The table that sums words, against a Counter."""

import random
from collections import Counter

import numpy as np
import pytest

from mmbpe.kernels.word_counts import WordCounts, word_hashes
from mmbpe.pretokenize.regex.pattern import compiled
from mmbpe.runtime.arrays import bounds_of, view
from mmbpe.store.words import WordList


def lookalikes(count):
    """Words that differ in little but length, on both sides of each limit on how one is kept."""
    rng = random.Random(3)
    lengths = [*range(1, 19), 31, 32, 33, 63, 64, 65, 700]
    words = [bytes(rng.choices(b"\0\0\0a", k=rng.choice(lengths))) for _ in range(count)]
    return rng.choices(words, k=4 * count)


@pytest.mark.parametrize("is_text", [True, False], ids=["text", "list"])
@pytest.mark.parametrize("memory", [0, 1 << 26], ids=["often emptied", "growing"])
def test_sums_and_hashes(memory, is_text):
    words = lookalikes(30_000)
    data, bounds = b"".join(words), bounds_of(list(map(len, words)), np.int32)
    table, sums, fillings = WordCounts(memory), Counter(), 0
    while len(bounds) > 1:
        counts = None if is_text else np.ones(len(bounds) - 1, np.int64)
        bounds = bounds[table.add(data, bounds, counts) :]
        entries = view(table.entries(), np.int32)
        held = WordList.from_table(table, entries)
        assert len(set(held.words())) == len(table)
        assert len(held.data) == table.word_bytes()
        assert list(table.hashes(entries)) == list(word_hashes(held.data, held.bounds))
        sums.update(dict(zip(held.words(), held.counts.tolist(), strict=True)))
        table.clear()
        fillings += 1
    assert sums == Counter(words)
    assert (fillings == 1) == (memory > 0)


def test_texts_are_counted_once_when_the_table_fills_up_inside_one():
    rng = random.Random(1)
    texts = [
        [b" %d" % rng.randrange(40_000) for _ in range(count)] for count in (30_000, 0, 3, 50_000)
    ]
    data = b"".join(map(b"".join, texts))
    bounds = bounds_of([sum(map(len, words)) for words in texts], np.int32)
    table, scanner, sums, fillings = WordCounts(0), compiled(r" ?\d+").scanner, Counter(), 0
    while len(bounds) > 1:
        bounds = bounds[table.add_texts(data, bounds, scanner) :]
        held = WordList.from_table(table, view(table.entries(), np.int32))
        sums.update(dict(zip(held.words(), held.counts.tolist(), strict=True)))
        table.clear()
        fillings += 1
    assert sums == Counter(word for words in texts for word in words)
    assert fillings > 10
