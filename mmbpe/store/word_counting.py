"""The work of ingest: one unit's text, split into words and counted into a spill file."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from mmbpe.corpus.batch import Batch
from mmbpe.corpus.planning.piece import Piece
from mmbpe.corpus.statistics import ReadStatistics
from mmbpe.errors import Error
from mmbpe.kernels.word_counts import WordCounts
from mmbpe.pretokenize.rules import SplitRules
from mmbpe.pretokenize.splitter import Splitter
from mmbpe.runtime.arrays import Int32s, Int64s
from mmbpe.runtime.budget import table_memory
from mmbpe.runtime.files import attempt_path, explained_os_errors
from mmbpe.runtime.sizes import MIB
from mmbpe.store.blocks import spill
from mmbpe.store.ledger import Counted, Unit
from mmbpe.store.long_words import WordLimitCutter
from mmbpe.store.words import WordList

_MOST_TABLE_BYTES = 128 * MIB  # a larger table saves little, and misses the processor's caches


@dataclass
class CountUnit:
    splitter: Splitter
    scratch: Path

    def __call__(self, unit: Unit) -> Counted:
        path = attempt_path(self.scratch, ".spill")
        digests: list[str] = []
        statistics = ReadStatistics()
        text_bytes = 0.0
        table = WordCounts(min(table_memory(), _MOST_TABLE_BYTES))
        try:
            with explained_os_errors(path), path.open("wb") as file:
                for piece in unit.pieces:
                    for data, bounds, counts in self._words_of(piece, statistics):
                        text_bytes += (
                            len(data)
                            if counts is None
                            else WordList(data, bounds, counts).text_bytes
                        )
                        while (fitted := table.add(data, bounds, counts)) < len(bounds) - 1:
                            spill(table, file)
                            bounds = bounds[fitted:]
                            counts = None if counts is None else counts[fitted:]
                    digests.append(piece.digest())
                    piece.file.require_unchanged()
                spill(table, file)
        except Error as failure:
            path.unlink(missing_ok=True)
            if not 0 < len(digests) < len(unit.pieces):
                raise
            del table  # it holds part of the bad piece, so the good ones are counted anew
            before = self(replace(unit, pieces=unit.pieces[: len(digests)]))
            return replace(before, failure=before.failure or failure)
        return Counted(path, digests, statistics, text_bytes)

    @cached_property
    def _cutter(self) -> WordLimitCutter:
        return WordLimitCutter(self.splitter)

    @cached_property
    def _token_splitter(self) -> Splitter:
        return Splitter(SplitRules(added_tokens=self.splitter.rules.added_tokens))

    def _words_of(
        self, piece: Piece, statistics: ReadStatistics
    ) -> Iterator[tuple[bytes, Int32s, Int64s | None]]:
        for batch in piece.read(self._cutter, statistics):
            if batch.counts is None:
                words = self.splitter.split(batch.data, batch.offsets)
                data, bounds, counts = words.data, words.bounds, None
            else:
                data, bounds, counts = self._listed_words(batch, batch.counts)
            self._cutter.check_words(piece.file.name, data, bounds)
            yield data, bounds, counts

    def _listed_words(self, batch: Batch, counts: Int64s) -> WordList:
        """Imported words are taken as they are, but for the special and added tokens in them."""
        words = self._token_splitter.split(batch.data, batch.offsets)
        parts = np.diff(words.run_ends[words.document_ends - 1], prepend=0)
        listed = WordList(words.data, words.bounds, np.repeat(counts, parts))
        return listed.where(listed.counts > 0)
