"""Turns a batch of documents into added tokens and words, by a tokenizer's or a store's rules."""

import codecs
from collections.abc import Sequence
from functools import cache, cached_property
from itertools import groupby, pairwise
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from mmbpe.errors import warn
from mmbpe.kernels import added_tokens as kernel
from mmbpe.kernels.plain_text import find
from mmbpe.kernels.scan import Scanner
from mmbpe.kernels.whitespace import split_at_whitespace
from mmbpe.pretokenize.limits import admit_growth
from mmbpe.pretokenize.normalizers import (
    Stretches,
    add_prefix,
    class_mask,
    normalize,
    replace_text,
    token_spellings,
)
from mmbpe.pretokenize.regex.pattern import Pattern, compiled
from mmbpe.pretokenize.rules import (
    BYTE_NAMES,
    AddedToken,
    MarkSpaces,
    Replace,
    Split,
    SplitAtWhitespace,
    SplitByteNames,
    SplitRules,
)
from mmbpe.runtime.arrays import Int32s, bounds_of, view
from mmbpe.runtime.sizes import MIB

# With more, one pass of the kernel is quicker than a search for each.
_MOST_CLUES = 4

_MOST_SEARCHES_KEPT = 16
_ORDINARY_REGEX_BYTES = 16 * MIB  # which every job has room for
_NAME_SIZES = bytes(len(name.encode()) for name in BYTE_NAMES)
# The steps of T5 and XLM-R, which one pass carries out.
_MARKED_WORDS = (SplitAtWhitespace(), MarkSpaces("▁", "always"), Split("(?:▁)[^▁]*|[^▁]+"))


class TextRuns(NamedTuple):
    """Stretches of text, each followed by an added token or by the end of its document."""

    data: bytes
    bounds: Int32s
    tokens: Int32s  # by run, an index among the added tokens, or -1
    document_bounds: Int32s  # among the runs


class AddedTokenSearch:
    """A search for the `tokens` whose spelling is not empty, with the special ones allowed."""

    def __init__(
        self, tokens: Sequence[AddedToken], spellings: list[bytes], allowed: bool | frozenset[str]
    ) -> None:
        self._tokens, self._spellings = tokens, spellings
        self._wanted = bytes(
            not token.special
            or (allowed if isinstance(allowed, bool) else token.content in allowed)
            for token in tokens
        )
        sought = (text for text, wanted in zip(spellings, self._wanted, strict=True) if wanted)
        self._clues = _clues_to(sorted(filter(None, sought)))

    def may_find(self, data: bytes) -> bool:
        if len(self._clues) > _MOST_CLUES:
            return True
        for clue in self._clues:  # noqa: SIM110 - for a short text, `any` costs more
            if clue[0] in data and find(data, 0, clue) >= 0:
                return True
        return False

    def cut(self, runs: TextRuns) -> TextRuns:
        if not self.may_find(runs.data):
            return runs
        data, *vecs = self._finder.cut(runs.data, runs.bounds, runs.tokens, self._wanted)
        bounds, tokens, places = (view(items, np.int32) for items in vecs)
        return TextRuns(data, bounds, tokens, places[runs.document_bounds])

    @cached_property
    def _finder(self) -> kernel.TokenFinder:
        flags = bytes(
            token.lstrip * kernel.LSTRIP
            | token.rstrip * kernel.RSTRIP
            | token.single_word * kernel.SINGLE_WORD
            for token in self._tokens
        )
        return kernel.TokenFinder(self._spellings, flags, _classes() if any(flags) else b"")


def trie_nodes(spellings: list[bytes]) -> int:
    """Their bytes, where a beginning that several share counts once."""
    neighbours = pairwise([b"", *sorted(spellings)])
    return sum(len(later) - len(_common_start([first, later])) for first, later in neighbours)


def trie_memory(spellings: list[bytes]) -> int:
    """While it is built, as a list and as an array, with what `cuts` holds for each byte."""
    columns = len(set().union(*spellings)) + 2
    return (14 * columns + 32) * trie_nodes(spellings) + 100 * sum(map(len, spellings))


