"""How a text becomes words, as plain data: `splitter.Splitter` carries it out.

Added tokens are cut out, what is left is normalized, and then the steps run in order.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from operator import eq
from typing import Any, Literal, TypeAlias

from mmbpe.errors import UsageError
from mmbpe.pretokenize.limits import LONGEST_SOUGHT_TOKEN, require_within
from mmbpe.pretokenize.presets import PRESETS, stages_of
from mmbpe.pretokenize.unicode import ClassName, class_ranges
from mmbpe.runtime.integrity import Json


@dataclass(frozen=True)
class AddedToken:
    """A string that is cut out of the text. A special one gets its id only where allowed."""

    content: str
    special: bool
    lstrip: bool = False  # takes the whitespace before it along
    rstrip: bool = False  # and after it
    single_word: bool = False  # counts only with no word character on either side
    normalized: bool = False  # is looked for after normalizing, and is normalized itself

    def __post_init__(self) -> None:
        if not isinstance(self.content, str) or not self.content:
            raise UsageError(f"A special or added token must be some text, not {self.content!r}.")
        size = len(self.content.encode(errors="replace"))
        require_within(LONGEST_SOUGHT_TOKEN, size, "A special or added token has {} bytes")
        if any("\ud800" <= character <= "\udfff" for character in self.content):
            raise UsageError(f"The token {self.content!r} is not valid Unicode. Choose another.")


@dataclass(frozen=True)
class Transform:
    """A normalizer with no settings."""

    name: Literal[
        "NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "StripLeft", "StripRight"
    ]


@dataclass(frozen=True)
class Prepend:
    """Puts `text` before each stretch between added tokens, unless the stretch is empty."""

    text: str


@dataclass(frozen=True)
class Replace:
    old: str
    new: str
    is_regex: bool = False


@dataclass(frozen=True)
class CharacterMap:
    """SentencePiece's normalizer, which Hugging Face calls `Precompiled` and reads otherwise."""

    table: str = field(repr=False)  # the precompiled_charsmap, in base64
    longest_match: bool = False  # as in SentencePiece
    kept: tuple[str, ...] = ()  # its user-defined symbols, which are not rewritten

    def __post_init__(self) -> None:
        object.__setattr__(self, "kept", tuple(self.kept))  # JSON has only lists


@dataclass(frozen=True)
class Split:
    """Makes a piece of each match of `pattern`, and of each stretch between matches."""

    pattern: str  # in the portable spelling


@dataclass(frozen=True)
class SplitByteNames:
    """As `Split`, after ByteLevel: `pattern` sees each byte as the character that names it."""

    pattern: str


@dataclass(frozen=True)
class SplitAtWhitespace:
    """Makes a piece of each stretch between whitespace, and drops the whitespace."""


@dataclass(frozen=True)
class MarkSpaces:
    """Writes spaces as `mark`, then puts one before a piece that does not begin with it.

    `prefix` says before which pieces: all, only the one that opens its document, or none.
    ByteLevel's `add_prefix_space` is `MarkSpaces(" ", "always")`.
    """

    mark: str
    prefix: Literal["always", "first", "never"]


Normalizer: TypeAlias = Transform | Prepend | Replace | CharacterMap
Step: TypeAlias = Split | SplitByteNames | SplitAtWhitespace | MarkSpaces

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = sorted(set(range(256)).difference(_PRINTABLE))
# By byte, the printable character by which ByteLevel names it.
BYTE_NAMES = "".join(chr(256 + _OTHERS.index(b) if b in _OTHERS else b) for b in range(256))

# Together, SentencePiece's `remove_extra_whitespaces`.
TRIM_START = Replace(r"\A +", "", is_regex=True)
TRIM_END = Replace(r"[ ▁]+\z", "", is_regex=True)
COLLAPSE_SPACES = Replace(" {2,}", " ", is_regex=True)

# Unlike the prefix of `MarkSpaces`, this comes even before a space, so decoding loses nothing.
SENTENCEPIECE_START = (Prepend("▁"),)
_SENTENCEPIECE_STEPS: tuple[Step, ...] = (
    MarkSpaces("▁", "never"),
    *map(Split, PRESETS["sentencepiece"]),
)
# Of presets that split alike, the first gives the name. "sentencepiece" is more than its splits.
_PRESET_NAMES: dict[tuple[Step, ...], str] = {
    tuple(map(Split, stages)): name
    for name, stages in reversed(PRESETS.items())
    if name != "sentencepiece"
}

