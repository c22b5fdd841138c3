"""The second pass of a round: cut the words at cold pairs, and sum the equal fragments.

Beside its fragments, a worker's file says for each page of words which of them stand where. The
files are then summed, with fewer hot pairs if the learner could not take all the fragments.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from heapq import merge
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mmbpe.kernels.fragments import FragmentCounts
from mmbpe.kernels.hot_pairs import HotPairs
from mmbpe.runtime.arrays import Int64s, view
from mmbpe.runtime.budget import table_memory
from mmbpe.runtime.files import attempt_path, delete
from mmbpe.runtime.interpreter import release_freed_memory
from mmbpe.runtime.pool.pool import Pool
from mmbpe.training.bpe.pages import (
    Page,
    SectionWriter,
    read_pages,
    read_sections,
    symbol_dtype,
    writing_sections,
)
from mmbpe.training.bpe.word_files import Portion

_FEWER_HOT_PAIRS = 5 / 6  # what is left of them when the fragments are too many

_FRAGMENTS_IN_A_PAGE = 1 << 14
_LEAST_FILTER_BITS, _MOST_FILTER_BITS = 11, 22

# Of a worker's memory for tables: for a section's merged fragments, while the next round counts.
BOOK_SHARE = 0.3
_FORECAST_AT = 1 / 8  # of the symbols that the learner can take
# In text, the distinct fragments grow about as these powers.
_GROWTH_WITH_WORDS, _GROWTH_WITH_HOT_PAIRS = 0.58, 2.6

# While the table is cut anew, its old content is held beside it.
_SHARE_FOR_THE_TABLE = 0.6
_BYTES_PER_HELD_SYMBOL = 16  # so that the fragments, as pages, fit in the rest
_PARTS_IN_A_SUM, _PARTS_FOR_THE_DRIVER = 4, 2

_PageOfText: TypeAlias = tuple[int, Page]


@dataclass(frozen=True)
class Cutting:
    """How a round cuts."""

    ranked_keys: Int64s  # the best pairs, best first
    vocab_size: int
    most_symbols: int  # that the learner can take
    needed_ids: NDArray[np.bool_] | None  # if given, the learner needs no fragment without one

    def hot_pairs(self, hot: int) -> HotPairs:
        bits = min(max((hot * 3 // 4).bit_length(), _LEAST_FILTER_BITS), _MOST_FILTER_BITS)
        return HotPairs(self.ranked_keys[:hot], bits)

    def needed(self, fragments: Page) -> Page:
        symbols, weights = fragments
        if self.needed_ids is None or not len(weights):
            return fragments
        bounds = np.append(0, np.flatnonzero(symbols < 0) + 1)
        keep = np.logical_or.reduceat(self.needed_ids[symbols] & (symbols >= 0), bounds[:-1])
        return Page(symbols[keep.repeat(np.diff(bounds))], weights[keep])


class FragmentTable:
    def __init__(self, cutting: Cutting, memory: int) -> None:
        self._dtype = symbol_dtype(cutting.vocab_size)
        self.counts = FragmentCounts(memory, self._dtype.itemsize)

    def drain(self) -> Iterator[Page]:
        """The fragments in the order of their numbers. The table is left empty."""
        entries = view(self.counts.entries(), np.int32)
        for first in range(0, len(entries), _FRAGMENTS_IN_A_PAGE):
            data, weights = self.counts.listed(entries[first : first + _FRAGMENTS_IN_A_PAGE])
            yield Page(np.frombuffer(data, self._dtype).astype(np.int32), view(weights, np.int64))
        self.counts.clear()


class Fragments(NamedTuple):
    path: Path
    hot: int
    has_places: bool  # so that the next round needs the file


class Cut(NamedTuple):
    path: Path
    fragments: Fragments  # in that file, or summed from its sections


@dataclass(frozen=True)
class CutWords:
    scratch: Path
    cutting: Cutting
    hot: int
    symbols: int  # in all workers' words
    lent: int  # to each worker by the driver, which waits

    def __call__(self, portion: Portion) -> Cut:
        path = attempt_path(self.scratch, ".cuts")
        hot, has_filled = self._cut(portion, path)
        release_freed_memory()  # the driver borrows it next
        fragments = Fragments(path, hot, has_places=True)
        if has_filled:
            fragments = SumFragments(self.scratch, self.cutting, hot, self.lent)([fragments])
        return Cut(path, fragments)

    def _cut(self, portion: Portion, path: Path) -> tuple[int, bool]:
        with writing_sections(path) as writer:
            cutter = _Cutter(self, writer)
            for text, files in groupby(portion, lambda words: words.source.text):
                cutter.add_text(text, chain.from_iterable(read_pages(each.path) for each in files))
        return cutter.hot, cutter.has_filled


class _Cutter:
    """Lowers `hot` when the fragments of all words look like being too many.

    Those that more hot pairs left stay valid. If the table fills, its section of the file ends.
    """

    def __init__(self, job: CutWords, writer: SectionWriter) -> None:
        self.hot, self._hot_pairs = job.hot, job.cutting.hot_pairs(job.hot)
        self.has_filled = False
        memory = table_memory() + job.lent
        self._table, self._book_memory = FragmentTable(job.cutting, memory), memory * BOOK_SHARE
        self._job, self._writer = job, writer
        self._most = job.cutting.most_symbols
        self._seen = 0  # symbols, since the table was empty
        self._has_forecast = job.cutting.needed_ids is not None  # then the table says too little

    def add_text(self, text: int, pages: Iterable[Page]) -> None:
        counts = self._table.counts
        for page in pages:
            while self._is_full() or not counts.add(*page, self._hot_pairs):
                self.has_filled = True
                if self._job.cutting.needed_ids is None:
                    self._lower_hot(min(self._forecast(), _FEWER_HOT_PAIRS))
                self._end_section(text)
            self._writer.add_places(*(view(each, np.int32) for each in counts.places()))
            self._seen += len(page.symbols)
            if not self._has_forecast and counts.symbols() > self._most * _FORECAST_AT:
                self._has_forecast = True
                if (share := self._forecast()) < _FEWER_HOT_PAIRS:  # else they may well fit
                    self._lower_hot(share)
        self._end_section(text)

    def _is_full(self) -> bool:
        symbols = self._table.counts.symbols()
        book = 4 * symbols + 8 * len(self._table.counts)
        return symbols > self._most or book > self._book_memory

    def _forecast(self) -> float:
        """The share of the hot pairs with which all workers' fragments would just fit."""
        growth = (self._job.symbols / max(self._seen, 1)) ** _GROWTH_WITH_WORDS
        expected = self._table.counts.symbols() * growth
        return max(float((self._most / expected) ** (1 / _GROWTH_WITH_HOT_PAIRS)), 1 / 4)

    def _lower_hot(self, share: float) -> None:
        self.hot = int(self.hot * share)
        self._hot_pairs = self._job.cutting.hot_pairs(self.hot)

    def _end_section(self, text: int) -> None:
        self._writer.end_section(text, self._table.drain())
        self._seen = 0