def _clues_to(ordered: list[bytes]) -> list[bytes]:
    """Few and long strings, such that each of these spellings begins with one of them."""
    for shared in (None, 2, 1):
        groups = groupby(ordered, key=itemgetter(slice(shared)))
        clues = [_common_start(list(group)) for _, group in groups]
        if len(clues) <= _MOST_CLUES:
            break
    return clues


def _common_start(ordered: list[bytes]) -> bytes:
    first, last = ordered[0], ordered[-1]
    return first[: next((i for i, byte in enumerate(first) if byte != last[i]), len(first))]


def _classes() -> bytes:
    classes = class_mask("word") * np.uint8(kernel.WORD)
    classes[class_mask("whitespace")] = kernel.WHITESPACE
    return classes.tobytes()


class Words(NamedTuple):
    """The words of a batch, grouped into runs and the runs into documents."""

    data: bytes  # the normalized text without the added tokens
    bounds: Int32s  # word k is data[bounds[k]:bounds[k + 1]], never empty
    run_ends: Int32s  # run r is the words before index run_ends[r],
    run_tokens: Int32s  # then rules.added_tokens[run_tokens[r]], or nothing for -1
    document_ends: Int32s  # document d is the runs before index document_ends[d]


class Splitter:
    """Carries out `SplitRules`. Threads may share one, and it pickles as its rules."""

    def __init__(self, rules: SplitRules) -> None:
        self.__setstate__(rules)
        for step in rules.steps:
            if isinstance(step, Split) and (pattern := compiled(step.pattern)).is_slow:
                warn(
                    f"The regex {step.pattern} {pattern.slow_reason}, so it runs on the regex "
                    "package, which is many times slower."
                )

    def __getstate__(self) -> SplitRules:
        return self.rules

    def __setstate__(self, rules: SplitRules) -> None:
        self.rules = rules
        self.escape = b""  # is taken out after the search for added tokens, so it can hide one
        self._searches: dict[bool | frozenset[str], tuple[AddedTokenSearch, AddedTokenSearch]] = {}

    @property
    def lone_scanner(self) -> Scanner | None:
        """The scanner that does all that `unsplit` leaves undone, if one does."""
        match self.rules.steps:
            case [Split(pattern)]:
                return compiled(pattern).scanner
        return None

    def split(
        self,
        data: bytes,
        offsets: Int32s,
        allow_special: bool | frozenset[str] = True,
        *,
        continued: bool = False,
    ) -> Words:
        """The words of the documents `data[offsets[i]:offsets[i + 1]]`, which tile `data`.

        With `continued`, the first goes on from a cut in a long document.
        """
        texts = self.unsplit(data, offsets, allow_special, continued=continued)
        before = len(data) + len(texts.bounds)
        data, bounds = texts.data, texts.bounds
        run_bounds = np.arange(len(bounds), dtype=np.int32)  # among the pieces
        if not any(isinstance(step, Split) for step in self.rules.steps):
            bounds, run_bounds = (
                a.astype(np.int32) for a in np.unique(bounds, return_inverse=True)
            )
        is_fused = self.rules.steps == _MARKED_WORDS
        for step in self.rules.steps[: 1 if is_fused else None]:
            if isinstance(step, MarkSpaces):
                goes_on = continued and run_bounds[1] > 0
                openings = run_bounds, np.r_[0, texts.document_ends]
                data, bounds = _mark_spaces(step, data, bounds, *openings, goes_on)
                admit_growth(before, len(data))
                continue
            if isinstance(step, Split):
                bounds, places = compiled(step.pattern).split(data, bounds)
            elif isinstance(step, SplitByteNames):
                bounds, places = _split_by_names(compiled(step.pattern), data, bounds)
            else:
                data, *vecs = split_at_whitespace(data, bounds, _is_space(), is_fused)
                bounds, places = (view(items, np.int32) for items in vecs)
            run_bounds, continued = places[run_bounds], False
        return texts._replace(data=data, bounds=bounds, run_ends=run_bounds[1:])

    def unsplit(
        self, data: bytes, offsets: Int32s, allow_special: bool | frozenset[str], *, continued: bool
    ) -> Words:
        """As `split` before the rules' steps: each run is one "word", which may be empty."""
        in_raw, in_normalized = self.searches(allow_special)
        documents = np.arange(len(offsets), dtype=np.int32)
        runs = in_raw.cut(
            TextRuns(data, offsets, np.full(len(offsets) - 1, -1, np.int32), documents)
        )
        data, bounds = normalize(
            self.rules.normalizers, runs.data, runs.bounds, continued=continued
        )
        runs = in_normalized.cut(TextRuns(data, bounds, runs.tokens, runs.document_bounds))

        data, bounds = replace_text(runs.data, runs.bounds, self.escape, b"")
        run_ends = np.arange(1, len(bounds), dtype=np.int32)
        bounds = np.ascontiguousarray(bounds, np.int32)
        return Words(data, bounds, run_ends, runs.tokens, runs.document_bounds[1:])

    def may_find_tokens(self, data: bytes, allow_special: bool | frozenset[str]) -> bool:
        """False only if no added token is cut out of `data`, which is already normal."""
        in_raw, in_normalized = self.searches(allow_special)
        return in_raw.may_find(data) or in_normalized.may_find(data)

    def searches(self, allowed: bool | frozenset[str]) -> tuple[AddedTokenSearch, AddedTokenSearch]:
        """The searches before and after normalizing."""
        if searches := self._searches.get(allowed):
            return searches
        tokens = self.rules.added_tokens
        raw, normalized = token_spellings(self.rules)
        if len(self._searches) >= _MOST_SEARCHES_KEPT:
            self._searches.clear()
        searches = self._searches[allowed] = (
            AddedTokenSearch(tokens, raw, allowed),
            AddedTokenSearch(tokens, normalized, allowed),
        )
        return searches


