"""The outcome of `mmbpe eval`, and its form as JSON."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mmbpe.evaluation.curves import Point, compression_curve
from mmbpe.runtime.arrays import Int64s
from mmbpe.runtime.integrity import Json
from mmbpe.tokenizer.tokenizer import Tokenizer, model_of

ALL_INPUTS = "all inputs"

_RENYI_ORDER = 2.5


class Candidate(NamedTuple):
    name: str
    tokenizer: Tokenizer


@dataclass
class TextSize:
    documents: int = 0
    bytes: int = 0
    characters: int = 0
    words: int = 0  # between whitespace, so the same for every tokenizer

    def add(self, other: "TextSize") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


@dataclass
class TokenUse:
    """What one tokenizer made of some text."""

    counts: Int64s  # by id
    changed_documents: int = 0  # those that decode to other text
    dropped_bytes: int = 0

    @classmethod
    def none(cls, vocab_size: int) -> "TokenUse":
        return cls(np.zeros(vocab_size, np.int64))

    @property
    def tokens(self) -> int:
        return int(self.counts.sum())

    def add(self, other: "TokenUse") -> None:
        self.counts += other.counts
        self.changed_documents += other.changed_documents
        self.dropped_bytes += other.dropped_bytes


@dataclass(frozen=True)
class Score:
    """One tokenizer on one input, or on all."""

    input: str
    text: TextSize
    candidate: Candidate
    use: TokenUse
    baseline_tokens: int

    @cached_property
    def curve(self) -> list[Point]:
        return compression_curve(model_of(self.candidate.tokenizer), self.use.counts)

    @cached_property
    def figures(self) -> Json:
        model, use, tokens = model_of(self.candidate.tokenizer), self.use, self.use.tokens
        return {
            "input": self.input,
            "tokenizer": self.candidate.name,
            "fingerprint": model.fingerprint,
            "vocab_size": model.vocab_size,
            **vars(self.text),
            "tokens": tokens,
            "percent_of_baseline": _ratio(100 * tokens, self.baseline_tokens),
            "bytes_per_token": _ratio(self.text.bytes, tokens),
            "characters_per_token": _ratio(self.text.characters, tokens),
            "tokens_per_word": _ratio(tokens, self.text.words),
            "renyi_efficiency": renyi_efficiency(use.counts, len(model.ids)),
            "vocab_used": int(np.count_nonzero(use.counts)) / len(model.ids),
            "byte_coverage": model.byte_coverage,
            "round_trip": not use.changed_documents,
            "changed_documents": use.changed_documents,
        }

    def to_json(self) -> Json:
        return {**self.figures, "compression": [point._asdict() for point in self.curve]}


@dataclass(frozen=True)
class Evaluation:
    by_input: list[list[Score]]  # each by tokenizer, as the next two are
    totals: list[Score]
    unreachable: list[list[int]]
    baseline: str
    samples: list[tuple[str, str]]  # an input, and text from it

    def groups(self) -> list[list[Score]]:
        """The scores of each input, and of all together if there are several."""
        return [*self.by_input, self.totals] if len(self.by_input) > 1 else self.by_input

    def summaries(self) -> list[Json]:
        """For each tokenizer, what is no figure of one input."""
        summaries = []
        for *scores, unreachable in zip(*self.by_input, self.unreachable, strict=True):
            sizes = [(score.use.tokens, score.text.bytes) for score in scores if score.text.bytes]
            summaries.append(
                {
                    "gini": gini([tokens / size for tokens, size in sizes]),
                    "gini_of_tokens": gini([tokens for tokens, _ in sizes]),
                    "unreachable_tokens": len(unreachable),
                    "unreachable_ids": unreachable,
                }
            )
        return summaries

    def to_json(self) -> Json:
        totals = zip(self.totals, self.summaries(), strict=True)
        return {
            "baseline": self.baseline,
            "results": [score.to_json() for scores in self.by_input for score in scores],
            "totals": [score.to_json() | summary for score, summary in totals],
        }


def gini(costs: Sequence[float]) -> float | None:
    """0 where all are equal, and near 1 where one has it all: `[1, 3]` gives 0.25."""
    if len(costs) < 2 or not sum(costs):
        return None
    ranked = sum((2 * rank + 1 - len(costs)) * cost for rank, cost in enumerate(sorted(costs)))
    return max(ranked / (len(costs) * sum(costs)), 0.0)


def renyi_efficiency(counts: Int64s, vocab_size: int) -> float | None:
    """The Rényi entropy of the tokens' shares, over that of an evenly used vocabulary."""
    if not counts.any() or vocab_size < 2:
        return None
    power_sum = float(((counts / counts.sum()) ** _RENYI_ORDER).sum())
    return abs(math.log(power_sum) / (1 - _RENYI_ORDER)) / math.log(vocab_size)


def _ratio(amount: int, per: int) -> float | None:
    return amount / per if per else None
