"""Sums the workers' fragments, with fewer hot pairs if the learner could not take them all."""

from collections.abc import Iterator
from dataclasses import dataclass
from heapq import merge
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from mmbpe.runtime.arrays import Int64s
from mmbpe.runtime.budget import table_memory
from mmbpe.runtime.files import attempt_path, delete
from mmbpe.runtime.interpreter import release_freed_memory
from mmbpe.runtime.pool.pool import Pool
from mmbpe.training.bpe.fragment_table import FEWER_HOT_PAIRS, Cutting, FragmentTable
from mmbpe.training.bpe.pages import Page, read_sections, writing_sections

# While the table is cut anew, its old content is held beside it.
_SHARE_FOR_THE_TABLE = 0.6
_BYTES_PER_HELD_SYMBOL = 16  # so that the fragments, as pages, fit in the rest
_PARTS_IN_A_SUM, _PARTS_FOR_THE_DRIVER = 4, 2

_PageOfText: TypeAlias = tuple[int, Page]


class Fragments(NamedTuple):
    path: Path
    hot: int
    has_places: bool  # so that the next round needs the file


class Summed(NamedTuple):
    page: Page  # text after text
    symbol_ends: Int64s  # of each text
    word_ends: Int64s
    hot: int


class _Sum:
    """The distinct fragments of each text. When they are too many, `hot` falls and all are cut."""

    def __init__(self, parts: list[Fragments], cutting: Cutting, hot: int, memory: int) -> None:
        self.hot, self._hot_pairs, self._cutting = hot, cutting.hot_pairs(hot), cutting
        self._table = FragmentTable(cutting, int(memory * _SHARE_FOR_THE_TABLE))
        self._text = 0  # that is in the table
        self.pages: list[_PageOfText] = []  # of the texts before it
        self._symbols = 0  # in those pages
        self._most_symbols = min(cutting.most_symbols, memory // _BYTES_PER_HELD_SYMBOL)
        for text, page in merge(*map(_pages_in, parts), key=itemgetter(0)):
            self._add(text, page)
        self._set_aside()
        del self._table

    def _add(self, text: int, page: Page) -> None:
        counts, waiting = self._table.counts, [(text, page)]
        while waiting:
            text, page = waiting.pop()
            if text != self._text:
                self._set_aside()
                self._text = text
            if not counts.add(*self._cutting.needed(page), self._hot_pairs):
                waiting.append((text, page))
            elif self._symbols + counts.symbols() <= self._most_symbols:
                continue
            self.hot = int(self.hot * FEWER_HOT_PAIRS)
            self._hot_pairs = self._cutting.hot_pairs(self.hot)
            self._set_aside()
            waiting += reversed(self.pages)
            self.pages, self._symbols = [], 0

    def _set_aside(self) -> None:
        self._symbols += self._table.counts.symbols()
        self.pages += [(self._text, self._cutting.needed(page)) for page in self._table.drain()]


def _pages_in(part: Fragments) -> Iterator[_PageOfText]:
    for section in read_sections(part.path):
        for page in section.fragments:
            yield section.text, page


@dataclass(frozen=True)
class SumFragments:
    scratch: Path
    cutting: Cutting
    hot: int
    lent: int

    def __call__(self, parts: list[Fragments]) -> Fragments:
        fragments = self._written(_Sum(parts, self.cutting, self.hot, table_memory() + self.lent))
        release_freed_memory()  # the driver borrows it next
        return fragments

    def _written(self, summed: _Sum) -> Fragments:
        path = attempt_path(self.scratch, ".fragments")
        with writing_sections(path) as writer:
            for text, pages in groupby(summed.pages, itemgetter(0)):
                writer.end_section(text, map(itemgetter(1), pages))
        return Fragments(path, summed.hot, has_places=False)


def summed_in_workers(
    parts: list[Fragments], cutting: Cutting, scratch: Path, lent: int, pool: Pool
) -> list[Fragments]:
    """Sum them in a tree. Two are left to the driver, which is as quick and writes no file.

    Ranges of a hash would not do: when fewer pairs are hot, a fragment's pieces leave its range.
    """
    if len(parts) <= _PARTS_FOR_THE_DRIVER:
        return parts
    while len(parts) > 1:
        sums = -(-len(parts) // _PARTS_IN_A_SUM)
        add_up = SumFragments(scratch, cutting, min(part.hot for part in parts), lent)
        groups = [parts[first::sums] for first in range(sums)]
        parts = []
        for group, summed in pool.map(add_up, groups):
            parts.append(summed)
            _discard(group)
    return parts


def combine(parts: list[Fragments], cutting: Cutting, texts: int, memory: int) -> Summed:
    pages, hot = _as_they_are(parts, cutting), min(part.hot for part in parts)
    if pages is None:
        summed = _Sum(parts, cutting, hot, memory)
        pages, hot = summed.pages, summed.hot
    _discard(parts)
    sizes = np.zeros((2, texts), np.int64)
    for text, page in pages:
        sizes[:, text] += len(page.symbols), len(page.weights)
    symbol_ends, word_ends = sizes.cumsum(axis=1)
    return Summed(Page.joined([page for _, page in pages]), symbol_ends, word_ends, hot)


def _as_they_are(parts: list[Fragments], cutting: Cutting) -> list[_PageOfText] | None:
    """The pages of a lone part, if the learner can take them."""
    if len(parts) > 1:
        return None
    pages, symbols = [], 0
    for text, page in _pages_in(parts[0]):
        pages.append((text, cutting.needed(page)))
        if (symbols := symbols + len(pages[-1][1].symbols)) > cutting.most_symbols:
            return None
    return pages


def _discard(parts: list[Fragments]) -> None:
    for part in parts:
        if not part.has_places:
            delete(part.path)
