"""Counts the characters of words, and chooses an alphabet of them."""

import numpy as np

from mmbpe.kernels.alphabet import count_characters
from mmbpe.pretokenize.unicode import CODE_POINTS
from mmbpe.runtime.arrays import Int64s, view
from mmbpe.runtime.pool.pool import Pool
from mmbpe.store.words import WordList
from mmbpe.training.bpe.limits import mask_of
from mmbpe.training.mix import WeightedChunk, shared_out


def frequent_characters(
    sources: list[WeightedChunk], most: int | None, pool: Pool, scripts: tuple[str, ...] = ()
) -> list[int]:
    counts = np.zeros(CODE_POINTS, np.int64)
    shares = shared_out(sources, pool.shares.workers, lambda source: source)
    for _, (codes, part) in pool.map(characters_in, shares):
        counts[codes] += part
    return most_frequent(counts * mask_of(scripts) if scripts else counts, most)


def character_counts(words: WordList) -> Int64s:
    """By code point."""
    return view(count_characters(*words), np.int64)


def most_frequent(counts: Int64s, most: int | None) -> list[int]:
    """The code points with the highest counts, ascending. A tie goes to the lower one."""
    codes = np.flatnonzero(counts)
    return sorted(codes[np.argsort(-counts[codes], kind="stable")][:most].tolist())


def characters_in(sources: list[WeightedChunk]) -> tuple[Int64s, Int64s]:
    """The code points that occur, and their weighted counts."""
    counts = np.zeros(CODE_POINTS, np.int64)
    for source in sources:
        for page in source.read():
            part = character_counts(page)
            counts[: len(part)] += part
    codes = np.flatnonzero(counts)
    return codes, counts[codes]
