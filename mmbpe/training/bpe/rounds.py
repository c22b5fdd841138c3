"""The rounds: count the pairs, cut the words at the cold ones, and merge down to the floor."""

from dataclasses import dataclass

import numpy as np

from mmbpe.kernels.learner import BYTES_PER_RECORD, BYTES_PER_SYMBOL, Learner
from mmbpe.kernels.vocabulary import Vocabulary
from mmbpe.runtime import progress
from mmbpe.runtime.budget import Shares, within
from mmbpe.runtime.pool.pool import Pool
from mmbpe.tokenizer.model import Model
from mmbpe.training.bpe.checkpoint import Learned
from mmbpe.training.bpe.cutting import CollectFragments, Cutting, combine
from mmbpe.training.bpe.pages import Page
from mmbpe.training.bpe.pair_counting import CountPairs, PairSpill
from mmbpe.training.bpe.ranking import Pairs, rank_pairs
from mmbpe.training.bpe.token_room import TokenRoom
from mmbpe.training.bpe.word_files import portions_of
from mmbpe.training.report import Report
from mmbpe.training.weighted_chunks import WeightedChunk
from mmbpe.training.workspace import Workspace, vocabulary_copy_memory

LAST_KEY = (1 << 63) - 1  # loses every tie, so a floor with this key admits its own count

_SYMBOLS_PER_RECORD = 8
_MERGES_BETWEEN_CLOCK_READINGS = 256
_FIRST_HOT_PAIRS = 128
_LEAST_SYMBOLS_WORTH_A_ROUND = 2 << 20


@dataclass
class Rounds:
    model: Model  # before any of `learned`
    vocabulary: Vocabulary  # of `model`; it gains all that is learned
    learned: Learned
    sources: list[WeightedChunk]
    vocab_size: int
    least_count: int
    most_hot_pairs: int | None
    room: TokenRoom
    pool: Pool
    place: Workspace
    report: Report

    def __post_init__(self) -> None:
        for key in self.learned.keys:
            self.room.add(self.vocabulary.spellings[self.vocabulary.add(key)])
        self._portions = portions_of(self.sources, self.place.words, len(self.learned), self.pool)
        self._number = 0
        self._hot_guess = self.learned.hot_guess or _FIRST_HOT_PAIRS

    def run(self) -> None:
        """Learn until the vocabulary is full or no pair is left, saving after each round."""
        while len(self.vocabulary) < self.vocab_size and self._round():
            self.learned.save(self.place.checkpoint)

    def _round(self) -> bool:
        """Learn at least one merge, if there is one. Returns whether there may be more."""
        self._number += 1
        self.report.begin_round()
        self._memory = self.room.begin_round()  # for the fragments and the learner
        per_symbol = BYTES_PER_SYMBOL + BYTES_PER_RECORD // _SYMBOLS_PER_RECORD
        self._most_symbols = self._memory // per_symbol
        self._most_records = self._most_symbols // _SYMBOLS_PER_RECORD
        spills = self._count_pairs()
        symbols = sum(spill.symbols for spill in spills)
        capacity, hot = self._plan(symbols)
        with self.report.phase("rank"):
            ranked = self._rank(spills, hot + 1)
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
        seen = [words.merges for portion in self._portions for words in portion]
        merges, start = len(self.learned), self.model if None in seen else None
        new_keys = np.array(self.learned.keys[min(each or 0 for each in seen) :], np.int64)
        job = CountPairs(self.place.scratch, merges, new_keys, len(self.vocabulary), start)
        with self.report.phase("count"):
            spills = [spill for _, spill in self.pool.map(job, self._portions)]
        self._portions = [[words.after(merges) for words in portion] for portion in self._portions]
        return spills

    def _rank(self, spills: list[PairSpill], wanted: int) -> Pairs:
        """In the workers, if each has room for a copy of the vocabulary."""
        copy = vocabulary_copy_memory(len(self.vocabulary), self.room.size)
        pool = self.pool if copy <= min(self.pool.shares.reserve, self._memory) else None
        with within(Shares(1, 0, self._memory, 0)):
            return rank_pairs(spills, self.vocabulary, wanted, self.least_count, pool)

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
        self._hot_guess = self.learned.hot_guess = max(int(hot * growth), 2)

    def _collect(self, cutting: Cutting, hot: int) -> tuple[Page, int]:
        job = CollectFragments(self.place.scratch, cutting, hot)
        with self.report.phase("cut"):
            parts = [part for _, part in self.pool.map(job, self._portions)]
        with self.report.phase("combine"):
            return combine(parts, cutting, self._memory)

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
            if self.room.ends_round:
                break
            if len(self.vocabulary) % _MERGES_BETWEEN_CLOCK_READINGS == 0:
                self.learned.save_if_due(self.place.checkpoint)
        return False

    def _note_merge(self, key: int, count: int) -> None:
        self.room.add(self.vocabulary.spellings[-1])
        self.learned.add(key, count)
        progress.advance(1)
        self.report.note_merge(len(self.learned), count)
