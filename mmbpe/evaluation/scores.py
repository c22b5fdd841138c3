"""The outcome of `mmbpe eval`, and its forms as JSON and as a table."""

from dataclasses import dataclass, field
from typing import NamedTuple

from mmbpe.evaluation.curves import Point
from mmbpe.runtime.arrays import Int64s
from mmbpe.runtime.integrity import Json
from mmbpe.tokenizer.tokenizer import Tokenizer, model_of

ALL_INPUTS = "all inputs"
HEADINGS = (
    *("input", "tokenizer", "vocabulary", "tokens", "bytes/token", "tokens/word"),
    *("vocabulary used", "byte coverage", "round trip"),
)
TEXT_COLUMNS = 2  # the others hold numbers


class Candidate(NamedTuple):
    name: str
    tokenizer: Tokenizer


@dataclass
class TextSize:
    documents: int = 0
    bytes: int = 0
    words: int = 0  # between whitespace, so the same for every tokenizer

    def add(self, other: "TextSize") -> None:
        self.documents += other.documents
        self.bytes += other.bytes
        self.words += other.words


@dataclass(frozen=True)
class Score:
    """One tokenizer on one input, or on all."""

    input: str
    text: TextSize
    candidate: Candidate
    tokens: int
    ids_used: int
    changed_documents: int  # those that decode to other text
    curve: list[Point]

    def to_json(self) -> Json:
        model = model_of(self.candidate.tokenizer)
        return {
            "input": self.input,
            "tokenizer": self.candidate.name,
            "fingerprint": model.fingerprint,
            "vocab_size": model.vocab_size,
            **vars(self.text),
            "tokens": self.tokens,
            "bytes_per_token": _ratio(self.text.bytes, self.tokens),
            "tokens_per_word": _ratio(self.tokens, self.text.words),
            "vocab_used": self.ids_used / len(model.ids),
            "byte_coverage": model.byte_coverage,
            "round_trip": not self.changed_documents,
            "changed_documents": self.changed_documents,
            "compression": [point._asdict() for point in self.curve],
        }

    def cells(self) -> list[str]:
        """Under `HEADINGS`."""
        fields = self.to_json()
        ratios = (fields["bytes_per_token"], fields["tokens_per_word"])
        changed = f"no: {self.changed_documents:,} of {self.text.documents:,}"
        return [
            self.input,
            self.candidate.name,
            f"{fields['vocab_size']:,}",
            f"{self.tokens:,}",
            *("-" if ratio is None else f"{ratio:.3f}" for ratio in ratios),
            f"{fields['vocab_used']:.1%}",
            f"{fields['byte_coverage']}/256",
            changed if self.changed_documents else "yes",
        ]


@dataclass
class Evaluation:
    by_input: list[list[Score]] = field(default_factory=list)  # each by tokenizer, as these are:
    totals: list[Score] = field(default_factory=list)
    token_counts: list[Int64s] = field(default_factory=list)  # by id, over all inputs
    samples: list[tuple[str, str]] = field(default_factory=list)  # an input, and text from it

    def groups(self) -> list[list[Score]]:
        """The scores of each input, and of all together if there are several."""
        return [*self.by_input, self.totals] if len(self.by_input) > 1 else self.by_input

    def to_json(self) -> Json:
        return {
            "results": [score.to_json() for scores in self.by_input for score in scores],
            "totals": [score.to_json() for score in self.totals],
        }


def _ratio(amount: int, per: int) -> float | None:
    return amount / per if per else None
