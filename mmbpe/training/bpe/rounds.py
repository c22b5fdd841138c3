"""The rounds: count the pairs, cut the words at the cold ones, and merge down to the floor."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmbpe.kernels.learner import BYTES_PER_RECORD, BYTES_PER_SYMBOL, Learner
from mmbpe.kernels.vocabulary import Vocabulary
from mmbpe.runtime import progress
from mmbpe.runtime.pool.pool import Pool
from mmbpe.tokenizer.model import Model
from mmbpe.training.bpe.checkpoint import Learned
from mmbpe.training.bpe.cutting import CollectFragments, Cutting, combine
from mmbpe.training.bpe.pages import Page
from mmbpe.training.bpe.pair_counting import CountPairs, PairSpill, Portion
from mmbpe.training.bpe.ranking import Pairs, rank_pairs
from mmbpe.training.report import Report
from mmbpe.training.weighted_chunks import WeightedChunk, shared_out

LAST_KEY = (1 << 63) - 1  # loses every tie, so a floor with this key admits its own count

_SYMBOLS_PER_RECORD = 8
_FIRST_HOT_PAIRS = 128
_LEAST_SYMBOLS_WORTH_A_ROUND = 2 << 20


@dataclass
class Rounds:
    model: Model  # before any of `learned`
    vocabulary: Vocabulary  # with all of `learned`
    learned: Learned
    sources: list[WeightedChunk]
    vocab_size: int
    least_count: int
    most_hot_pairs: int | None
    memory: int  # for the fragments and the learner
    pool: Pool
    scratch: Path
    report: Report

    def __post_init__(self) -> None:
        shares = shared_out(self.sources, self.pool.shares.workers)
        self._portions = [Portion(*numbered) for numbered in enumerate(shares)]
        self._number = 0
        self._applied = 0  # how many of the learned merges the scratch files have seen
        self._hot_guess = _FIRST_HOT_PAIRS
        per_symbol = BYTES_PER_SYMBOL + BYTES_PER_RECORD // _SYMBOLS_PER_RECORD
        self._most_symbols = self.memory // per_symbol
        self._most_records = self._most_symbols // _SYMBOLS_PER_RECORD

    def run(self, checkpoint: Path) -> None:
        """Learn until the vocabulary is full or no pair is left, saving after each round."""
        while len(self.vocabulary) < self.vocab_size and self._round():
            self.learned.save(checkpoint)

    def _round(self) -> bool:
        """Learn at least one merge, if there is one. Returns whether there may be more."""
        self._number += 1
        self.report.begin_round()
        spills = self._count_pairs()
        symbols = sum(spill.symbols for spill in spills)
        capacity, hot = self._plan(symbols)
        with self.report.phase("rank"):
            ranked = rank_pairs(spills, self.vocabulary, hot + 1, self.least_count, self.pool)
        for spill in spills:
            spill.path.unlink()
        best = next((i for i, key in enumerate(ranked.keys) if self.vocabulary.is_new(key)), None)
        if best is None:
            return False

        tried = min(hot, len(ranked.keys))
        fragments, hot = self._collect(Cutting(ranked.keys, len(self.vocabulary), capacity), tried)
        self._guess_again(tried, hot, len(fragments.symbols) / capacity)
        floor = self._floor(ranked, hot)
        before = len(self.learned)
        with self.report.phase("merge"):
            ran_out = self._merge(fragments, floor)
        if len(self.learned) == before:
            # Not even the best pair's fragments fit. Its count is exact, so it is next anyway.
            self.vocabulary.add(ranked.keys[best])
            self._note_merge(int(ranked.keys[best]), int(ranked.counts[best]))
            ran_out = False
        self.report.end_round(
            floor=floor[0],
            hot_pairs=hot,
            symbols=symbols,
            fragments=len(fragments.weights),
            fragment_symbols=len(fragments.symbols),
            merges=len(self.learned) - before,
        )
        return not (ran_out and hot == len(ranked.keys))

    def _count_pairs(self) -> list[PairSpill]:
        new_keys = np.array(self.learned.keys[self._applied :], np.int64)
        self._applied = len(self.learned)
        start = self.model if self._number == 1 else None
        job = CountPairs(self.scratch, self._number, new_keys, len(self.vocabulary), start)
        with self.report.phase("count"):
            return [spill for _, spill in self.pool.map(job, self._portions)]

    def _plan(self, symbols: int) -> tuple[int, int]:
        """How many symbols of fragments to gather, and how many hot pairs to begin with."""
        if self.most_hot_pairs is not None:
            return self._most_symbols, min(self.most_hot_pairs, self._most_records // 2)
        # Merging is serial and slows outside the processor's cache, so more rounds can be quicker.
        capacity = min(self._most_symbols, max(symbols // 8, _LEAST_SYMBOLS_WORTH_A_ROUND))
        hot = capacity
        if symbols > capacity:
            # A hot pair yields about 3/4 of a merge. It is worth a stretch to save a last round.
            to_finish = (self.vocab_size - len(self.vocabulary)) * 3 // 2 + _FIRST_HOT_PAIRS
            hot = to_finish if to_finish <= self._hot_guess * 3 // 2 else self._hot_guess
        return capacity, min(hot, self._most_records // 2)

    def _guess_again(self, tried: int, hot: int, filled: float) -> None:
        growth = 2 if hot < tried else min(2 / max(filled, 0.01) ** 0.5, 8)
        self._hot_guess = max(int(hot * growth), 2)

    def _collect(self, cutting: Cutting, hot: int) -> tuple[Page, int]:
        job = CollectFragments(self.scratch, self._number, cutting, hot)
        with self.report.phase("cut"):
            parts = [part for _, part in self.pool.map(job, self._portions)]
        with self.report.phase("combine"):
            return combine(parts, cutting, self.memory)

    def _floor(self, ranked: Pairs, hot: int) -> tuple[int, int]:
        """The count and key of the best cold pair, which a merge has to beat."""
        if hot < len(ranked.keys):
            return int(ranked.counts[hot]), int(ranked.keys[hot])
        return self.least_count, LAST_KEY

    def _merge(self, fragments: Page, floor: tuple[int, int]) -> bool:
        """Returns whether it stopped because no pair beats the floor."""
        learner = Learner(*fragments, self.vocabulary, *floor)
        while len(self.vocabulary) < self.vocab_size and learner.records() <= self._most_records:
            if (key := learner.step()) < 0:
                return True
            self._note_merge(key, learner.last_count)
        return False

    def _note_merge(self, key: int, count: int) -> None:
        self.learned.add(key, count)
        progress.advance(1)
        self.report.note_merge(len(self.learned), count)
