"""The two ways to cut a word into a vocabulary's tokens, as plain data."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mmbpe.kernels.merge_list import ranks_of
from mmbpe.kernels.pairs import PairRanks
from mmbpe.runtime.arrays import Int32s, view
from mmbpe.runtime.pickling import PickledWithoutCaches

UNKNOWN_PENALTY = 10.0  # below the lowest score, in SentencePiece and in Hugging Face
NO_PIECE = -1e30  # the score of a token that is never looked for in the text


@dataclass(frozen=True, eq=False)
class Bpe(PickledWithoutCaches):
    """Joins neighbours, starting from the alphabet: the earliest merge first."""

    name: ClassVar[str] = "BPE"

    # Rows of left, right and merged id, by priority.
    merges: Int32s = field(default_factory=lambda: np.zeros((0, 3), np.int32))
    ignore_merges: bool = False  # a word that is in the vocabulary is one token, merges or no

    @cached_property
    def ranks(self) -> PairRanks:
        """All of a process's encoders share this table, as do the workers that it forks."""
        return ranks_of(self.merges.ravel(), vars(self).get("layout"))

    @cached_property
    def layout(self) -> NDArray[np.uint16]:
        """With this known, `ranks` is quick to build."""
        return view(self.ranks.layout(), np.uint16)


@dataclass(frozen=True, eq=False)
class Unigram(PickledWithoutCaches):
    """Takes the pieces whose scores have the highest sum."""

    name: ClassVar[str] = "Unigram"

    scores: NDArray[np.float64]  # log probabilities by id. Only added tokens have later ids.
    single_precision: bool = False  # sums run through a text and are rounded, as in SentencePiece

    def usable(self) -> NDArray[np.bool_]:
        return self.scores > NO_PIECE

    @cached_property
    def summed_scores(self) -> NDArray[np.float64]:
        """The scores as their library has them, whose last bit decides between equal paths."""
        if self.single_precision:
            return self.scores
        distinct, places = np.unique(self.scores, return_inverse=True)
        return np.array(list(map(_as_hugging_face_reads, distinct.tolist())))[places]

    @property
    def unknown_score(self) -> float:
        """Of a character that is no piece."""
        score = float(self.summed_scores.min(initial=np.inf, where=self.usable())) - UNKNOWN_PENALTY
        return float(np.float32(score)) if self.single_precision else score


def _as_hugging_face_reads(score: float) -> float:
    """Its JSON parser rounds twice: the digits as a whole number, and then the quotient."""
    whole, _, fraction = (text := repr(score)).partition(".")
    return score if "e" in text else float(int(whole + fraction)) / 10.0 ** len(fraction)


Segmenter: TypeAlias = Bpe | Unigram
