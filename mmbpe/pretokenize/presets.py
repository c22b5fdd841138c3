"""The patterns that `--pattern` knows by name, each in its portable spelling."""

import re
from collections.abc import Sequence

from mmbpe.errors import UsageError
from mmbpe.pretokenize.limits import MOST_REGEXES, require_within

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _llama(digits: str) -> str:
    return (
        rf"{_CONTRACTION}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
        rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
    )


def _by_case(suffix: str) -> str:
    lead = r"[^\r\n\p{L}\p{N}]?"
    upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    return (
        f"{lead}{upper}*{lower}+{suffix}|{lead}{upper}+{lower}*{suffix}"
        rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
    )


PRESETS: dict[str, tuple[str, ...]] = {
    "gpt2": (r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",),
    "cl100k": (
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}"
        r"| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++\z|\s*[\r\n]|\s+(?!\S)|\s",
    ),
    "o200k": (_by_case(_CONTRACTION + "?"),),
    "llama3": (_llama(r"\p{N}{1,3}"),),
    "qwen2": (_llama(r"\p{N}"),),
    "deepseek-coder": (
        r"[\r\n]",
        r"\s?\p{L}+",
        r"\s?\p{P}+",
        r"[\u4E00-\u9FA5\u0800-\u4E00\uAC00-\uD7FF]+",
        r"\p{N}",
    ),
    "deepseek-v3": (
        r"\p{N}{1,3}",
        r"[\u4E00-\u9FA5\u3040-\u309F\u30A0-\u30FF]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
        r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
    ),
    "superbpe-1": (_by_case(""),),
    "superbpe-2": (r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)",),
    "sentencepiece": ("(?:▁)[^▁]*|[^▁]+",),  # see `SplitRules.from_pattern` for its spaces
}


def stages_of(name_or_regex: str | Sequence[str]) -> tuple[str, ...]:
    r"""The portable regexes of a preset, of a regex in tiktoken's dialect, or of several of these.

    >>> stages_of([r"\p{N}{1,3}+", r"\s+$"])
    ('\\p{N}{1,3}', '\\s+\\z')
    """
    patterns = [name_or_regex] if isinstance(name_or_regex, str) else name_or_regex
    if not (
        isinstance(patterns, Sequence)
        and patterns
        and all(isinstance(pattern, str) and pattern for pattern in patterns)
    ):
        raise UsageError(f"--pattern takes a preset's name or a regex, not {name_or_regex!r}.")
    require_within(MOST_REGEXES, len(patterns), "There are {} patterns")
    return tuple(
        stage for pattern in patterns for stage in PRESETS.get(pattern) or [_portable(pattern)]
    )


def _portable(regex: str) -> str:
    from mmbpe.pretokenize.regex.cursor import BadPattern
    from mmbpe.pretokenize.regex.parser import parse

    if re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]+(\.[0-9]+)?", regex):
        raise UsageError(
            f"There is no pattern named {regex}. The names are {', '.join(PRESETS)}.\n"
            f"To split at this very text, write it as a regex: (?:{regex})"
        )
    try:
        return parse(regex, oniguruma=False).portable
    except BadPattern as problem:
        raise UsageError(str(problem)) from None
