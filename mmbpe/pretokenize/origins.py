"""Where each character of a normalized text came from."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from mmbpe.pretokenize.normalizers import normalize_texts
from mmbpe.pretokenize.regex.pattern import compiled
from mmbpe.pretokenize.rules import Normalizer, Prepend, Replace, Transform
from mmbpe.runtime.arrays import Int64s

# Ever smaller parts of a text, which most normalizers rewrite each on its own.
_PARTS = (r"\s*\S+|\s+", r"\X")


class Traced(NamedTuple):
    """A text whose character `i` stands for `original[starts[i]:ends[i]]`."""

    text: str
    starts: Int64s
    ends: Int64s

    @classmethod
    def of(cls, text: str) -> "Traced":
        return cls(text, np.arange(len(text)), np.arange(1, len(text) + 1))

    def part(self, start: int, end: int) -> "Traced":
        return Traced(self.text[start:end], self.starts[start:end], self.ends[start:end])

    def rewritten(self, text: str, old_sizes: Sequence[int], new_sizes: Sequence[int]) -> "Traced":
        """As `text`, where stretches of the old sizes became stretches of the new ones."""
        old, new = np.array(old_sizes, np.int64), np.array(new_sizes, np.int64)
        ends = np.cumsum(old)
        first, last = (ends - old).repeat(new), (ends - 1).repeat(new)
        return Traced(text, self.starts[first], self.ends[last])

    def replaced(self, text: str, spans: Iterable[tuple[int, int]], size: int) -> "Traced":
        """As `text`, where each of these spans became `size` characters."""
        old: list[int] = []
        new: list[int] = []
        done = 0
        for start, end in (*spans, (len(self.text), len(self.text))):
            kept = [1] * (start - done)
            old += [*kept, end - start]
            new += [*kept, size * (end > start)]
            done = end
        return self.rewritten(text, old, new)


def normalize_traced(normalizers: Iterable[Normalizer], traced: Traced) -> Traced:
    for normalizer in normalizers:
        traced = _apply(normalizer, traced)
    return traced


def _apply(normalizer: Normalizer, traced: Traced) -> Traced:
    def change(texts: Iterable[str]) -> list[str]:
        return [data.decode() for data in normalize_texts([normalizer], texts)]

    old = traced.text
    if (new := change([old])[0]) == old:
        return traced
    match normalizer:
        case Prepend(text):
            return traced.rewritten(new, [1] * len(old), [1 + len(text), *[1] * (len(old) - 1)])
        case Replace(text, replacement, is_regex=False):
            ends = list(accumulate(len(gap) + len(text) for gap in old.split(text)))[:-1]
            return traced.replaced(new, ((end - len(text), end) for end in ends), len(replacement))
        case Replace(pattern, replacement):
            spans = compiled(pattern).backtracker.match_spans(old)
            return traced.replaced(new, spans, len(replacement))
        case Transform("StripLeft"):
            return traced.part(len(old) - len(new), len(old))
        case Transform("StripRight"):
            return traced.part(0, len(new))
    return traced.rewritten(new, *_stretches(change, old, new, _PARTS))


def _stretches(
    change: Callable[[Iterable[str]], list[str]], old: str, new: str, patterns: Sequence[str]
) -> tuple[list[int], list[int]]:
    """The sizes, before and after, of the smallest stretches that `change` rewrites apart."""
    import regex

    if old == new:
        return [1] * len(old), [1] * len(old)
    distinct = list(set(old))
    forms = list(map(dict(zip(distinct, change(distinct), strict=True)).__getitem__, old))
    if "".join(forms) == new:
        return [1] * len(old), list(map(len, forms))
    for level, pattern in enumerate(patterns, 1):
        parts = regex.findall(pattern, old)
        if "".join(forms := change(parts)) == new:
            before: list[int] = []
            after: list[int] = []
            for part, form in zip(parts, forms, strict=True):
                sizes = _stretches(change, part, form, patterns[level:])
                before += sizes[0]
                after += sizes[1]
            return before, after
    return [len(old)], [len(new)]
