"""Sums the spilled pair counts, and finds the best pairs that the limits allow."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mmbpe.kernels.pair_counts import BYTES_PER_PAIR, PairCounts
from mmbpe.kernels.vocabulary import Vocabulary
from mmbpe.runtime.arrays import Int64s, view
from mmbpe.runtime.budget import table_memory
from mmbpe.runtime.pool.pool import Pool
from mmbpe.runtime.spill import PARTITIONS
from mmbpe.training.bpe.pair_counting import PairSpill, pair_hashes, spilled_pairs

_PAIRS_IN_ONE_SUM = 1 << 17  # few enough that their table stays in the processor's cache


class Pairs(NamedTuple):
    keys: Int64s
    counts: Int64s

    def take(self, selection: np.ndarray) -> "Pairs":
        return Pairs(self.keys[selection], self.counts[selection])


def rank_pairs(
    spills: list[list[PairSpill]],
    vocabulary: Vocabulary,
    wanted: list[int],
    least_count: int,
    pool: Pool | None,
) -> list[Pairs]:
    """For each text, its `wanted` best pairs within the limits, best first.

    Pairs that cannot be learned are listed too: longer tokens may reach across them. If none
    of the `wanted` can, the best that can is added. Without a pool, this process does the work.
    """
    tasks = []
    for text, own in enumerate(spills):
        pairs = sum(spill.pairs for spill in own)
        step = max(PARTITIONS * _PAIRS_IN_ONE_SUM // max(pairs, _PAIRS_IN_ONE_SUM), 1)
        sums = [range(start, min(start + step, PARTITIONS)) for start in range(0, PARTITIONS, step)]
        workers = min(pool.shares.workers if pool else 1, len(sums))
        tasks += [_Share(text, sums[worker::workers]) for worker in range(workers)]
    job = _RankPartitions(spills, vocabulary, wanted, least_count)
    if pool is None:
        return list(map(job, tasks))
    rankings = [_Ranking(vocabulary, each, least_count) for each in wanted]
    for task, best in pool.map(job, tasks):
        rankings[task.text].add(best)
    return [ranking.best()[0] for ranking in rankings]


class _Share(NamedTuple):
    text: int
    sums: list[range]  # of partitions


class _Ranking:
    def __init__(self, vocabulary: Vocabulary, wanted: int, least_count: int) -> None:
        self.vocabulary, self.wanted, self.least_count = vocabulary, wanted, least_count
        self.held = [Pairs(np.zeros(0, np.int64), np.zeros(0, np.int64))]

    def add(self, pairs: Pairs) -> None:
        """No pair may be added twice."""
        self.held.append(pairs.take(pairs.counts >= self.least_count))
        if sum(len(part.keys) for part in self.held) > 4 * self.wanted:
            best, is_full = self.best()
            self.held = [best]
            if is_full:
                self.least_count = int(best.counts[-1])

    def best(self) -> tuple[Pairs, bool]:
        """The ranking, and whether it reached the wanted length."""
        pairs = Pairs(*map(np.concatenate, zip(*self.held, strict=True)))
        sorted_at_once = self.wanted + self.wanted // 8
        while True:
            top = pairs
            if sorted_at_once < len(pairs.keys):
                threshold = np.partition(pairs.counts, -sorted_at_once)[-sorted_at_once]
                top = pairs.take(pairs.counts >= threshold)
            top = top.take(np.lexsort((top.keys, -top.counts)))
            places, is_full = self.vocabulary.first_within_limits(top.keys, self.wanted)
            if is_full or len(top.keys) == len(pairs.keys):
                return top.take(view(places, np.int64)), is_full
            sorted_at_once *= 4


@dataclass(frozen=True)
class _RankPartitions:
    spills: list[list[PairSpill]]
    vocabulary: Vocabulary
    wanted: list[int]
    least_count: int

    def __call__(self, share: _Share) -> Pairs:
        table = PairCounts(table_memory() // 2 // BYTES_PER_PAIR)
        ranking = _Ranking(self.vocabulary, self.wanted[share.text], self.least_count)
        for partitions in share.sums:
            for pairs in self._summed(share.text, table, partitions, 1, 0):
                ranking.add(pairs)
        return ranking.best()[0]

    def _summed(
        self, text: int, table: PairCounts, partitions: range, modulus: int, remainder: int
    ) -> Iterator[Pairs]:
        """The exact counts of the pairs whose hash leaves `remainder`, in halves if need be."""
        for spill in self.spills[text]:
            for keys, counts in spilled_pairs(spill, partitions):
                if modulus > 1:
                    keep = (pair_hashes(keys) >> 24) % modulus == remainder
                    keys, counts = keys[keep], counts[keep]
                if table.add_all(keys, counts) < len(keys):
                    table.drain()
                    for half in (remainder, remainder + modulus):
                        yield from self._summed(text, table, partitions, 2 * modulus, half)
                    return
        yield Pairs(*(view(column, np.int64) for column in table.drain()))
