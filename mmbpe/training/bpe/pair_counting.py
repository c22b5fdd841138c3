"""The first pass of a round: apply the last round's merges, count the pairs, and rank them.

A table that fills is appended to a spill file as a run, ordered by a hash of the pair, so that
each range of hashes can then be summed by itself.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmbpe.kernels.pair_counts import BYTES_PER_PAIR, PairCounts
from mmbpe.kernels.pair_grid import MOST_GRID_IDS, PairGrid
from mmbpe.kernels.pair_sieve import BYTES_PER_CELL, MOST_HELD, PairSieve
from mmbpe.kernels.vocabulary import Vocabulary
from mmbpe.runtime.arrays import Int64s, Integers, view
from mmbpe.runtime.budget import table_memory
from mmbpe.runtime.files import atomic_write, attempt_path
from mmbpe.runtime.integrity import StoredFormat
from mmbpe.runtime.pool.pool import Pool
from mmbpe.runtime.spill import PARTITIONS, append_run, read_blocks
from mmbpe.training.bpe.fragments import BOOK_SHARE
from mmbpe.training.bpe.pages import Page
from mmbpe.training.bpe.word_files import Merging, Portion

_MOST_PAIRS_IN_TABLE = 1 << 20  # more would spill less often, but this table sets the peak
_LEAST_PAIRS_IN_BLOCK = 1 << 12
_FLOOR_TO_SLACK = 4
_LEAST_SIEVE_CELLS, _MOST_SIEVE_CELLS = 1 << 16, 3 << 20
_PAIRS = StoredFormat(
    "mmbpe pair counts", 1, "Run the same command again; the merges so far are kept."
)

_PAIRS_IN_ONE_SUM = 1 << 17  # few enough that their table stays in the processor's cache


class PairSpill(NamedTuple):
    path: Path
    size: int
    pairs: int  # a pair may stand in several runs
    symbols: int  # in the words that were counted
    text: int  # that they belong to
    total: int  # of the counts


def weight_to_hold(last_count: int, vocab_size: int, final_size: int, tasks: int) -> int:
    """For each task's sieve. In all, it is well below where the round's floor is likely to be."""
    if vocab_size <= MOST_GRID_IDS:
        return 0
    fall = min(math.pow(final_size / vocab_size, 1.5), 4)  # as counts fall in text, in one round
    return min(int(last_count / fall / _FLOOR_TO_SLACK / tasks), MOST_HELD)


@dataclass(frozen=True)
class CountPairs:
    merging: Merging
    held: int  # how much of a pair's count each task may leave out
    symbols: int  # that a task had in the last round
    lent: int  # memory, to each worker by the driver

    def __call__(self, task: tuple[Portion, Path | None]) -> list[PairSpill]:
        table = self._table()
        texts = groupby(self.merging.pages(*task), itemgetter(0))
        return [self._count(map(itemgetter(1), pages), text, table) for text, pages in texts]

    def _table(self) -> PairCounts | PairGrid:
        if self.merging.vocab_size <= MOST_GRID_IDS:
            return PairGrid(self.merging.vocab_size)
        # Enough that rare pairs seldom fill one, and no more, so that the sieve stays in the cache.
        cells = self.held and max(4 * self.symbols // self.held, _LEAST_SIEVE_CELLS)
        cells = min(cells, _MOST_SIEVE_CELLS)
        memory = int((table_memory() + self.lent) * (1 - BOOK_SHARE)) - cells * BYTES_PER_CELL
        table = PairCounts(min(memory // BYTES_PER_PAIR, _MOST_PAIRS_IN_TABLE))
        table.sieve = PairSieve(self.held, cells) if self.held else None
        return table

    def _count(self, pages: Iterable[Page], text: int, table: PairCounts | PairGrid) -> PairSpill:
        path = attempt_path(self.merging.scratch, ".pairs")
        runs, symbols = [], 0
        with atomic_write(path, durable=False) as file:
            for page in pages:
                symbols += len(page.symbols)
                position = 0
                while (position := table.add_words(*page, position)) < len(page.symbols):
                    runs.append(_spill(table, file))
            runs.append(_spill(table, file))
            size = file.tell()
        pairs, total = map(sum, zip(*runs, strict=True))
        return PairSpill(path, size, pairs, symbols, text, total)


def _pair_hashes(keys: Int64s) -> NDArray[np.uint64]:
    return keys.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)


def _spill(table: PairCounts | PairGrid, file: BinaryIO) -> tuple[int, int]:
    """A block is some keys, then their counts. Returns how many, and the counts' sum."""
    keys, counts = (view(column, np.int64) for column in table.drain())

    def pack(rows: Integers) -> bytes:
        return b"".join((keys.take(rows).data, counts.take(rows).data))

    append_run(file, _pair_hashes(keys), pack, _LEAST_PAIRS_IN_BLOCK)
    return len(keys), int(counts.sum())


def _spilled_pairs(spill: PairSpill, partitions: range) -> Iterator[tuple[Int64s, Int64s]]:
    """The keys and counts of some partitions, from every run of a spill file."""
    _PAIRS.check_file(spill.path, spill.size)
    for data, first, last in read_blocks(spill.path, partitions, _PAIRS):
        columns = view(data, np.int64).reshape(2, -1)
        yield columns[0, first:last], columns[1, first:last]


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
            for keys, counts in _spilled_pairs(spill, partitions):
                if modulus > 1:
                    keep = (_pair_hashes(keys) >> 24) % modulus == remainder
                    keys, counts = keys[keep], counts[keep]
                if table.add_all(keys, counts) < len(keys):
                    table.drain()
                    for half in (remainder, remainder + modulus):
                        yield from self._summed(text, table, partitions, 2 * modulus, half)
                    return
        yield Pairs(*(view(column, np.int64) for column in table.drain()))