# The keys are stored, so they never change.
_KINDS: dict[str, type[Normalizer | Step]] = {
    "transform": Transform,
    "prepend": Prepend,
    "replace": Replace,
    "split": Split,
    "mark_spaces": MarkSpaces,
    "character_map": CharacterMap,
    "split_byte_names": SplitByteNames,
    "split_at_whitespace": SplitAtWhitespace,
}
_KIND_NAMES = {kind: name for name, kind in _KINDS.items()}


@dataclass(frozen=True)
class SplitRules:
    normalizers: tuple[Normalizer, ...] = ()
    steps: tuple[Step, ...] = ()
    added_tokens: tuple[AddedToken, ...] = ()
    # Added tokens that are not special are SentencePiece's user-defined symbols: they are looked
    # for after normalizing, as they are written.
    user_symbols: bool = False

    @classmethod
    def from_pattern(
        cls, pattern: str | Sequence[str], special: Iterable[str] = (), added: Iterable[str] = ()
    ) -> "SplitRules":
        """`pattern` is a preset's name, a regex, or regexes to apply in turn."""
        tokens = [AddedToken(content, True) for content in special]
        tokens += [AddedToken(content, False) for content in added]
        steps: tuple[Step, ...] = tuple(map(Split, stages_of(pattern)))
        if "sentencepiece" in ([pattern] if isinstance(pattern, str) else pattern):
            marked = (*_SENTENCEPIECE_STEPS[:1], *steps)
            return cls(SENTENCEPIECE_START, marked).with_tokens(tokens)
        return cls(steps=steps).with_tokens(tokens)

    def with_tokens(self, tokens: Iterable[AddedToken]) -> "SplitRules":
        """These rules with `tokens` in place of their added tokens. Of repeats the first stays."""
        by_content: dict[str, AddedToken] = {}
        for token in tokens:
            if by_content.setdefault(token.content, token).special != token.special:
                raise UsageError(
                    f"{token.content!r} cannot be both a special and an added token. Choose one."
                )
        return replace(self, added_tokens=tuple(by_content.values()))

    def splits_like(self, other: "SplitRules") -> bool:
        """Whether both make the same words of a text that holds no added token."""
        return self.normalizers == other.normalizers and self.steps == other.steps

    def token_lists(self) -> Json:
        """The texts of the special tokens and of the other added ones, for `mmbpe info`."""
        return {
            name: [token.content for token in self.added_tokens if token.special == special]
            for name, special in (("special_tokens", True), ("added_tokens", False))
        }

    def to_json(self) -> Json:
        return {
            "normalizers": [_part_to_json(part) for part in self.normalizers],
            "steps": [_part_to_json(part) for part in self.steps],
            "added_tokens": [dict(vars(token)) for token in self.added_tokens],
            **({"user_symbols": True} if self.user_symbols else {}),
        }

    @classmethod
    def from_json(cls, record: Json) -> "SplitRules":
        return cls(
            tuple(map(_part_from_json, record["normalizers"])),
            tuple(map(_part_from_json, record["steps"])),
            tuple(AddedToken(**token) for token in record["added_tokens"]),
            record.get("user_symbols", False),
        )

    def describe(self) -> str:
        """The normalizers and steps for a message, such as `NFC, then gpt2`."""
        if (self.normalizers, self.steps) == (SENTENCEPIECE_START, _SENTENCEPIECE_STEPS):
            return "sentencepiece"
        preset = _PRESET_NAMES.get(self.steps)
        steps = [preset] if preset else [*map(_describe, self.steps)] or ["no splitting"]
        return ", then ".join([*map(_describe, self.normalizers), *steps])


def acts_on_the_start(normalizer: Normalizer) -> bool:
    """Such a one leaves alone a stretch that goes on from a cut."""
    return isinstance(normalizer, Prepend) or normalizer == TRIM_START


def _part_to_json(part: Normalizer | Step) -> Json:
    return {"kind": _KIND_NAMES[type(part)], **vars(part)}


def _part_from_json(record: Json) -> Any:
    fields = dict(record)
    return _KINDS[fields.pop("kind")](**fields)


def _describe(part: Normalizer | Step) -> str:
    match part:
        case Transform(name):
            return name
        case Prepend(text):
            return f"prepend {text!r}"
        case Replace(old, new):
            return f"replace {old!r} with {new!r}"
        case Split(pattern):
            return _PRESET_NAMES.get((part,), pattern)
        case CharacterMap():
            return "SentencePiece's character map"
        case SplitByteNames(pattern):
            return f"on bytes, {_describe(Split(pattern))}"
        case SplitAtWhitespace():
            return "split at whitespace"
        case MarkSpaces(mark, prefix):
            return f"spaces as {mark!r} (prefix: {prefix})"


