"""The rounds: count the pairs, cut the words at the cold ones, and merge down to the floor."""

from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from mmbpe.errors import Error
from mmbpe.kernels.learner import BYTES_PER_RECORD, BYTES_PER_SYMBOL, Learner
from mmbpe.kernels.pair_heap import LAST_KEY
from mmbpe.kernels.vocabulary import Vocabulary
from mmbpe.runtime import progress
from mmbpe.runtime.budget import Shares, within
from mmbpe.runtime.files import delete
from mmbpe.runtime.interpreter import release_freed_memory
from mmbpe.runtime.pool.pool import Pool
from mmbpe.runtime.pool.processes import ProcessPool
from mmbpe.runtime.sizes import MIB, counted, format_size
from mmbpe.tokenizer.model import Model
from mmbpe.training.bpe.checkpoint import Learned
from mmbpe.training.bpe.choosing import BestPair, Chooser, CountedPair, TakingTurns, WorstLanguage
from mmbpe.training.bpe.fragments import (
    Cutting,
    CutWords,
    Summed,
    combine,
    summed_in_workers,
    whole_words,
)
from mmbpe.training.bpe.limits import first_bytes_of, tokens_with
from mmbpe.training.bpe.pair_counting import (
    CountPairs,
    Pairs,
    PairSpill,
    rank_pairs,
    weight_to_hold,
)
from mmbpe.training.bpe.word_files import Merging, portions_of
from mmbpe.training.languages import Languages
from mmbpe.training.mix import WeightedChunk
from mmbpe.training.report import MERGES_IN_A_BUCKET, Report
from mmbpe.training.workspace import Workspace, vocabulary_copy_memory

_ORDINARY_TOKEN_BYTES = 16  # on average; the memory set aside for each token covers that
_GROWTH_IN_A_ROUND = 2 * MIB

_MEMORY_TO_RECORDS = 3  # at the least
_RECORDS_PER_HOT_PAIR, _LEAST_RECORDS = 3, 4096
_MERGES_NOTED_AT_ONCE = MERGES_IN_A_BUCKET // 2
_FIRST_HOT_PAIRS = 128
_LEAST_SYMBOLS_WORTH_A_ROUND = 2 << 20
_LEAST_SYMBOLS_WORTH_A_SIEVE = 8 << 20
# When the words are so much larger than the tables, a round tries more hot pairs than can fit.
_COSTLY_PASS_RATIO, _COSTLY_PASS_GROWTH = 16, 7


class TokenMemory:
    """The tokens' text is not known beforehand. Long ones take a part of the rounds' `memory`."""

    def __init__(self, memory: int, vocab_size: int, tokenizers: int) -> None:
        self._memory, self._vocab_size = memory, vocab_size
        self._ordinary = _ORDINARY_TOKEN_BYTES * vocab_size
        # In each tokenizer, a name takes up to two bytes for a byte of the token.
        self._most = self._ordinary + memory // (1 + 2 * tokenizers)
        self._tokens = self._round_ends_at = 0
        self.size = 0  # of all learned tokens

    def begin_round(self) -> int:
        """The memory that the tokens leave to this round."""
        covered = max(self.size, self._ordinary)
        self._round_ends_at = covered + _GROWTH_IN_A_ROUND + self._memory // 16
        return self._memory - (covered - self._ordinary)

    @property
    def left_in_round(self) -> int:
        """Bytes of tokens. The token that takes more is the round's last."""
        return min(self._round_ends_at, self._most) - self.size

    def add(self, tokens: list[bytes]) -> None:
        self.size += sum(map(len, tokens))
        self._tokens += len(tokens)
        if self.size > self._most:
            # No budget is named, since the tokens to come may be longer still.
            raise Error(
                f"The memory budget is too small for tokens this long: after "
                f"{counted(self._tokens, 'merge')} they hold {format_size(self.size)}, and the "
                f"last one {format_size(len(tokens[-1]))}. They fit with --max-token-bytes "
                f"{self._most // self._vocab_size}; or give more --memory, and training goes on."
            )


