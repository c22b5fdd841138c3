"""Sums the spilled pair counts, and finds the best pairs that the limits allow."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mmbpe.jobs.spill import PARTITIONS
from mmbpe.kernels.pair_counts import BYTES_PER_PAIR, PairCounts
from mmbpe.kernels.vocabulary import Vocabulary
from mmbpe.runtime.arrays import Int64s, view
from mmbpe.runtime.budget import table_memory
from mmbpe.runtime.pool.pool import Pool
from mmbpe.training.bpe.pair_counting import PairSpill, pair_hashes, spilled_pairs

_PAIRS_IN_ONE_SUM = 1 << 17  # few enough that their table stays in the processor's cache


class Pairs(NamedTuple):
    keys: Int64s
    counts: Int64s

    def take(self, selection: np.ndarray) -> "Pairs":
        return Pairs(self.keys[selection], self.counts[selection])


def rank_pairs(
    spills: list[PairSpill],
    vocabulary: Vocabulary,
    wanted: int,
    least_count: int,
    pool: Pool | None,
) -> Pairs:
    """The best pairs within the limits, best first, up to the `wanted`-th that is a new token.

    Pairs that would spell an existing token are listed too: longer tokens may reach across them.
    Without a pool, this process does the work.
    """
    pairs = sum(spill.pairs for spill in spills)
    step = max(PARTITIONS * _PAIRS_IN_ONE_SUM // max(pairs, _PAIRS_IN_ONE_SUM), 1)
    sums = [range(start, min(start + step, PARTITIONS)) for start in range(0, PARTITIONS, step)]
    job = _RankPartitions(spills, vocabulary, wanted, least_count)
    if pool is None:
        return job(sums)
    workers = min(pool.shares.workers, len(sums))
    ranked = pool.map(job, [sums[worker::workers] for worker in range(workers)])
    return job.best_of(best for _, best in ranked)


@dataclass(frozen=True)
class _RankPartitions:
    spills: list[PairSpill]
    vocabulary: Vocabulary
    wanted: int
    least_count: int

    def __call__(self, sums: list[range]) -> Pairs:
        table = PairCounts(table_memory() // 2 // BYTES_PER_PAIR)
        return self.best_of(part for each in sums for part in self._summed(table, each, 1, 0))

    def best_of(self, lists: Iterable[Pairs]) -> Pairs:
        """No pair may stand in two of the lists."""
        held = [Pairs(np.zeros(0, np.int64), np.zeros(0, np.int64))]
        least_count = self.least_count
        for pairs in lists:
            held.append(pairs.take(pairs.counts >= least_count))
            if sum(len(part.keys) for part in held) > 4 * self.wanted:
                best, is_full = self._best(held)
                held = [best]
                if is_full:
                    least_count = int(best.counts[-1])
        return self._best(held)[0]

    def _best(self, lists: list[Pairs]) -> tuple[Pairs, bool]:
        """The ranking, and whether it reached the wanted length."""
        pairs = Pairs(*map(np.concatenate, zip(*lists, strict=True)))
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

    def _summed(
        self, table: PairCounts, partitions: range, modulus: int, remainder: int
    ) -> Iterator[Pairs]:
        """The exact counts of the pairs whose hash leaves `remainder`, in halves if need be."""
        for spill in self.spills:
            for keys, counts in spilled_pairs(spill, partitions):
                if modulus > 1:
                    keep = (pair_hashes(keys) >> 24) % modulus == remainder
                    keys, counts = keys[keep], counts[keep]
                if table.add_all(keys, counts) < len(keys):
                    table.drain()
                    yield from self._summed(table, partitions, 2 * modulus, remainder)
                    yield from self._summed(table, partitions, 2 * modulus, remainder + modulus)
                    return
        yield Pairs(*(view(column, np.int64) for column in table.drain()))
