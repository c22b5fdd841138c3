"""Which pairs may merge: by the size and text of their token, and by its Unicode scripts."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from mmbpe.errors import UsageError, require_at_least
from mmbpe.kernels.script_pieces import ScriptPieces
from mmbpe.kernels.vocabulary import UNLIMITED, Vocabulary
from mmbpe.pretokenize import unicode
from mmbpe.pretokenize.rules import MarkSpaces, Replace, SplitRules
from mmbpe.pretokenize.unicode import CharacterSet
from mmbpe.store.words import WordList
from mmbpe.tokenizer.model import Model

_FOUND_IN_ENGLISH = ("latin", "common", "inherited")
# The least code point of three or four bytes, the first after them, and how many share a beginning.
_BEGINNINGS = ((0x800, 0x10000, 64), (0x10000, 0x110000, 64), (0x10000, 0x110000, 4096))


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


def script_names(given: Iterable[str]) -> tuple[str, ...]:
    """As the Unicode table spells them: "Cyrl" gives "cyrillic"."""
    names = set()
    for name in given:
        if (known := unicode.canonical_name(name)) not in unicode.scripts():
            raise UsageError(
                f"--script {name!r} is no script of Unicode {unicode.UNICODE_VERSION}. Give a name "
                "or code such as Cyrillic, Deva or Hangul. Japanese is Han, Hiragana and Katakana."
            )
        names.add(str(known))
    return tuple(sorted(names))


def _characters_of(names: Iterable[str]) -> CharacterSet:
    return unicode.union(*map(unicode.property_set, names))


def pieces_of(names: tuple[str, ...]) -> ScriptPieces:
    """A character of three or four bytes is built from its beginning, which others share.

    That counts as a piece unless most of them are Latin or belong to all scripts, as ™ does.
    """
    own, assigned = mask_of(names), mask_of(["assigned"])
    english = mask_of(_FOUND_IN_ENGLISH) & ~own
    beginnings = set()
    for low, high, size in _BEGINNINGS:
        owns, englishes, in_all = (
            mask[low:high].reshape(-1, size).sum(axis=1) for mask in (own, english, assigned)
        )
        for block in np.flatnonzero((owns > 0) & (2 * englishes <= in_all)).tolist():
            beginnings.add(chr(low + block * size).encode()[: -1 if size == 64 else -2])
    return ScriptPieces(list(_characters_of(names)), beginnings)


def first_bytes_of(names: tuple[str, ...]) -> bytes:
    return bytes({chr(code).encode()[0] for code in np.flatnonzero(mask_of(names)).tolist()})


def words_with(first_bytes: bytes, words: WordList) -> WordList:
    """The others hold no piece, so no new token can stand in them."""
    is_first = np.zeros(256, np.bool_)
    is_first[list(first_bytes)] = True
    found = is_first[np.frombuffer(words.data, np.uint8)]
    return words.where(np.logical_or.reduceat(found, words.bounds[:-1])) if words.data else words


def tokens_with(first_bytes: bytes, spellings: list[bytes]) -> np.ndarray:
    """A bool for each id."""
    return np.array([token.translate(None, first_bytes) != token for token in spellings])


def mask_of(names: Iterable[str]) -> np.ndarray:
    """A bool for each code point."""
    mask = np.zeros(unicode.CODE_POINTS, np.bool_)
    for low, high in unicode.ranges(_characters_of(names)):
        mask[low:high] = True
    return mask
