"""Which pairs may merge."""

from dataclasses import dataclass

import numpy as np

from mmbpe.errors import UsageError, require_at_least
from mmbpe.kernels.vocabulary import UNLIMITED, Vocabulary
from mmbpe.pretokenize.rules import MarkSpaces, Replace, SplitRules
from mmbpe.tokenizer.model import Model
from mmbpe.training.bpe.scripts import pieces_of


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_token_bytes: int | None = None
    max_token_words: int | None = None
    forbid: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_at_least(2, "--max-token-bytes", self.max_token_bytes)
        require_at_least(1, "--max-token-words", self.max_token_words)
        if "" in self.forbid:
            raise UsageError("--forbid needs some text: every token holds the empty string.")
        make_plain(self)

    def vocabulary(self, model: Model, scripts: tuple[str, ...] = ()) -> Vocabulary:
        space = _space_of(model.rules)
        return Vocabulary(
            model.spellings(),
            model.taken_spellings(),
            space.encode(),
            self.max_token_bytes or UNLIMITED,
            self.max_token_words or UNLIMITED,
            [text.replace(" ", space).encode(errors="surrogatepass") for text in self.forbid],
            pieces_of(scripts) if scripts else None,
        )


def make_plain(settings: object) -> None:
    """Turn the numpy numbers in a frozen dataclass into Python's, which JSON can hold."""

    def plain(value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(plain, value))
        return value.item() if isinstance(value, np.generic) else value

    vars(settings).update({name: plain(value) for name, value in vars(settings).items()})


def _space_of(rules: SplitRules) -> str:
    """How a space is written in a token: SentencePiece-style rules put a mark in its place."""
    for part in (*rules.normalizers, *rules.steps):
        match part:
            case MarkSpaces(mark) | Replace(" ", mark, False) if mark:
                return mark
    return " "