class Summed(NamedTuple):
    page: Page  # text after text
    symbol_ends: Int64s  # of each text
    word_ends: Int64s
    hot: int
    repeats: float = 1  # about how often a fragment stands in a text

    @classmethod
    def of(cls, pages: list[_PageOfText], texts: int, hot: int, repeats: float = 1) -> "Summed":
        sizes = np.zeros((2, texts), np.int64)
        for text, page in pages:
            sizes[:, text] += len(page.symbols), len(page.weights)
        symbol_ends, word_ends = sizes.cumsum(axis=1)
        return cls(Page.joined([page for _, page in pages]), symbol_ends, word_ends, hot, repeats)

    def least_count(self, merges: int) -> int:
        """What the next `merges` reach, if no fragment comes twice and no pair is skipped.

        A merge makes at most one fragment whole, so of the `merges` heaviest, one holds a pair
        until the last.
        """
        ends = np.flatnonzero(self.page.symbols < 0)
        weights = self.page.weights[np.diff(ends, prepend=-1) > 2]
        return int(np.partition(weights, -merges)[-merges]) if merges <= len(weights) else 0


class _Sum:
    """The distinct fragments of each text. When they are too many, `hot` falls and all are cut."""

    def __init__(self, parts: list[Fragments], cutting: Cutting, hot: int, memory: int) -> None:
        self.hot, self._hot_pairs, self._cutting = hot, cutting.hot_pairs(hot), cutting
        self._table = FragmentTable(cutting, int(memory * _SHARE_FOR_THE_TABLE))
        self._text = 0  # that is in the table
        self.pages: list[_PageOfText] = []  # of the texts before it
        self._symbols = 0  # in those pages
        self._most_symbols = min(cutting.most_symbols, memory // _BYTES_PER_HELD_SYMBOL)
        for text, page in _by_text(parts):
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
            self.hot = int(self.hot * _FEWER_HOT_PAIRS)
            self._hot_pairs = self._cutting.hot_pairs(self.hot)
            self._set_aside()
            waiting += reversed(self.pages)
            self.pages, self._symbols = [], 0

    def _set_aside(self) -> None:
        self._symbols += self._table.counts.symbols()
        self.pages += [(self._text, self._cutting.needed(page)) for page in self._table.drain()]


def _by_text(parts: list[Fragments]) -> Iterator[_PageOfText]:
    return merge(*map(_pages_in, parts), key=itemgetter(0))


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
    """Sum them in a tree. Two are left to the driver, which seldom has to sum them.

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
    repeats = len(parts) ** (1 - _GROWTH_WITH_WORDS)
    if pages is None:
        summed = _Sum(parts, cutting, hot, memory)
        pages, hot, repeats = summed.pages, summed.hot, 1
    _discard(parts)
    return Summed.of(pages, texts, hot, repeats)


def whole_words(portions: list[Portion], cutting: Cutting, texts: int) -> Summed:
    """In place of the fragments, where no pair is cold and the learner can take all words."""
    files = sorted(chain(*portions), key=lambda words: words.source.text)
    pages = [
        (words.source.text, cutting.needed(page))
        for words in files
        for page in read_pages(words.path)
    ]
    return Summed.of(pages, texts, len(cutting.ranked_keys))


def _as_they_are(parts: list[Fragments], cutting: Cutting) -> list[_PageOfText] | None:
    """Their pages, if the learner can take them. That is quicker than summing two parts."""
    pages, symbols = [], 0
    for text, page in _by_text(parts):
        pages.append((text, cutting.needed(page)))
        if (symbols := symbols + len(pages[-1][1].symbols)) > cutting.most_symbols:
            return None
    return pages


def _discard(parts: list[Fragments]) -> None:
    for part in parts:
        if not part.has_places:
            delete(part.path)
