"""The work of ingest: one task's text, split into words and counted into a spill."""

import shutil
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from mmbpe.corpus.batch import Batch
from mmbpe.corpus.statistics import ReadStatistics
from mmbpe.jobs.work import OutputFile, TaskInput, Work
from mmbpe.kernels.word_counts import WordCounts
from mmbpe.pretokenize.rules import SplitRules
from mmbpe.pretokenize.splitter import Splitter, rules_memory
from mmbpe.runtime.arrays import Int32s, Int64s
from mmbpe.runtime.budget import table_memory
from mmbpe.runtime.files import Sink
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.sizes import MIB
from mmbpe.store.long_words import WordLimitCutter
from mmbpe.store.store_layout import MOST_WORD_BYTES
from mmbpe.store.word_spills import add_or_spill, spill_words
from mmbpe.store.words import WordList

_MOST_TABLE_BYTES = 128 * MIB  # a larger table saves little, and misses the processor's caches


@dataclass
class CountWords(Work):
    cutter: WordLimitCutter
    splitter: Splitter
    generation: int  # of the chunks that the counts are yet to join
    part_bytes: ClassVar[int] = 24 * MIB

    def write(self, task: TaskInput, file: OutputFile) -> tuple[Json, list[Any]]:
        counted = self.join(task, file) if task.is_relayed else self.count(task, file)
        read = ReadStatistics()
        for statistics in task.statistics:
            read.add_brief_json(statistics)
        first = task.pieces[0]
        is_of_one_source = first.source.is_stream or not first.is_alone
        facts = {
            "generation": self.generation,
            **counted,
            "read": read.to_brief_json(),
            "files": sum(piece.index == 0 for piece in task.pieces),
            "digests": sum(int(digest, 16) for digest in task.digests),
            "name": first.source.name,
            "part_of": first.source.location if is_of_one_source else None,
        }
        return facts, [
            piece.source.name if piece.source.is_stream else None for piece in task.pieces
        ]

    def join(self, task: TaskInput, file: OutputFile) -> Json:
        """Spills end to end are a spill."""
        word_bytes = 0
        for spill, counted in task.parts(self.count):
            shutil.copyfileobj(spill, file, MIB)
            word_bytes += counted["word_bytes"]
        return {"word_bytes": word_bytes}

    def count(self, task: TaskInput, file: OutputFile) -> Json:
        """Returns the facts of the counts."""
        table = WordCounts(min(table_memory() - self._rules_memory, _MOST_TABLE_BYTES))
        word_bytes = 0
        for batch, owners in task:
            word_bytes += self.add(batch, task.pieces[owners[0]].source.name, table, file)
        spill_words(table, file)
        return {"word_bytes": word_bytes}

    def add(self, batch: Batch, name: str, table: WordCounts, spill: Sink) -> int:
        """Count a batch from the input `name`. Returns the bytes of its words."""
        scanner = self.splitter.lone_scanner
        if scanner and batch.counts is None:
            texts = self.splitter.unsplit(
                batch.data, batch.offsets, True, continued=batch.continued
            )
            data, bounds = texts.data, texts.bounds
            if len(data) > MOST_WORD_BYTES:  # so may one of its words be
                self.cutter.check_words(name, *self._words_of(batch)[:2])
            while (fitted := table.add_texts(data, bounds, scanner)) < len(bounds) - 1:
                spill_words(table, spill)
                bounds = bounds[fitted:]
            return len(data)
        data, bounds, counts = self._words_of(batch)
        self.cutter.check_words(name, data, bounds)
        add_or_spill(table, spill, data, bounds, counts)
        return len(data) if counts is None else WordList(data, bounds, counts).text_bytes

    @cached_property
    def _rules_memory(self) -> int:
        return rules_memory(self.splitter.rules)

    @cached_property
    def _token_splitter(self) -> Splitter:
        return Splitter(SplitRules(added_tokens=self.splitter.rules.added_tokens))

    def _words_of(self, batch: Batch) -> tuple[bytes, Int32s, Int64s | None]:
        if batch.counts is None:
            words = self.splitter.split(batch.data, batch.offsets, continued=batch.continued)
            return words.data, words.bounds, None
        # Imported words are taken as they are, but for the special and added tokens in them.
        words = self._token_splitter.split(batch.data, batch.offsets)
        parts = np.diff(words.run_ends[words.document_ends - 1], prepend=0)
        listed = WordList(words.data, words.bounds, np.repeat(batch.counts, parts))
        return listed.where(listed.counts > 0)
