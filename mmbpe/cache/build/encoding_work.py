"""The work of encode: one task's documents, as ids in one segment."""

from contextlib import closing
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from mmbpe.cache.build.encoding import Encoding
from mmbpe.cache.segment import SegmentWriter
from mmbpe.corpus.batch import Batch, size_of, slice_of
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
from mmbpe.tokenizer.token_bounds import sums_through_documents

_BATCH_MEMORY = 16 * MIB  # one ordinary batch as words, as ids and as stored ids
_LEAST_WORD_CACHE = 8 * MIB


@dataclass
class _PartWriter:
    """Keeps what is appended, for the driver to append to the segment."""

    file: OutputFile
    dtype: np.dtype[Any]

    def append(self, ids: Integers, ends: Integers, gaps: Integers) -> None:
        write_arrays(self.file, ids.astype(self.dtype), ends.astype(np.int64), gaps)


IdWriter = SegmentWriter | _PartWriter


@dataclass
class EncodeDocuments(Work):
    """The encoder and its cache of words serve the next task too."""

    encoding: Encoding
    part_bytes: ClassVar[int] = 4 * MIB
    _encoder: BatchEncoder | None = field(default=None, init=False)
    _room: int = field(default=0, init=False)

    @property
    def needs_documents_in_order(self) -> bool:
        return sums_through_documents(self.encoding.model)

    def write(self, task: TaskInput, file: OutputFile) -> tuple[Json, list[Any]]:
        dtype = id_dtype(self.encoding.model.vocab_size)
        counts = np.zeros((3, len(task.pieces)), np.int64)  # tokens, documents and dropped bytes
        with closing(SegmentWriter(file, self.scratch, dtype, self.encoding.compress)) as writer:
            if task.is_relayed:
                for part, its_counts in task.parts(self._write_part):
                    counts += its_counts
                    for ids, ends, gaps in read_arrays(part, dtype, np.int64, np.int64):
                        writer.append(ids, ends, gaps)
            else:
                for batch, owners in task:
                    self._encode(batch, owners, writer, counts)
            segment = writer.finish()
        tokens, documents = (bounds_of(row, np.int64).tolist() for row in counts[:2])
        # A piece's result is its tokens and documents in the segment, and what was lost of it.
        columns = (
            tokens,
            tokens[1:],
            documents,
            documents[1:],
            counts[2].tolist(),
            task.statistics,
        )
        results = list(zip(*columns, strict=False))
        return segment._asdict(), results

    def _write_part(self, task: TaskInput, file: OutputFile) -> Int64s:
        counts = np.zeros((3, 1), np.int64)
        writer = _PartWriter(file, id_dtype(self.encoding.model.vocab_size))
        for batch, owners in task:
            self._encode(batch, owners, writer, counts)
        return counts

    def _encode(self, batch: Batch, owners: Int64s, writer: IdWriter, counts: Int64s) -> None:
        encoding, encoder = self.encoding, self._current_encoder()
        dropped_before = encoder.dropped
        ids, offsets = encoder.encode_for_storing(
            batch,
            allow_special=encoding.allow_special,
            bos=encoding.bos_id,
            eos=encoding.eos_id if encoding.add_eos else None,
        )
        if encoder.dropped > dropped_before and owners[0] != owners[-1]:
            bounds = [0, *np.flatnonzero(np.diff(owners)) + 1, len(owners)]
            for first, stop in pairwise(bounds):  # to learn whose bytes those were
                self._encode(slice_of(batch, first, stop), owners[first:stop], writer, counts)
            return
        ended = size_of(batch) - batch.unfinished
        counts[2, owners[0]] += encoder.dropped - dropped_before
        assert batch.records is not None
        gaps = self._count(counts, offsets, owners, batch.records[:ended])
        writer.append(ids, offsets[1 : ended + 1], gaps)

    def _count(self, counts: Int64s, offsets: Int32s, owners: Int64s, records: Int64s) -> Int64s:
        """Add documents to their pieces. `records` are of those that end, whose gaps this gives."""
        np.add.at(counts[0], owners, np.diff(offsets).astype(np.int64))
        owners = owners[: len(records)]
        places = counts[1, owners] + np.arange(len(owners)) - owners.searchsorted(owners)
        np.add.at(counts[1], owners, 1)
        gaps: Int64s = records - places
        return gaps

    def _current_encoder(self) -> BatchEncoder:
        room = budget.table_memory()
        if self._encoder is None or room < self._room:
            model = self.encoding.model
            self._encoder, self._room = None, room  # the old one goes before the new one comes
            self._encoder = BatchEncoder(model, room - encoder_memory(model) - _BATCH_MEMORY)
        return self._encoder


def least_table_memory(model: Model) -> int:
    return encoder_memory(model) + _BATCH_MEMORY + _LEAST_WORD_CACHE
