"""Drops rare words, by their counts summed over all stores, for those who ask for it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmbpe.errors import Error
from mmbpe.kernels.word_counts import WordCounts
from mmbpe.runtime.budget import table_memory
from mmbpe.runtime.files import attempt_path
from mmbpe.runtime.pool.pool import Pool
from mmbpe.store.chunks import write_chunk
from mmbpe.store.words import ALL_HASHES, HashRange, WordList, summed
from mmbpe.training.mix import Mix, WeightedChunk


class KeptWords(NamedTuple):
    sources: list[WeightedChunk]
    dropped_words: int  # distinct
    dropped_share: float  # of the text's bytes


def drop_rare_words(
    mix: Mix, min_count: int, max_words: int | None, pool: Pool, scratch: Path
) -> KeptWords:
    """Among words that tie for the last places, those first in the store's order stay."""
    sources = mix.sources
    if len(mix.parts) > 1:
        ranges = ALL_HASHES.parts(max(source.chunk.bits for source in sources))
        sums = pool.map(partial(_sum_range, sources, scratch), ranges)
        sources = [source for _, source in sorted(sums)]
    words_by_count: Counter[int] = Counter()
    for _, histogram in pool.map(_histogram, sources):
        words_by_count += histogram

    above, ties = min_count * mix.scale - 1, 0
    room = words_by_count.total() if max_words is None else max_words
    for count in sorted((count for count in words_by_count if count > above), reverse=True):
        if words_by_count[count] > room:
            above, ties = count, room
            break
        room -= words_by_count[count]

    tied = dict(pool.map(partial(_words_counting, above), sources)) if ties else {}
    pruned = []
    for source in sources:
        pruned.append(replace(source, above=above, ties=min(ties, tied.get(source, 0))))
        ties -= pruned[-1].ties
    sizes = [size for _, size in pool.map(_words_and_bytes, pruned)]
    kept_words, kept_bytes = map(sum, zip(*sizes, strict=True))
    if not kept_words:
        raise Error(f"No word stands {min_count:,} times in the text. Lower --min-word-count.")
    return KeptWords(pruned, words_by_count.total() - kept_words, 1 - kept_bytes / mix.text_bytes)


def _sum_range(sources: list[WeightedChunk], folder: Path, hash_range: HashRange) -> WeightedChunk:
    def words_in(wanted: HashRange) -> Iterator[WordList]:
        for source in sources:
            if wanted.overlaps(source.chunk.hash_range):
                yield from (wanted.select(page, source.chunk.hash_range) for page in source.read())

    words = summed(words_in, hash_range, WordCounts(table_memory()))
    return WeightedChunk(folder, write_chunk(attempt_path(folder, ".npy.zst"), hash_range, words))


def _words_counting(count: int, source: WeightedChunk) -> int:
    return _histogram(source)[count]


def _histogram(source: WeightedChunk) -> Counter[int]:
    """How many words have each count. The different counts are few: about the root of their sum."""
    histogram: Counter[int] = Counter()
    for page in source.read():
        counts, words = np.unique(page.counts, return_counts=True)
        histogram.update(dict(zip(counts.tolist(), words.tolist(), strict=True)))
    return histogram


def _words_and_bytes(source: WeightedChunk) -> tuple[int, int]:
    words = size = 0
    for page in source.read():
        words += len(page.counts)
        size += int((page.counts * page.lengths).sum())
    return words, size
