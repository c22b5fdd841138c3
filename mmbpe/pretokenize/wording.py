"""Splitting rules in words, where their regexes would fill the screen with Unicode ranges."""

import re
import unicodedata
from collections import Counter
from dataclasses import replace
from itertools import takewhile
from operator import eq

from mmbpe.pretokenize.presets import PRESETS
from mmbpe.pretokenize.rules import (
    COLLAPSE_SPACES,
    TRIM_END,
    TRIM_START,
    MarkSpaces,
    Normalizer,
    Split,
    SplitRules,
    Step,
)
from mmbpe.pretokenize.unicode import ClassName, class_ranges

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
    """Such as `split off each digit, then gpt2`. `SplitRules.describe` is exact instead."""
    described = replace(rules, normalizers=()).describe()
    is_named = not rules.steps or described in PRESETS
    steps = [described] if is_named else list(map(_step, rules.steps))
    return ", then ".join([*map(_normalizer, rules.normalizers), *steps])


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


def _normalizer(normalizer: Normalizer) -> str:
    exact = SplitRules((normalizer,)).describe().removesuffix(", then no splitting")
    return _NORMALIZERS.get(normalizer, exact)


def _step(step: Step) -> str:
    if isinstance(step, MarkSpaces):
        if step == MarkSpaces(" ", "always"):
            return "a space first"
        return f"spaces as {step.mark!r}{_PREFIXES[step.prefix]}"
    text = _CLASS.sub(_class_in_words, SplitRules(steps=(step,)).describe())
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
