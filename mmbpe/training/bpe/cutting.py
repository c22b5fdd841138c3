"""The second pass of a round: cut the words at cold pairs, and sum the equal fragments.

Where several texts are kept apart, a fragment of text n ends in `BREAK - n`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmbpe.kernels.fragments import cut_fragments
from mmbpe.kernels.pairs import BREAK, PairRanks
from mmbpe.kernels.word_counts import WordCounts
from mmbpe.runtime import progress
from mmbpe.runtime.arrays import Int32s, Int64s, bounds_of, view
from mmbpe.runtime.budget import table_memory
from mmbpe.runtime.files import attempt_path
from mmbpe.runtime.interpreter import release_freed_memory
from mmbpe.runtime.pool.pool import Pool
from mmbpe.training.bpe.pages import Page, read_pages, symbol_dtype, writing_pages
from mmbpe.training.bpe.word_files import Portion

_FRAGMENTS_IN_A_PAGE = 1 << 14
# While the table is cut anew, its old content is held beside it.
_SHARE_FOR_THE_TABLE = 0.6
_PARTS_IN_A_SUM, _PARTS_FOR_THE_DRIVER = 4, 2


@dataclass(frozen=True)
class Cutting:
    """How a round cuts."""

    ranked_keys: Int64s  # the best pairs, best first
    vocab_size: int
    most_symbols: int  # that the learner can take
    several_texts: bool
    needed_ids: NDArray[np.bool_] | None  # if given, a fragment without one of them is left out


class Fragments(NamedTuple):
    path: Path
    hot: int


class FragmentTable:
    """The distinct fragments, when the first `hot` ranked pairs are hot.

    When they outgrow the table, `hot` falls and the table itself is cut again.
    """

    def __init__(self, cutting: Cutting, hot: int, memory: int) -> None:
        self.hot, self._vocab_size = hot, cutting.vocab_size
        self._most_symbols = cutting.most_symbols
        self._several_texts, self._needed_ids = cutting.several_texts, cutting.needed_ids
        self._ranks = PairRanks(cutting.ranked_keys[:hot])
        self._dtype = symbol_dtype(cutting.vocab_size)
        self._table = WordCounts(int(memory * _SHARE_FOR_THE_TABLE))

    def __len__(self) -> int:
        return len(self._table)

    @property
    def symbols(self) -> int:
        return self._table.word_bytes() // self._dtype.itemsize

    def add(self, page: Page, text: int = 0) -> None:
        """Whole words belong to `text`. Fragments say themselves which text is theirs."""
        waiting = [(page, text)]
        while waiting:
            left_over = self._add_what_fits(*waiting.pop())
            if len(left_over.weights) or self.symbols > self._most_symbols:
                self.hot = self.hot * 3 // 4
                waiting += [(each, 0) for each in (left_over, *self.pages())]
                self._table.clear()

    def pages(self) -> Iterator[Page]:
        entries = view(self._table.entries(), np.int32)
        for first in range(0, len(entries), _FRAGMENTS_IN_A_PAGE):
            data, _, weights = self._table.words(entries[first : first + _FRAGMENTS_IN_A_PAGE])
            yield Page(np.frombuffer(data, self._dtype).astype(np.int32), view(weights, np.int64))

    def save(self, scratch: Path) -> Fragments:
        path = attempt_path(scratch, ".fragments")
        with writing_pages(path, self._vocab_size) as write:
            for page in self.pages():
                write(page)
        return Fragments(path, self.hot)

    def _cut(self, page: Page) -> tuple[np.ndarray, Int32s, Int64s]:
        cut = cut_fragments(*page, self._ranks, self.hot)
        symbols: np.ndarray = view(cut[0], np.int32).astype(self._dtype)
        bounds, weights = view(cut[1], np.int32), view(cut[2], np.int64)
        if self._needed_ids is None or not len(weights):
            return symbols, bounds, weights
        keep = np.logical_or.reduceat(self._needed_ids[symbols] & (symbols >= 0), bounds[:-1])
        lengths = np.diff(bounds)
        return symbols[keep.repeat(lengths)], bounds_of(lengths[keep], np.int32), weights[keep]

    def _add_what_fits(self, page: Page, text: int) -> Page:
        if self._several_texts and page.symbols.min(initial=BREAK) < BREAK:
            numbered = Page(np.maximum(page.symbols, BREAK), np.arange(len(page.weights)))
            symbols, bounds, origins = self._cut(numbered)
            symbols[bounds[1:] - 1] = page.symbols[page.symbols < 0][origins]
            weights = page.weights[origins]
        else:
            symbols, bounds, weights = self._cut(page)
            if text:
                symbols[bounds[1:] - 1] = BREAK - text
        fitted = self._table.add(symbols.tobytes(), bounds * self._dtype.itemsize, weights)
        return Page(symbols[bounds[fitted] :].astype(np.int32), weights[fitted:])


@dataclass(frozen=True)
class CollectFragments:
    scratch: Path
    cutting: Cutting
    hot: int
    lent: int  # to each worker by the driver, which waits

    def __call__(self, portion: Portion) -> Fragments:
        fragments = self._collect(portion)
        release_freed_memory()  # the driver borrows it next
        return fragments

    def _collect(self, portion: Portion) -> Fragments:
        table = FragmentTable(self.cutting, self.hot, table_memory() + self.lent)
        for words in portion:
            for page in read_pages(words.path):
                table.add(page, words.source.text)
            progress.keep_alive()
        return table.save(self.scratch)


@dataclass(frozen=True)
class _SumFragments:
    scratch: Path
    cutting: Cutting
    hot: int
    lent: int

    def __call__(self, parts: list[Fragments]) -> Fragments:
        memory = table_memory() + self.lent
        fragments = _summed(parts, self.cutting, self.hot, memory).save(self.scratch)
        release_freed_memory()
        return fragments


def summed_in_workers(parts: list[Fragments], job: CollectFragments, pool: Pool) -> list[Fragments]:
    """Sum them in a tree, until few are left for the driver.

    Ranges of a hash would not do: when fewer pairs are hot, a fragment's pieces leave its range.
    """
    while len(parts) > _PARTS_FOR_THE_DRIVER:
        sums = max(-(-len(parts) // _PARTS_IN_A_SUM), _PARTS_FOR_THE_DRIVER)
        add_up = _SumFragments(job.scratch, job.cutting, min(part.hot for part in parts), job.lent)
        groups = [parts[first::sums] for first in range(sums)]
        parts = []
        for group, summed in pool.map(add_up, groups):
            parts.append(summed)
            for part in group:
                part.path.unlink()
    return parts


def _summed(parts: list[Fragments], cutting: Cutting, hot: int, memory: int) -> FragmentTable:
    table = FragmentTable(cutting, hot, memory)
    for part in parts:
        for page in read_pages(part.path):
            table.add(page)
    return table


def combine(parts: list[Fragments], cutting: Cutting, memory: int) -> tuple[Page, int]:
    """The fragments of all portions as one page, and how many pairs are hot in it."""
    table = _summed(parts, cutting, min(part.hot for part in parts), memory)
    for part in parts:
        part.path.unlink()
    return joined(list(table.pages())), table.hot


def text_by_text(fragments: Page, texts: int) -> tuple[Int64s, Int64s]:
    """Sort in place, with plain breaks. Returns where each text's symbols and words end."""
    symbols, weights = fragments
    breaks = np.flatnonzero(symbols < 0)
    word_texts = (BREAK - symbols[breaks]).astype(np.int16)
    symbol_texts = np.repeat(word_texts, np.diff(breaks, prepend=-1))
    symbols[breaks] = BREAK
    symbols[:] = symbols[np.argsort(symbol_texts, kind="stable")]
    weights[:] = weights[np.argsort(word_texts, kind="stable")]
    symbol_ends = np.bincount(symbol_texts, minlength=texts).cumsum()
    return symbol_ends, np.bincount(word_texts, minlength=texts).cumsum()


def joined(pages: list[Page]) -> Page:
    symbols = np.concatenate([np.zeros(0, np.int32), *(page.symbols for page in pages)])
    return Page(symbols, np.concatenate([np.zeros(0, np.int64), *(page.weights for page in pages)]))
