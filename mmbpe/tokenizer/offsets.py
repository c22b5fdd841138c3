"""Which characters of a text each of its tokens stands for, traced through the normalizers."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from mmbpe.pretokenize.normalizers import class_mask, code_points, normalize_texts, token_spellings
from mmbpe.pretokenize.regex.pattern import compiled
from mmbpe.pretokenize.rules import (
    MarkSpaces,
    Normalizer,
    Prepend,
    Replace,
    SplitAtWhitespace,
    Transform,
)
from mmbpe.pretokenize.splitter import AddedTokenSearch, TextRuns, Words
from mmbpe.runtime.arrays import Int32s, Int64s, bounds_of
from mmbpe.tokenizer.decoder import vocabulary_bytes
from mmbpe.tokenizer.encoder import AllowSpecial, BatchEncoder
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.segmenters import Unigram

# Ever smaller parts of a text, which most normalizers rewrite each on its own.
_PARTS = (r"\s*\S+|\s+", r"\X")

Span = tuple[int, int]

_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")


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


def _normalize_traced(normalizers: Iterable[Normalizer], traced: Traced) -> Traced:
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


class OffsetFinder:
    """The encoder gives the words and the ids. This follows the text's way to those words."""

    def __init__(self, model: Model) -> None:
        self._model, self._rules = model, model.rules
        self._spellings = [token or b"" for token in vocabulary_bytes(model)]
        self._sizes = np.array(list(map(len, self._spellings)))
        self._token_spellings = token_spellings(model.rules)
        self._spaces = [
            ord(step.mark) for step in self._rules.steps if isinstance(step, MarkSpaces)
        ]
        self._drops_whitespace = SplitAtWhitespace() in self._rules.steps
        # Where one of these stands, the sizes of the ids do not tell the places.
        self._is_odd = np.zeros(model.vocab_size, np.bool_)
        if model.unknown_id is not None:
            self._is_odd[model.unknown_id] = True
        if isinstance(model.segmenter, Unigram) and model.unit == "unicode":
            self._is_odd[[id_ for id_ in model.byte_ids if id_ >= 0]] = True

    def encode(
        self, encoder: BatchEncoder, text: str, data: bytes, allowed: AllowSpecial
    ) -> tuple[list[int], list[Span]]:
        """`data` is `text` in UTF-8."""
        words = encoder.splitter.split(data, np.array([0, len(data)], np.int32), allowed)
        word_ids, id_bounds = encoder.encode_words(words)
        firsts, ends = self._places(words, word_ids, id_bounds)
        traced = Traced.of(text)._replace(text=data.decode())
        if len(traced.text) != len(text):
            pairs = (pair.span() for pair in _SURROGATE_PAIR.finditer(text))
            traced = Traced.of(text).replaced(traced.text, pairs, 1)

        ids: list[int] = []
        spans: list[Span] = []
        word_spans = pairwise([0, *words.run_ends.tolist()])
        runs = self._runs(traced, encoder, allowed)
        for (run, span), (first, stop), token in zip(
            runs, word_spans, words.run_tokens, strict=True
        ):
            if first < stop:
                start = words.bounds[first]
                run_data = words.data[start : words.bounds[stop]]
                run = self._after_steps(run, run_data.decode())
                characters = np.cumsum(np.frombuffer(run_data, np.uint8) & 0xC0 != 0x80) - 1
                own = slice(id_bounds[first], id_bounds[stop])
                ids += word_ids[own].tolist()
                spans += zip(
                    run.starts[characters[firsts[own] - start]].tolist(),
                    run.ends[characters[ends[own] - 1 - start]].tolist(),
                    strict=True,
                )
            if span is not None:
                ids.append(self._model.added_ids[token])
                spans.append(span)
        return ids, spans

    def _runs(
        self, traced: Traced, encoder: BatchEncoder, allowed: AllowSpecial
    ) -> Iterator[tuple[Traced, Span | None]]:
        """The normalized stretches, each with the span of the added token that ends it."""
        in_raw, in_normalized = encoder.splitter.searches(allowed)
        for raw, raw_span in self._cut(traced, in_raw, self._token_spellings[0]):
            normal = _normalize_traced(self._rules.normalizers, raw)
            for run, span in self._cut(normal, in_normalized, self._token_spellings[1]):
                yield run, span or raw_span

    def _cut(
        self, traced: Traced, search: AddedTokenSearch, spellings: list[bytes]
    ) -> Iterator[tuple[Traced, Span | None]]:
        text, data = traced.text, traced.text.encode()
        bounds, one = np.array([0, len(data)], np.int32), np.arange(2, dtype=np.int32)
        runs = search.cut(TextRuns(data, bounds, np.full(1, -1, np.int32), one))
        start = after_content = 0
        for (first, stop), index in zip(pairwise(runs.bounds), runs.tokens, strict=True):
            end = start + len(runs.data[first:stop].decode())
            if index < 0:
                yield traced.part(start, end), None
                return
            token, content = self._rules.added_tokens[index], spellings[index].decode()
            # A token of whitespace can lie in what the one before it took along.
            place = text.index(content, end if end > start else after_content)
            after = after_content = place + len(content)
            while token.rstrip and after < len(text) and class_mask("whitespace")[ord(text[after])]:
                after += 1
            begin = min(end, place)
            yield traced.part(start, end), (int(traced.starts[begin]), int(traced.ends[after - 1]))
            start = after

    def _after_steps(self, run: Traced, text: str) -> Traced:
        """The steps change only spaces. One that they put in belongs to the character after it."""
        if text == run.text:
            return run
        old = code_points(run.text)
        kept = np.arange(len(old))
        if self._drops_whitespace:
            kept = kept[~class_mask("whitespace")[old]]
        spaces = [ord(" "), *self._spaces]
        old_letters = np.r_[-1, np.flatnonzero(~np.isin(old[kept], spaces)), len(kept) - 1]
        is_letter = ~np.isin(code_points(text), spaces)
        new_letters, passed = np.r_[-1, np.flatnonzero(is_letter)], np.cumsum(is_letter)
        places = old_letters[passed] + np.arange(len(text)) - new_letters[passed]
        origins = kept[np.minimum(places, old_letters[passed + 1])]
        return Traced(text, run.starts[origins], run.ends[origins])

    def _places(self, words: Words, ids: Int32s, id_bounds: Int32s) -> tuple[Int64s, Int64s]:
        """Where each token begins and ends in `words.data`."""
        before = bounds_of(self._sizes[ids], np.int64)
        shifts = (words.bounds[:-1] - before[id_bounds[:-1]]).repeat(np.diff(id_bounds))
        firsts, ends = before[:-1] + shifts, before[1:] + shifts
        odd = np.searchsorted(id_bounds, np.flatnonzero(self._is_odd[ids]), "right") - 1
        has_dropped = np.diff(before[id_bounds]) != np.diff(words.bounds)
        for word in np.union1d(odd, np.flatnonzero(has_dropped & (np.diff(id_bounds) > 0))):
            start, own = words.bounds[word], slice(id_bounds[word], id_bounds[word + 1])
            data = words.data[start : words.bounds[word + 1]]
            firsts[own], ends[own] = start + np.array(self._odd_places(data, ids[own].tolist())).T
        return firsts, ends

    def _odd_places(self, word: bytes, ids: list[int]) -> list[Span]:
        """Unknown text reaches to the next token. Unigram gives each of its bytes all of it."""
        model, places, start = self._model, [], 0
        for index, id_ in enumerate(ids):
            if id_ != model.unknown_id:
                start, end = _place_among_dropped(word, self._spellings[id_], start)
            else:
                end = start + 1
                if model.fuse_unknown:
                    following = ids[index + 1 : index + 2]
                    found = word.find(self._spellings[following[0]], end) if following else -1
                    end = len(word) if found < 0 else found
                while model.unit == "unicode" and end < len(word) and word[end] & 0xC0 == 0x80:
                    end += 1
            places.append((min(start, len(word) - 1), min(end, len(word))))
            start = end
        fused: list[Span] = []
        is_byte = (id_ != model.unknown_id and self._is_odd[id_] for id_ in ids)
        for are_bytes, group in groupby(zip(is_byte, places, strict=True), itemgetter(0)):
            own = [place for _, place in group]
            fused += [(own[0][0], own[-1][1])] * len(own) if are_bytes else own
        return fused


def _place_among_dropped(word: bytes, token: bytes, start: int) -> Span:
    """A token may stand after bytes that were dropped, and even around them."""
    places = [start - 1]
    for byte in token:
        places.append(max(word.find(byte, places[-1] + 1), places[-1]))
    return places[1], places[-1] + 1