@dataclass
class Rounds:
    model: Model  # before any of `learned`
    vocabulary: Vocabulary  # of `model`; it gains all that is learned
    learned: Learned
    sources: list[WeightedChunk]
    vocab_size: int
    least_count: int
    most_hot_pairs: int | None
    room: TokenMemory
    pool: Pool
    place: Workspace
    report: Report
    scripts: tuple[str, ...] = ()  # of `vocabulary`
    languages: Languages | None = None  # for parity-aware BPE

    def __post_init__(self) -> None:
        for key in self.learned.keys:
            self.room.add([self.vocabulary.spellings[self.vocabulary.add(key)]])
        self._symbols = sum(each.chunk.symbols for each in self.sources)  # when last counted
        self._may_sift = self._symbols >= _LEAST_SYMBOLS_WORTH_A_SIEVE
        self._cuts: dict[Path, Path] = {}  # of the last round, by the stem that begins a portion
        self._is_stuck = False  # the last round's counts were too rough to learn from
        self._may_raise_floor = self.languages is None
        self._hot_guess = self.learned.hot_guess or _FIRST_HOT_PAIRS
        self._first_bytes = first_bytes_of(self.scripts) if self.scripts else b""
        self.tokens: list[int] | None = None  # that each language takes in the end, if known

    def run(self) -> None:
        """Learn until the vocabulary is full or no pair is left, saving after each round."""
        plain = BestPair(self.sources, self.vocabulary, self.least_count)
        if self.languages is None:
            self._learn(plain, self.vocab_size)
        else:
            first = self.model.vocab_size + self.languages.global_merges
            self._learn(plain, min(first, self.vocab_size))
            fair = WorstLanguage(self.languages, self.vocabulary, self.least_count, first)
            self._learn(fair, self.vocab_size)
            self.tokens = fair.tokens

    def _learn(self, chooser: Chooser, size: int) -> None:
        if len(self.vocabulary) < size:
            self._chooser, self._size = chooser, size
            self._hot_per_merge = chooser.hot_pairs_per_merge
            merges = len(self.learned)
            self._portions = portions_of(chooser.sources, self.place.words, merges, self.pool)
        while len(self.vocabulary) < size and self._round():
            self.learned.save(self.place.checkpoint)
        self._drop_cuts()

    def _round(self) -> bool:
        """Learn at least one merge, if there is one. Returns whether there may be more."""
        self.report.begin_round()
        self._share_memory()
        self._most_records = self._memory // _MEMORY_TO_RECORDS // BYTES_PER_RECORD
        held = self._weight_to_hold()
        slack = held * len(self._portions)  # a pair's count may be so much above its ranked one
        spills = self._count_pairs(held)
        symbols = self._symbols = sum(spill.symbols for text in spills for spill in text)
        capacity, hot = self._plan(symbols)
        with self.report.phase("rank"):
            rankings = self._rank(spills, self._chooser.wanted(hot))
            all_pairs = [sum(spill.total for spill in text) for text in spills]
            keys, best, overlap = self._chooser.candidates(rankings, all_pairs)
        for spill in chain(*spills):
            spill.path.unlink()
        if best is None:
            self._is_stuck = slack > 0
            return self._is_stuck

        tried = min(hot, len(keys))
        needed = tokens_with(self._first_bytes, self.vocabulary.spellings) if self.scripts else None
        cutting = Cutting(keys, len(self.vocabulary), capacity, needed)
        pairs = sum(spill.pairs for spill in chain(*spills))
        if symbols <= capacity and pairs <= hot and not slack:
            with self.report.phase("combine"):
                fragments = whole_words(self._portions, cutting, self._chooser.texts)
        else:
            fragments = self._collect(cutting, tried)
        hot, size = fragments.hot, len(fragments.page.symbols)
        self._guess_again(tried, hot, size / fragments.repeats / capacity, overlap)
        floors = [CountedPair(count + slack, key) for count, key in self._chooser.floors(hot)]
        before, left = len(self.learned), self._size - len(self.vocabulary)
        if self._may_raise_floor and floors[0].key == LAST_KEY:
            # Most pairs are too rare ever to win, and following them takes a quarter of the time.
            self._may_raise_floor = False  # if it proves too high, the next round does without
            if (count := fragments.least_count(left)) > floors[0].frequency:
                floors = [CountedPair(count, LAST_KEY - 1)]
        with self.report.phase("merge"):
            ran_out = self._merge(fragments, floors)
        self._chooser.end_round(has_learned=len(self.learned) > before)
        self._is_stuck = len(self.learned) == before and slack > 0
        if len(self.learned) == before and not slack:
            # Not even the best pair's fragments fit. Its count is exact, so it is next anyway.
            self.vocabulary.add(best.key)
            self._note_merges([best.key], [best.frequency])
            self._drop_cuts()  # it may cross them
            ran_out = False
        if self._meant_to_finish and hot == tried and 2 * (len(self.learned) - before) < left:
            self._hot_per_merge *= 2  # as when few of the hot pairs are of the script
        self.report.end_round(
            floor=max(floor.frequency for floor in floors),
            hot_pairs=hot,
            symbols=symbols,
            fragments=len(fragments.page.weights),
            fragment_symbols=size,
            merges=len(self.learned) - before,
        )
        return slack > 0 or not (ran_out and all(floor.key == LAST_KEY for floor in floors))

    def _share_memory(self) -> None:
        """The driver and the workers take turns, so on one machine each may use the other's."""
        self._own_memory = self._memory = self.room.begin_round()  # for fragments and the learner
        self._lent = 0
        if isinstance(self.pool, ProcessPool) and release_freed_memory():
            self._lent = self._own_memory // self.pool.shares.workers
            self._memory += self.pool.shares.workers * self.pool.shares.tables

    def _weight_to_hold(self) -> int:
        if (
            self._is_stuck
            or self._chooser.needs_exact_counts
            or not (self._may_sift and self.learned)
        ):
            return 0
        last_count, tasks = self.learned.counts[-1], len(self._portions)
        return weight_to_hold(last_count, len(self.vocabulary), self._size, tasks)

    def _count_pairs(self, held: int) -> list[list[PairSpill]]:
        """By text."""
        seen = [words.merges for portion in self._portions for words in portion]
        merges, start = len(self.learned), self.model if None in seen else None
        new_keys = np.array(self.learned.keys[min(each or 0 for each in seen) :], np.int64)
        needed = b"" if self.languages else self._first_bytes  # parity counts every word's tokens
        size = len(self.vocabulary)
        merging = Merging(self.place.scratch, merges, new_keys, size, start, needed)
        job = CountPairs(merging, held, self._symbols // len(self._portions), self._lent)
        tasks = [(portion, self._cuts.get(portion[0].stem)) for portion in self._portions]
        spills: list[list[PairSpill]] = [[] for _ in range(self._chooser.texts)]
        with self.report.phase("count"):
            for _, some in self.pool.map(job, tasks):
                for spill in some:
                    spills[spill.text].append(spill)
            self._drop_cuts()
        self._portions = [[words.after(merges) for words in portion] for portion in self._portions]
        return spills

    def _rank(self, spills: list[list[PairSpill]], wanted: list[int]) -> list[Pairs]:
        """In the workers, if each has room for a copy of the vocabulary."""
        copy = vocabulary_copy_memory(len(self.vocabulary), self.room.size)
        pool = self.pool if copy <= min(self.pool.shares.reserve, self._own_memory) else None
        with within(Shares(1, 0, self._own_memory, 0)):
            return rank_pairs(
                spills[: len(wanted)], self.vocabulary, wanted, self.least_count, pool
            )

    def _plan(self, symbols: int) -> tuple[int, int]:
        """How many symbols of fragments to gather, and how many hot pairs to begin with."""
        self._meant_to_finish = self._pass_is_costly = False
        if self.most_hot_pairs is not None:
            return self._most_symbols(), min(self.most_hot_pairs, self._most_records // 2)
        # Merging is serial and slows outside the processor's cache, so more rounds can be quicker.
        share = symbols // max(8, 2 * self.pool.shares.workers)
        worth = max(share, _LEAST_SYMBOLS_WORTH_A_ROUND)
        capacity = min(self._most_symbols(), worth)
        self._pass_is_costly = symbols > _COSTLY_PASS_RATIO * capacity * len(self._portions)
        if self._pass_is_costly and not self.learned:
            self._hot_guess = 2 * _FIRST_HOT_PAIRS
        hot = capacity
        if symbols > capacity:
            # It is worth a stretch to save a last round.
            left = self._size - len(self.vocabulary)
            to_finish = int(left * self._hot_per_merge) + _FIRST_HOT_PAIRS
            to_finish += len(self.learned) // 4  # for those that the sieve ranks too high
            self._meant_to_finish = to_finish <= self._hot_guess * 3 // 2
            hot = to_finish if self._meant_to_finish else self._hot_guess
        hot = min(hot, self._most_records // 2)
        if self._pass_is_costly and not self._chooser.needs_exact_counts:
            few = _RECORDS_PER_HOT_PAIR * hot + _LEAST_RECORDS  # to make room for many symbols
            self._most_records = min(self._most_records, few)
        return min(self._most_symbols(), worth), hot

    def _most_symbols(self) -> int:
        return (self._memory - self._most_records * BYTES_PER_RECORD) // BYTES_PER_SYMBOL

    def _guess_again(self, tried: int, hot: int, filled: float, overlap: float) -> None:
        growth = 2 if hot < tried else min(2 / max(filled, 0.01) ** 0.5, 8)
        if self._pass_is_costly:
            growth = _COSTLY_PASS_GROWTH
        self._hot_guess = self.learned.hot_guess = max(int(hot * growth * overlap), 2)

    def _collect(self, cutting: Cutting, hot: int) -> Summed:
        job, parts = CutWords(self.place.scratch, cutting, hot, self._symbols, self._lent), []
        with self.report.phase("cut"):
            release_freed_memory()  # what ranking held
            for portion, cut in self.pool.map(job, self._portions):
                self._cuts[portion[0].stem] = cut.path
                parts.append(cut.fragments)
        with self.report.phase("combine"):
            parts = summed_in_workers(parts, cutting, self.place.scratch, self._lent, self.pool)
            return combine(parts, cutting, self._chooser.texts, self._memory)

    def _drop_cuts(self) -> None:
        while self._cuts:
            delete(self._cuts.popitem()[1])

    def _merge(self, fragments: Summed, floors: list[CountedPair]) -> bool:
        """Returns whether it stopped because no pair beats the floor."""
        learner = self._chooser.learner(fragments, floors)
        while (left := self._size - len(self.vocabulary)) > 0:
            # Noting takes longer than most merges, so it is done for many at once.
            most = min(left, _MERGES_NOTED_AT_ONCE - len(self.learned) % _MERGES_NOTED_AT_ONCE)
            keys, counts, ran_out = self._some_merges(learner, most)
            self._note_merges(keys, counts)
            if len(keys) < most or self.room.left_in_round < 0:
                return ran_out
            self.learned.save_if_due(self.place.checkpoint)
        return False

    def _some_merges(
        self, learner: Learner | TakingTurns, most: int
    ) -> tuple[list[int], list[int], bool]:
        """Their keys and counts, and whether no pair beats the floor. Memory may end them early."""
        keys: list[int] = []
        counts: list[int] = []
        spellings, room = self.vocabulary.spellings, self.room.left_in_round
        while len(keys) < most and room >= 0 and learner.records() <= self._most_records:
            if (key := learner.step()) < 0:
                return keys, counts, True
            keys.append(key)
            counts.append(learner.last_count)
            room -= len(spellings[-1])
        return keys, counts, False

    def _note_merges(self, keys: list[int], counts: list[int]) -> None:
        """Of the last tokens of the vocabulary."""
        if keys:
            self.room.add(self.vocabulary.spellings[-len(keys) :])
            self.learned.add(keys, counts)
            progress.advance(len(keys))
            self.report.note_merges(len(keys), len(self.learned), counts[-1])
