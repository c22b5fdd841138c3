"""How the next merge is chosen: all that plain and parity-aware BPE differ in."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mmbpe.kernels.learner import Learner
from mmbpe.kernels.pair_heap import LAST_KEY
from mmbpe.kernels.parity_learner import Language, ParityLearner
from mmbpe.kernels.vocabulary import Vocabulary
from mmbpe.runtime.arrays import Int64s
from mmbpe.training.bpe.fragments import Summed
from mmbpe.training.bpe.pair_counting import Pairs
from mmbpe.training.languages import Languages
from mmbpe.training.mix import WeightedChunk

_EVEN_SHARE = 0.25  # of the hot pairs. The rest follow what each language used in the last round.


class CountedPair(NamedTuple):
    frequency: int
    key: int


class Candidates(NamedTuple):
    keys: Int64s  # the pairs that may be hot, in the order in which they are needed
    best: CountedPair | None  # the next merge, if there is one
    overlap: float = 1  # how many rankings hold a pair, on average


class TakingTurns:
    """A `ParityLearner` that is told before each step whose turn it is."""

    def __init__(self, learner: ParityLearner, set_turn: Callable[[], None]) -> None:
        self._learner, self._set_turn = learner, set_turn
        self.last_count = 0

    def records(self) -> int:
        return self._learner.records()

    def step(self) -> int:
        self._set_turn()
        key = self._learner.step()
        self.last_count = self._learner.last_count
        return key


class Chooser(ABC):
    """In each round, the methods are called in the order in which they stand here."""

    hot_pairs_per_merge: float
    texts = 1  # that are counted apart
    needs_exact_counts = False  # if not, rare pairs may go uncounted

    def __init__(
        self, sources: list[WeightedChunk], vocabulary: Vocabulary, least_count: int
    ) -> None:
        self.sources, self.vocabulary, self.least_count = sources, vocabulary, least_count

    @abstractmethod
    def wanted(self, hot: int) -> list[int]:
        """How many pairs to rank in each of the texts that choose."""

    @abstractmethod
    def candidates(self, rankings: list[Pairs], all_pairs: list[int]) -> Candidates:
        """`all_pairs` is the sum of all pairs' counts in each text."""

    @abstractmethod
    def floors(self, hot: int) -> list[CountedPair]:
        """For each ranking, the best cold pair, which a merge has to beat."""

    @abstractmethod
    def learner(self, fragments: Summed, floors: list[CountedPair]) -> Learner | TakingTurns: ...

    def end_round(self, *, has_learned: bool) -> None:  # noqa: B027
        """`has_learned` is False if the round fell back on the best candidate."""

    def _best_learnable(self, ranking: Pairs) -> CountedPair | None:
        pairs = map(CountedPair, map(int, ranking.counts), map(int, ranking.keys))
        return next((pair for pair in pairs if self.vocabulary.is_learnable(pair.key)), None)

    def _floor_at(self, ranking: Pairs, place: int) -> CountedPair:
        if place < len(ranking.keys):
            return CountedPair(int(ranking.counts[place]), int(ranking.keys[place]))
        return CountedPair(self.least_count, LAST_KEY)


class BestPair(Chooser):
    """Plain BPE."""

    hot_pairs_per_merge = 1.5  # a hot pair yields about 3/4 of a merge

    def wanted(self, hot: int) -> list[int]:
        return [hot + 1]

    def candidates(self, rankings: list[Pairs], all_pairs: list[int]) -> Candidates:
        (self._ranking,) = rankings
        return Candidates(self._ranking.keys, self._best_learnable(self._ranking))

    def floors(self, hot: int) -> list[CountedPair]:
        return [self._floor_at(self._ranking, hot)]

    def learner(self, fragments: Summed, floors: list[CountedPair]) -> Learner:
        return Learner(*fragments.page, self.vocabulary, *floors[0])


