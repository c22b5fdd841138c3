"""Learns the merges of parity-aware BPE from the words of several languages, held in memory."""

from typing import Final, final

from librt.vecs import append, vec
from mypy_extensions import i64

from mmbpe.kernels.buffers import Array
from mmbpe.kernels.learner import Learner, keys_at_seam
from mmbpe.kernels.pair_counts import PairCounts
from mmbpe.kernels.pair_heap import LAST_KEY, NO_COUNT_REACHES, PairHeap, beats
from mmbpe.kernels.pairs import ID_BITS
from mmbpe.kernels.vocabulary import Vocabulary

_KEY_BITS: Final = 2 * ID_BITS
_MOST_PAIRS: Final = 1 << 29


@final
class Language:
    """One language in one round. Its rate is measured on the text numbered `measured_on`."""

    def __init__(self, measured_on: i64, size: float, tokens: i64, target: float) -> None:
        self.measured_on = measured_on
        self.size, self.tokens, self.target = size, tokens, target
        self.floor_count: i64 = NO_COUNT_REACHES
        self.floor_key: i64 = LAST_KEY  # with this key, no cold pair can ever be its choice
        self.heap = PairHeap()
        self.last_count: i64 = NO_COUNT_REACHES  # of the last pair that it chose
        self.has_pairs = True

    def standing(self) -> float:
        """The language with the lowest chooses next."""
        return self.size / float(self.tokens) / self.target

    def follows(self, count: i64, key: i64) -> bool:
        return count > 0 and beats(count, key, self.floor_count, self.floor_key)


@final
class ParityLearner:
    """Keeps the counts by language. A `Learner` that chooses nothing keeps the words and places."""

    def __init__(
        self,
        symbols: Array,
        weights: Array,
        cell_ends: Array,
        word_ends: Array,
        vocabulary: Vocabulary,
        languages: list[Language],
    ) -> None:
        """The words are those of one text after another, and the int64 ends say where each stops.

        The first texts are those that `languages` learn from. Any others are only measured.
        """
        self.vocabulary, self.languages = vocabulary, languages
        self.cell_ends = vec[i64](cell_ends)
        self.counts = PairCounts(_MOST_PAIRS)  # by language and key, of the pairs that it follows
        self.language_measured = vec[i64]()  # by text, or -1
        for _ in range(len(self.cell_ends)):
            self.language_measured = append(self.language_measured, -1)
        cell, word = 0, 0
        for number, language in enumerate(languages):
            self.language_measured[language.measured_on] = number
            cell_end, word_end = int(cell_ends[number]), int(word_ends[number])
            table = PairCounts(_MOST_PAIRS)
            table.add_words(symbols[cell:cell_end], weights[word:word_end], 0)
            keys, counts = table.drain()
            for index in range(len(keys)):
                self._offer(number, keys[index], counts[index])
            cell, word = cell_end, word_end
        self.words = Learner(symbols, weights, vocabulary, NO_COUNT_REACHES, 0)
        self.last_count: i64 = 0

    def records(self) -> int:
        return self.words.records() + len(self.counts)

    def step(self) -> i64:
        """Merge the worst language's best pair and return its key, or -1 if it is not known."""
        while True:
            number = self._worst()
            if number < 0:
                return -1
            language = self.languages[number]
            key = self._best_pair(number)
            if key >= 0:
                self._merge(key)
                return key
            if language.floor_key != LAST_KEY:
                return -1
            language.has_pairs = False

    def _worst(self) -> i64:
        worst: i64 = -1
        lowest = 0.0
        for number in range(i64(len(self.languages))):
            language = self.languages[number]
            if language.has_pairs and (worst < 0 or language.standing() < lowest):
                worst, lowest = number, language.standing()
        return worst

    def _best_pair(self, number: i64) -> i64:
        language = self.languages[number]
        while language.heap.size > 0:
            noted_count, key = language.heap.pop()
            count = self.counts.count_of(number << _KEY_BITS | key)
            if count < noted_count:
                if language.follows(count, key):
                    language.heap.push(count, key)
            elif self.vocabulary.within_limits(key) and self.vocabulary.is_learnable(key):
                self.last_count = language.last_count = count
                return key
        return -1

    def _offer(self, number: i64, key: i64, count: i64) -> bool:
        """Returns whether the language follows the pair."""
        language = self.languages[number]
        if not language.follows(count, key):
            return False
        self.counts.make_room(1)
        self.counts.add(number << _KEY_BITS | key, count)
        language.heap.push(count, key)
        return True

    def _merge(self, key: i64) -> None:
        """The merged pair's own counts go stale, which is safe: its token is not learned twice."""
        words = self.words
        record = words.record_of.count_of(key)
        first, last = words.join(key, record)
        places, weights = words.places, words.cell_weights
        start, text = first, i64(0)
        while start < last:  # the places ascend, so those of one text stand together
            while self.cell_ends[text] <= i64(places[start]):
                text += 1
            end, saved = start, i64(0)
            while end < last and i64(places[end]) < self.cell_ends[text]:
                saved += weights[i64(places[end])]
                end += 1
            if self.language_measured[text] >= 0:
                self.languages[self.language_measured[text]].tokens -= saved
            if text < len(self.languages):
                self._move_counts(text, key, start, end)
            start = end
        words.follow_new_pairs(key, record, first, last)

    def _move_counts(self, number: i64, key: i64, first: i64, last: i64) -> None:
        words = self.words
        merged = i64(len(self.vocabulary)) - 1
        for index in range(words.gather_contacts(merged, first, last)):
            contact = i64(words.contacts[index])
            weight = words.contact_weights[contact]
            old_key, new_key = keys_at_seam(contact, key, merged)
            if self.counts.count_of(number << _KEY_BITS | old_key) > 0:
                self.counts.add(number << _KEY_BITS | old_key, -weight)
            if self._offer(number, new_key, weight):
                words.insist_on(contact)
            words.forget(contact)
