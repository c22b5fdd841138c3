"""The second pass of a round: cut the words at cold pairs, and sum the equal fragments.

Beside the fragments, its file says for each page of words which of them stand where.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmbpe.runtime.arrays import view
from mmbpe.runtime.budget import table_memory
from mmbpe.runtime.files import attempt_path
from mmbpe.runtime.interpreter import release_freed_memory
from mmbpe.training.bpe.fragment_table import FEWER_HOT_PAIRS, Cutting, FragmentTable
from mmbpe.training.bpe.pages import Page, SectionWriter, read_pages, writing_sections
from mmbpe.training.bpe.summing import Fragments, SumFragments
from mmbpe.training.bpe.word_files import Portion

# Of a worker's memory for tables: for a section's merged fragments, while the next round counts.
BOOK_SHARE = 0.3
_FORECAST_AT = 1 / 8  # of the symbols that the learner can take
# In text, the distinct fragments grow about as these powers.
_GROWTH_WITH_WORDS, _GROWTH_WITH_HOT_PAIRS = 0.58, 2.6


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
                    self._lower_hot(min(self._forecast(), FEWER_HOT_PAIRS))
                self._end_section(text)
            self._writer.add_places(*(view(each, np.int32) for each in counts.places()))
            self._seen += len(page.symbols)
            if not self._has_forecast and counts.symbols() > self._most * _FORECAST_AT:
                self._has_forecast = True
                if (share := self._forecast()) < FEWER_HOT_PAIRS:  # else they may well fit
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
