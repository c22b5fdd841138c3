"""`mmbpe.Trainer`: the merge engine, one step at a time."""

import operator
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from mmbpe.errors import Error, UsageError, require_at_least
from mmbpe.kernels.learner import Learner
from mmbpe.kernels.pair_heap import LAST_KEY
from mmbpe.kernels.pairs import MOST_IDS
from mmbpe.keywords import keywords_checked, strings
from mmbpe.pretokenize.rules import SplitRules
from mmbpe.runtime.arrays import bounds_of
from mmbpe.store.layout import MOST_TEXT_BYTES
from mmbpe.store.words import WordList
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.token_names import Unit
from mmbpe.tokenizer.tokenizer import Tokenizer
from mmbpe.training.bpe.checkpoint import Learned
from mmbpe.training.bpe.limits import Limits
from mmbpe.training.bpe.word_files import Speller
from mmbpe.training.characters import character_counts, most_frequent
from mmbpe.training.settings import require_unit


class Trainer:
    """Learns from word counts held in memory, one merge at a time.

    `pattern` is how the resulting tokenizer splits text; the words are taken as they are given.

    >>> trainer = mmbpe.Trainer(special_tokens=["<|endoftext|>"])
    >>> trainer.add_words([(" the", 120), (" that", 7)])
    >>> trainer.step(), trainer.last_merge_count, trainer.vocab_size
    ((b't', b'h'), 127, 258)
    """

    @keywords_checked
    def __init__(
        self,
        *,
        special_tokens: str | Sequence[str] = ("<|endoftext|>",),
        unit: Unit = "byte",
        alphabet_size: int | None = None,
        pattern: str | Sequence[str] = "cl100k",
        min_frequency: int = 0,
        max_token_bytes: int | None = None,
        max_token_words: int | None = None,
        forbid: str | Sequence[str] = (),
    ) -> None:
        require_unit(unit, alphabet_size)
        require_at_least(0, "min_frequency", min_frequency)
        self._alphabet_size = alphabet_size
        self._least_count = max(min_frequency, 1)
        self._limits = Limits(
            max_token_bytes=max_token_bytes, max_token_words=max_token_words, forbid=strings(forbid)
        )
        self._rules = SplitRules.from_pattern(pattern, strings(special_tokens))
        self._unit = unit
        self._start: Model | None = None
        self._counts: dict[bytes, int] = {}
        self._learned = Learned()
        self._learner: Learner | None = None

    @property
    def vocab_size(self) -> int:
        """The special tokens, the alphabet and the tokens learned so far."""
        return self._starting_model().vocab_size + len(self._learned)

    @property
    def last_merge_count(self) -> int | None:
        """How often the last merge's pair stood in the words. None before the first."""
        return self._learned.counts[-1] if self._learned else None

    def add_words(self, words: Mapping[str, int] | Iterable[tuple[str, int]]) -> None:
        """Add to the counts. After a step, the merges so far and the alphabet stay as they are.

        >>> trainer = mmbpe.Trainer()
        >>> trainer.add_words({"ab": 2, "cd": 1})
        >>> trainer.add_words([("cd", 2)])
        >>> trainer.step(), trainer.last_merge_count
        ((b'c', b'd'), 3)
        """
        pairs = words.items() if isinstance(words, Mapping) else words
        checked = [_checked(*pair) for pair in pairs]  # so that a bad one changes nothing
        for word, count in checked:
            if word and count:
                self._counts[word] = self._counts.get(word, 0) + count
        self._learner = None
        if not self._learned:
            self._start = None

    def step(self) -> tuple[bytes, bytes] | None:
        """Learn the next merge and return its two tokens, or None if no pair is left.

        >>> trainer.step(), trainer.step()
        ((b'a', b'b'), None)
        """
        if self._learner is None:
            self._learner = self._new_learner()
        if self.vocab_size >= MOST_IDS or (key := self._learner.step()) < 0:
            return None
        self._learned.add([key], [self._learner.last_count])
        ((left, right),) = self._learned.pairs(-1).tolist()
        spellings = self._learner.vocabulary.spellings
        return spellings[left], spellings[right]

    def tokenizer(self) -> Tokenizer:
        """The tokenizer with the merges so far. Training can go on.

        >>> trainer.tokenizer().encode("abcd")
        [258, 257]
        """
        return Tokenizer(self._starting_model().with_merges(self._learned.pairs()))

    def _starting_model(self) -> Model:
        if self._start is None:
            characters = []
            if self._unit == "unicode":
                characters = most_frequent(character_counts(self._words()), self._alphabet_size)
            self._start = Model.initial(self._rules, self._unit, characters)
        return self._start

    def _words(self) -> WordList:
        if sum(len(word) * count for word, count in self._counts.items()) > MOST_TEXT_BYTES:
            raise Error("The counts add up to more than 64 bits hold. Divide them by some factor.")
        bounds = bounds_of([*map(len, self._counts)], np.int32)
        return WordList(
            b"".join(self._counts), bounds, np.array([*self._counts.values()], np.int64)
        )

    def _new_learner(self) -> Learner:
        model = self._starting_model().with_merges(self._learned.pairs())
        page = Speller(model)(self._words())
        return Learner(*page, self._limits.vocabulary(model), self._least_count, LAST_KEY)


def _checked(word: str, count: int) -> tuple[bytes, int]:
    require_at_least(0, f"The count of {word!r}", count)
    try:
        return word.encode(), operator.index(count)
    except (AttributeError, TypeError, UnicodeEncodeError):
        raise UsageError(
            f"add_words takes pairs of valid text and a count, not {(word, count)!r}."
        ) from None