def regexes_of(rules: SplitRules) -> list[str]:
    replaced = (part for part in rules.normalizers if isinstance(part, Replace) and part.is_regex)
    splits = (step for step in rules.steps if isinstance(step, Split | SplitByteNames))
    return [*(part.old for part in replaced), *(step.pattern for step in splits)]


def rules_memory(rules: SplitRules) -> int:
    """What a process takes to split and cut text by these rules."""
    regexes = sum(2 * MIB + 300 * compiled(regex).parts for regex in regexes_of(rules))
    return max(regexes - _ORDINARY_REGEX_BYTES, 0) + sum(map(trie_memory, token_spellings(rules)))


@cache
def _is_space() -> bytes:
    return class_mask("whitespace").tobytes()


def _mark_spaces(
    step: MarkSpaces,
    data: bytes,
    bounds: Int32s,
    run_bounds: Int32s,
    document_bounds: Int32s,
    goes_on: bool,
) -> Stretches:
    mark = step.mark.encode()
    data, bounds = replace_text(data, bounds, b" ", mark)
    if step.prefix == "never" or not data:
        return data, bounds
    # The mark is one character, so a piece that begins with its bytes holds all of them.
    codes = np.frombuffer(data, np.uint8)
    heads = codes.take(bounds[:-1, None] + np.arange(len(mark)), mode="clip")
    chosen = (heads != np.frombuffer(mark, np.uint8)).any(axis=1) & (bounds[1:] > bounds[:-1])
    if step.prefix == "first":
        first_runs = document_bounds[:-1]
        starts, ends = run_bounds[first_runs], run_bounds[first_runs + 1]
        opens_document = np.zeros_like(chosen)
        opens_document[starts[starts < ends]] = True
        chosen &= opens_document
    if goes_on:  # the first piece with any text began before a cut
        chosen[np.argmax(bounds[1:] > 0)] &= bounds[run_bounds[1]] == 0
    return add_prefix(data, bounds, mark, chosen)


def _split_by_names(pattern: Pattern, data: bytes, bounds: Int32s) -> tuple[Int32s, Int32s]:
    """As `pattern.split`, on the bytes' names. A word may end inside a character."""
    names = codecs.charmap_decode(data, "strict", BYTE_NAMES)[0].encode()
    starts = bounds_of(np.frombuffer(data.translate(_NAME_SIZES), np.uint8), np.int32)
    name_bounds, places = pattern.split(names, starts[bounds])
    bytes_before = np.empty(len(names) + 1, np.int32)
    bytes_before[starts] = np.arange(len(starts), dtype=np.int32)
    return bytes_before[name_bounds], places
