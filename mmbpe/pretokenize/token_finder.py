"""Finds the added tokens in a batch, after a quick look at whether it can hold any."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby, pairwise
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from mmbpe.kernels import added_tokens as kernel
from mmbpe.kernels.plain_text import find
from mmbpe.pretokenize.normalizers import class_mask
from mmbpe.pretokenize.rules import AddedToken
from mmbpe.runtime.arrays import Int32s, view

# With more, one pass of the kernel is quicker than a search for each.
_MOST_CLUES = 4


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
    """While it is built, as a list and as an array, with what `seams` holds for each byte."""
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
