"""The outcome of `mmbpe eval`: its figures, as JSON and as tables for the terminal and the page."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mmbpe.errors import printable
from mmbpe.evaluation.display import columns_taken
from mmbpe.runtime.arrays import Int64s
from mmbpe.runtime.integrity import Json
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.segmenters import Bpe
from mmbpe.tokenizer.tokenizer import Tokenizer, model_of

# Sizes that people choose, and enough between them to draw a curve.
_CURVE_SIZES = sorted(
    step * 10**power for step in (10, 12, 16, 20, 24, 32, 40, 50, 64, 80) for power in range(1, 6)
)

ALL_INPUTS = "all inputs"

_RENYI_ORDER = 2.5

_LONGEST_PLAIN_NAME = 24


class Point(NamedTuple):
    vocab_size: int
    tokens: int


def compression_curve(model: Model, token_counts: Int64s) -> list[Point]:
    """From no merges to all of them. `token_counts` goes by id, with all merges.

    BPE with fewer merges stops on the way to the full result. So undoing the merges from the last
    to the first, each turning its token into two, passes through the result of every smaller size.
    """
    if not isinstance(model.segmenter, Bpe):  # a smaller Unigram has other scores
        return [Point(model.vocab_size, int(token_counts.sum()))]
    merges = model.segmenter.merges
    # Where several merges make one token, as in files converted from ranks, the first stands in.
    _, firsts = np.unique(merges[:, 2], return_index=True)
    counts = token_counts.tolist()
    size, tokens = model.vocab_size, sum(counts)
    totals = {size: tokens}
    for left, right, merged in merges[np.sort(firsts)[::-1]].tolist():
        counts[left] += counts[merged]
        counts[right] += counts[merged]
        size, tokens = size - 1, tokens + counts[merged]
        totals[size] = tokens
    sizes = sorted({size, *filter(totals.__contains__, _CURVE_SIZES), model.vocab_size})
    return [Point(size, totals[size]) for size in sizes]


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


class ScoreTable(NamedTuple):
    title: str
    headings: list[str]
    rows: list[list[str]]
    text_columns: int  # the others hold numbers

    def lines(self) -> Iterator[str]:
        rows = [self.headings, *self.rows]
        table = [[printable(cell).replace("\n", r"\n") for cell in row] for row in rows]
        widths = [max(map(columns_taken, column)) for column in zip(*table, strict=True)]
        for row in table:
            cells = []
            for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
                gap = " " * (width - columns_taken(cell))
                cells.append(cell + gap if index < self.text_columns else gap + cell)
            yield "  ".join(cells)


class ShortNames:
    """Long paths without the folders that they all begin with."""

    def __init__(self, names: Sequence[str]) -> None:
        common = os.path.commonprefix([name.rstrip("/\\") for name in names])  # noqa: RUF071
        is_worth_it = len(names) > 1 and max(map(len, names)) > _LONGEST_PLAIN_NAME
        self.folder = common[: max(common.rfind("/"), common.rfind(os.sep)) + 1] * is_worth_it

    def __call__(self, name: str) -> str:
        return name if name == ALL_INPUTS else name.removeprefix(self.folder)


class ScoreTables:
    def __init__(self, evaluation: Evaluation) -> None:
        self._evaluation = evaluation
        self.input_name = ShortNames([scores[0].input for scores in evaluation.by_input])
        self.tokenizer_name = ShortNames([score.candidate.name for score in evaluation.totals])

    def folders(self) -> list[str]:
        """What the names leave out."""
        kinds = {"inputs": self.input_name.folder, "tokenizers": self.tokenizer_name.folder}
        return [f"The {kind} are in {folder}" for kind, folder in kinds.items() if folder]

    def grid(self) -> ScoreTable | None:
        """None where there is nothing to compare with."""
        evaluation = self._evaluation
        if len(evaluation.totals) == 1:
            return None
        names = [self.tokenizer_name(score.candidate.name) for score in evaluation.totals]
        rows = [
            [
                self.input_name(scores[0].input),
                *(_number(score.figures["percent_of_baseline"], ".1f", "%") for score in scores),
            ]
            for scores in evaluation.groups()
        ]
        title = f"Tokens as a percentage of those of {self.tokenizer_name(evaluation.baseline)}"
        return ScoreTable(title, ["input", *names], rows, 1)

    def summary(self) -> ScoreTable:
        headings = ["tokenizer", "vocabulary", "unreachable", "byte coverage", "Rényi efficiency"]
        headings += ["Gini of tokens/byte", "Gini of tokens"]
        rows = [
            [
                self.tokenizer_name(score.candidate.name),
                f"{score.figures['vocab_size']:,}",
                f"{summary['unreachable_tokens']:,}",
                f"{score.figures['byte_coverage']}/256",
                _number(score.figures["renyi_efficiency"]),
                _number(summary["gini"]),
                _number(summary["gini_of_tokens"]),
            ]
            for score, summary in zip(
                self._evaluation.totals, self._evaluation.summaries(), strict=True
            )
        ]
        return ScoreTable("Each tokenizer", headings, rows, 1)

    def details(self) -> ScoreTable:
        headings = ["input", "tokenizer", "tokens", "bytes/token", "characters/token"]
        headings += ["tokens/word", "vocabulary used", "round trip"]
        rows = [self._details(score) for scores in self._evaluation.groups() for score in scores]
        return ScoreTable("Each input", headings, rows, 2)

    def _details(self, score: Score) -> list[str]:
        figures = score.figures
        ratios = ("bytes_per_token", "characters_per_token", "tokens_per_word")
        changed = f"no: {figures['changed_documents']:,} of {figures['documents']:,}"
        return [
            self.input_name(score.input),
            self.tokenizer_name(score.candidate.name),
            f"{figures['tokens']:,}",
            *(_number(figures[name]) for name in ratios),
            f"{figures['vocab_used']:.1%}",
            "yes" if figures["round_trip"] else changed,
        ]


def _number(value: float | None, form: str = ".3f", suffix: str = "") -> str:
    return "-" if value is None else f"{value:{form}}{suffix}"
