"""The work of encode: one task's documents, as ids in one segment."""

from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from mmbpe.cache.build.doubling import undoubled
from mmbpe.cache.build.encoding import Encoding
from mmbpe.cache.build.findings import Findings
from mmbpe.cache.build.special_counts import EARLY_PIECE_TOKENS, SpecialCounter
from mmbpe.cache.segment import SegmentWriter
from mmbpe.corpus.batch import Batch, size_of, slice_of
from mmbpe.corpus.planning.piece import Piece
from mmbpe.corpus.statistics import ReadStatistics
from mmbpe.jobs.work import OutputFile, TaskInput, Work
from mmbpe.runtime import budget
from mmbpe.runtime.arrays import (
    Int32s,
    Int64s,
    Integers,
    bounds_of,
    id_dtype,
    read_arrays,
    write_arrays,
)
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.sizes import MIB
from mmbpe.tokenizer.encoder import BatchEncoder, encoder_memory
from mmbpe.tokenizer.model import Model

_BATCH_MEMORY = 16 * MIB  # one ordinary batch as words, as ids and as stored ids
_LEAST_WORD_CACHE = 8 * MIB


@dataclass
class _PartWriter:
    """Keeps what is appended, for the driver to append to the segment."""

    file: OutputFile
    dtype: np.dtype[Any]

    def append(
        self, ids: Integers, ends: Integers, gaps: Integers, mask: NDArray[np.bool_] | None = None
    ) -> None:
        masks = [] if mask is None else [mask]
        write_arrays(self.file, ids.astype(self.dtype), ends.astype(np.int64), gaps, *masks)


IdWriter = SegmentWriter | _PartWriter


class Tally:
    """What encoding has made of each piece of a task, or of one part of a relayed piece."""

    def __init__(self, pieces: list[Piece]) -> None:
        self.pieces = pieces
        self.tokens, self.documents, self.dropped = np.zeros((3, len(pieces)), np.int64)
        self.found: dict[int, ReadStatistics] = defaultdict(ReadStatistics)  # beyond the reader
        self.findings: dict[int, Findings] = defaultdict(Findings)

    def note(self, owner: int, findings: Findings) -> None:
        """Of the piece's text that is to be counted next."""
        self.findings[owner].add(findings, int(self.tokens[owner]), int(self.documents[owner]))

    def count(self, offsets: Int32s, owners: Int64s, records: Int64s) -> Int64s:
        """Add documents to their pieces. `records` are of those that end, whose gaps this gives."""
        np.add.at(self.tokens, owners, np.diff(offsets).astype(np.int64))
        owners = owners[: len(records)]
        places = self.documents[owners] + np.arange(len(owners)) - owners.searchsorted(owners)
        np.add.at(self.documents, owners, 1)
        gaps: Int64s = records - places
        return gaps

    def add(self, other: "Tally") -> None:
        for owner, findings in other.findings.items():
            self.note(owner, findings)
        self.tokens += other.tokens
        self.documents += other.documents
        self.dropped += other.dropped
        for owner, found in other.found.items():
            self.found[owner].add(found)