class WorstLanguage(Chooser):
    """Parity-aware BPE: the language that is served worst chooses. docs/parity.md has the proof."""

    hot_pairs_per_merge = 4
    needs_exact_counts = True  # their sums tell how well each language is served

    def __init__(
        self, languages: Languages, vocabulary: Vocabulary, least_count: int, first_id: int
    ) -> None:
        """`first_id` is that of the first token after the global merges."""
        self._first_id = first_id
        self._texts = [*languages.training, *languages.parallel]
        sources = [replace(each, text=n) for n, text in enumerate(self._texts) for each in text]
        super().__init__(sources, vocabulary, least_count)
        self.texts, self._given = len(self._texts), languages
        self._used = np.ones(len(languages.training))  # how deep each went into its ranking
        self.tokens: list[int] | None = None  # of each language's measured text, if known

    def wanted(self, hot: int) -> list[int]:
        shares = _EVEN_SHARE / len(self._used) + (1 - _EVEN_SHARE) * self._used / self._used.sum()
        self._wanted = [int(hot * share) + 2 for share in shares]
        return self._wanted

    def candidates(self, rankings: list[Pairs], all_pairs: list[int]) -> Candidates:
        self._languages = [self._language(number, all_pairs) for number in range(len(rankings))]
        self._set_turn()
        self.tokens = [language.tokens for language in self._languages]
        # A language with no pair to learn never gains one, so it needs no hot pairs.
        bests = [self._best_learnable(ranking) for ranking in rankings]
        self._rankings = {n: rankings[n] for n, best in enumerate(bests) if best is not None}
        worst_first = sorted(self._rankings, key=lambda number: self._languages[number].standing())
        if not worst_first:
            return Candidates(np.zeros(0, np.int64), None)
        # Interleaved, so that fewer hot pairs take from each language in proportion.
        lists = [(rankings[n].keys[: self._wanted[n] - 1], self._wanted[n]) for n in worst_first]
        depths = np.concatenate([np.arange(len(keys)) / wanted for keys, wanted in lists])
        listed = np.concatenate([keys for keys, _ in lists])[np.argsort(depths, kind="stable")]
        self._keys = listed[np.sort(np.unique(listed, return_index=True)[1])]
        return Candidates(self._keys, bests[worst_first[0]], len(listed) / len(self._keys))

    def floors(self, hot: int) -> list[CountedPair]:
        hot_keys, floors = np.sort(self._keys[:hot]), []
        for number, ranking in self._rankings.items():
            keys = ranking.keys[: self._wanted[number] - 1]  # a full ranking has one more
            is_cold = np.searchsorted(hot_keys, keys) == np.searchsorted(hot_keys, keys, "right")
            floors.append(self._floor_at(ranking, int(np.append(is_cold, True).argmax())))
        return floors

    def learner(self, fragments: Summed, floors: list[CountedPair]) -> TakingTurns:
        for number, floor in zip(self._rankings, floors, strict=True):
            self._languages[number].floor_count, self._languages[number].floor_key = floor
        ends = fragments.symbol_ends, fragments.word_ends
        learner = ParityLearner(*fragments.page, *ends, self.vocabulary, self._languages)
        return TakingTurns(learner, self._set_turn)

    def end_round(self, *, has_learned: bool) -> None:
        self.tokens = [language.tokens for language in self._languages] if has_learned else None
        self._used = np.ones(len(self._used))
        for number, ranking in self._rankings.items():
            self._used[number] += (ranking.counts >= self._languages[number].last_count).sum()

    def _set_turn(self) -> None:
        """Stores with no parallel text stand worst when their share is due, and else best."""
        if self._given.rest:
            merges, share = len(self.vocabulary) - self._first_id, self._given.share_of_rest
            is_due = int((merges + 1) * share) > int(merges * share)
            self._languages[-1].size = 0.0 if is_due else math.inf

    def _language(self, number: int, all_pairs: list[int]) -> Language:
        measured_on = number + len(self._given.training) * (number < len(self._given.parallel))
        chunks = [source.chunk for source in self._texts[measured_on]]
        # A word has one token more than it has pairs.
        tokens = max(sum(chunk.words for chunk in chunks) + all_pairs[measured_on], 1)
        size = 1 if self._given.parallel else sum(chunk.word_bytes for chunk in chunks)
        return Language(measured_on, float(size), tokens, self._given.targets[number])
