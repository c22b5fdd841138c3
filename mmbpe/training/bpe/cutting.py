"""The second pass of a round: cut the words at cold pairs, and sum the equal fragments."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmbpe.kernels.fragments import cut_fragments
from mmbpe.kernels.pairs import PairRanks
from mmbpe.kernels.word_counts import WordCounts
from mmbpe.runtime import progress
from mmbpe.runtime.arrays import Int64s, view
from mmbpe.runtime.budget import table_memory
from mmbpe.runtime.files import attempt_path
from mmbpe.training.bpe.pages import Page, read_pages, symbol_dtype, writing_pages
from mmbpe.training.bpe.word_files import Portion

_FRAGMENTS_IN_A_PAGE = 1 << 14
# While the table is cut anew, its old content is held beside it.
_SHARE_FOR_THE_TABLE = 0.6


@dataclass(frozen=True)
class Cutting:
    """How a round cuts."""

    ranked_keys: Int64s  # the best pairs, best first
    vocab_size: int
    most_symbols: int  # that the learner can take


class FragmentTable:
    """The distinct fragments, when the first `hot` ranked pairs are hot.

    When they outgrow the table, `hot` falls and the table itself is cut again.
    """

    def __init__(self, cutting: Cutting, hot: int, memory: int) -> None:
        self.hot = hot
        self._most_symbols = cutting.most_symbols
        self._ranks = PairRanks(cutting.ranked_keys[:hot])
        self._dtype = symbol_dtype(cutting.vocab_size)
        self._table = WordCounts(int(memory * _SHARE_FOR_THE_TABLE))

    def __len__(self) -> int:
        return len(self._table)

    @property
    def symbols(self) -> int:
        return self._table.word_bytes() // self._dtype.itemsize

    def add(self, page: Page) -> None:
        waiting = [page]
        while waiting:
            left_over = self._add_what_fits(waiting.pop())
            if len(left_over.weights) or self.symbols > self._most_symbols:
                self.hot = self.hot * 5 // 8
                waiting += [left_over, *self.pages()]
                self._table.clear()

    def pages(self) -> Iterator[Page]:
        entries = view(self._table.entries(), np.int32)
        for first in range(0, len(entries), _FRAGMENTS_IN_A_PAGE):
            data, _, weights = self._table.words(entries[first : first + _FRAGMENTS_IN_A_PAGE])
            yield Page(np.frombuffer(data, self._dtype).astype(np.int32), view(weights, np.int64))

    def _add_what_fits(self, page: Page) -> Page:
        cut = cut_fragments(*page, self._ranks, self.hot)
        symbols, bounds, weights = (
            view(cut[0], np.int32),
            view(cut[1], np.int32),
            view(cut[2], np.int64),
        )
        data = symbols.astype(self._dtype).tobytes()
        fitted = self._table.add(data, bounds * self._dtype.itemsize, weights)
        return Page(symbols[bounds[fitted] :], weights[fitted:])


class Fragments(NamedTuple):
    path: Path
    hot: int


@dataclass(frozen=True)
class CollectFragments:
    scratch: Path
    cutting: Cutting
    hot: int

    def __call__(self, portion: Portion) -> Fragments:
        table = FragmentTable(self.cutting, self.hot, table_memory())
        for words in portion:
            for page in read_pages(words.path):
                table.add(page)
            progress.keep_alive()
        path = attempt_path(self.scratch, ".fragments")
        with writing_pages(path, self.cutting.vocab_size) as write:
            for page in table.pages():
                write(page)
        return Fragments(path, table.hot)


def combine(parts: list[Fragments], cutting: Cutting, memory: int) -> tuple[Page, int]:
    """The fragments of all portions as one page, and how many pairs are hot in it."""
    table = FragmentTable(cutting, min(part.hot for part in parts), memory)
    for part in parts:
        for page in read_pages(part.path):
            table.add(page)
        part.path.unlink()
    return joined(list(table.pages())), table.hot


def joined(pages: list[Page]) -> Page:
    symbols = np.concatenate([np.zeros(0, np.int32), *(page.symbols for page in pages)])
    return Page(symbols, np.concatenate([np.zeros(0, np.int64), *(page.weights for page in pages)]))