@dataclass
class EncodeDocuments(Work):
    """The encoder and its cache of words serve the next task too."""

    encoding: Encoding
    part_bytes: ClassVar[int] = 4 * MIB
    _encoder: BatchEncoder | None = field(default=None, init=False)
    _room: int = field(default=0, init=False)

    def write(self, task: TaskInput, file: OutputFile) -> tuple[Json, list[Any]]:
        dtype = id_dtype(self.encoding.model.vocab_size)
        with closing(SegmentWriter(file, self.scratch, dtype, self.encoding.compress)) as writer:
            tally = self._join(task, writer) if task.is_relayed else self._encode_all(task, writer)
            segment = writer.finish()
        tokens = bounds_of(tally.tokens, np.int64).tolist()
        documents = bounds_of(tally.documents, np.int64).tolist()
        # A piece's result is its tokens and documents in the segment, and what was found in it.
        findings = {owner: each.to_json() for owner, each in tally.findings.items()}
        columns = (
            tokens,
            tokens[1:],
            documents,
            documents[1:],
            tally.dropped.tolist(),
            [findings.get(owner, {}) for owner in range(len(task.pieces))],
            self._statistics(task, tally),
        )
        results = list(zip(*columns, strict=False))
        return segment._asdict(), results

    def _statistics(self, task: TaskInput, tally: Tally) -> list[Json]:
        return task.statistics

    def _join(self, task: TaskInput, writer: SegmentWriter) -> Tally:
        tally = Tally(task.pieces)
        dtypes: list[DTypeLike] = [id_dtype(self.encoding.model.vocab_size), np.int64, np.int64]
        dtypes += [bool] * (self.encoding.chat is not None)
        for part, its_tally in task.parts(self._write_part):
            # A part does not know how many of the records before it became documents.
            for ids, ends, gaps, *mask in read_arrays(part, *dtypes):
                writer.append(ids, ends, gaps - tally.documents[0], *mask)
            tally.add(its_tally)
            self._stop_early(tally, 0)
        return tally

    def _write_part(self, task: TaskInput, file: OutputFile) -> Tally:
        return self._encode_all(task, _PartWriter(file, id_dtype(self.encoding.model.vocab_size)))

    def _encode_all(self, task: TaskInput, writer: IdWriter) -> Tally:
        tally = Tally(task.pieces)
        for batch, owners in task:
            self._encode(batch, owners, writer, tally)
            self._stop_early(tally, int(owners[-1]))
        return tally

    def _stop_early(self, tally: Tally, owner: int) -> None:
        if not self.encoding.is_settled and tally.tokens[owner] >= EARLY_PIECE_TOKENS:
            where = f" read so far from {tally.pieces[owner].source.name}"
            tally.findings[owner].special.stop_if_most(int(tally.documents[owner]), where)

    def _count_special(self, batch: Batch, owners: Int64s, tally: Tally) -> None:
        for owner, counts in self._counter.count(batch, owners).items():
            tally.note(owner, Findings(counts))

    @cached_property
    def _counter(self) -> SpecialCounter:
        return SpecialCounter(self.encoding.model)

    def _encode(self, batch: Batch, owners: Int64s, writer: IdWriter, tally: Tally) -> None:
        encoding, encoder = self.encoding, self._current_encoder()
        dropped_before = encoder.dropped
        bos, eos = encoding.added_ids
        ids, offsets = encoder.encode_for_storing(
            batch, allow_special=encoding.allow_special, bos=bos, eos=eos
        )
        if encoder.dropped > dropped_before and owners[0] != owners[-1]:
            bounds = [0, *np.flatnonzero(np.diff(owners)) + 1, len(owners)]
            for first, stop in pairwise(bounds):  # to learn whose bytes those were
                self._encode(slice_of(batch, first, stop), owners[first:stop], writer, tally)
            return
        self._count_special(batch, owners, tally)
        if encoding.may_double:
            ids, offsets, shortened, edges = undoubled(ids, offsets, batch, bos, eos)
            for owner in set(owners[shortened].tolist()):
                tally.findings[owner].is_undoubled = True
            for edge in edges:
                first = int(owners.searchsorted(owner := int(owners[edge.document])))
                tally.note(owner, Findings(edges=[edge.after(-int(offsets[first]), -first)]))
        ended = size_of(batch) - batch.unfinished
        tally.dropped[owners[0]] += encoder.dropped - dropped_before
        assert batch.records is not None
        gaps = tally.count(offsets, owners, batch.records[:ended])
        writer.append(ids, offsets[1 : ended + 1], gaps)

    def _current_encoder(self) -> BatchEncoder:
        room = budget.table_memory()
        if self._encoder is None or room < self._room:
            model = self.encoding.model
            self._encoder, self._room = None, room  # the old one goes before the new one comes
            self._encoder = BatchEncoder(model, room - encoder_memory(model) - _BATCH_MEMORY)
        return self._encoder


def least_table_memory(model: Model) -> int:
    return encoder_memory(model) + _BATCH_MEMORY + _LEAST_WORD_CACHE
