"""How the next merge is chosen: all that plain and parity-aware BPE differ in."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

from mmbpe.kernels.learner import Learner
from mmbpe.kernels.pair_heap import LAST_KEY
from mmbpe.kernels.vocabulary import Vocabulary
from mmbpe.runtime.arrays import Int64s
from mmbpe.training.bpe.ranking import Pairs
from mmbpe.training.bpe.summing import Summed
from mmbpe.training.weighted_chunks import WeightedChunk


class CountedPair(NamedTuple):
    frequency: int
    key: int


class Candidates(NamedTuple):
    keys: Int64s  # the pairs that may be hot, in the order in which they are needed
    best: CountedPair | None  # the next merge, if there is one
    overlap: float = 1  # how many rankings hold a pair, on average


class Stepper(Protocol):
    """What the rounds need of a `Learner`."""

    last_count: int

    def records(self) -> int: ...
    def step(self) -> int: ...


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
    def learner(self, fragments: Summed, floors: list[CountedPair]) -> Stepper: ...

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