_NORMALIZERS: dict[Normalizer | Step, str] = {
    TRIM_START: "drop spaces at the start",
    TRIM_END: "drop spaces at the end",
    COLLAPSE_SPACES: "one space for several",
}
_PREFIXES = {"always": ", and one first", "first": ", and one at the start", "never": ""}
_CLASSES: dict[ClassName, str] = {"digit": "digit", "punctuation": "punctuation mark"}

_CLASS = re.compile(r"(?<!\\)\[(\^?)((?:\\.|[^\\\]])+)\]", re.DOTALL)
_RANGE = re.compile(r"([^\0-\x7f])-.")
_ESCAPE = re.compile(r"\\(?:u([0-9A-Fa-f]{4})|x\{([0-9A-Fa-f]+)\})")
_ONE = r"(?P<one><[^<>]+>|\\?[^\\])"
# What the pre-tokenizers of Hugging Face and the cut between words become, with classes named.
_SHAPES = {
    _ONE: "split off each {}",
    rf"\(\?:{_ONE}\)\+": "split off each run of {}s",
    rf"\(\?:{_ONE}\)(?P<other>.+)\*\|(?P=other)\+": "split before each {}",
    rf"(?P<other>.+)\+\(\?:{_ONE}\)\?\|\(\?:(?P=one)\)": "split after each {}",
    rf"{_ONE}\?\[\^(?P=one)\\s\]\+\|(?P=one)\+\(\?!.+\)\|(?P=one)\+\|\\s\+": "split into words",
}
_MOST_SCRIPTS = 3
_MOST_SHOWN, _SHOWN_BEFORE = 100, 20  # characters in all, and before the first that differs


def in_words(rules: SplitRules) -> str:
    """Such as `split off each digit, then gpt2`, where `describe` would fill the screen."""
    described = replace(rules, normalizers=()).describe()
    is_named = not rules.steps or described in PRESETS
    steps = [described] if is_named else list(map(_step_in_words, rules.steps))
    normalizers = (_NORMALIZERS.get(each, _describe(each)) for each in rules.normalizers)
    return ", then ".join([*normalizers, *steps])


def contrasted(first: SplitRules, second: SplitRules) -> list[str]:
    """Two rules that differ, in words. Of a long regex, only the part where they do."""
    texts = [in_words(first), in_words(second)]
    if texts[0] == texts[1]:
        texts = [first.describe(), second.describe()]
    if max(map(len, texts)) <= _MOST_SHOWN:
        return texts
    alike = sum(1 for _ in takewhile(bool, map(eq, *texts)))
    start = max(alike - _SHOWN_BEFORE, 0)
    end = start + _MOST_SHOWN
    return ["..." * (start > 0) + text[start:end] + "..." * (len(text) > end) for text in texts]


def _step_in_words(step: Step) -> str:
    if isinstance(step, MarkSpaces):
        if step == MarkSpaces(" ", "always"):
            return "a space first"
        return f"spaces as {step.mark!r}{_PREFIXES[step.prefix]}"
    text = _CLASS.sub(_class_in_words, _describe(step))
    for shape, words in _SHAPES.items() if isinstance(step, Split) else ():
        if match := re.fullmatch(shape, text):
            one = match["one"]
            return words.format(one[1:-1] if len(one) > 2 else repr(one[-1]))
    return text


def _class_in_words(match: re.Match[str]) -> str:
    members = _ESCAPE.sub(lambda escape: chr(int(escape[1] or escape[2], 16)), match[2])
    if not (firsts := _RANGE.findall(members)):
        return match[0]
    listed = re.sub(r"\\(.)", r"\1", members)
    for name, words in _CLASSES.items():
        runs = (chr(a) + f"-{chr(b)}" * (b > a) for a, b in class_ranges(name))
        if listed == "".join(runs):
            return f"<{'non-' * bool(match[1])}{words}>"
    scripts = Counter(unicodedata.name(first, "other").split()[0].title() for first in firsts)
    named = "/".join(script for script, _ in scripts.most_common(_MOST_SCRIPTS))
    more = " or other" * (len(scripts) > _MOST_SCRIPTS)
    return f"<{'non-' * bool(match[1])}{named.replace('Cjk', 'CJK')}{more} character>"
