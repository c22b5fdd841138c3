"""The work of encode: one task's documents, as ids in one segment."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, BinaryIO, ClassVar

import numpy as np

from mmbpe.cache.build.doubling import undoubled
from mmbpe.cache.build.encoding import Encoding
from mmbpe.cache.build.findings import Findings
from mmbpe.cache.build.special_counts import EARLY_PIECE_TOKENS, SpecialCounter
from mmbpe.cache.segment import Segment, SegmentWriter
from mmbpe.corpus.account import Account
from mmbpe.corpus.batch import PIECE, RECORD, Batch
from mmbpe.corpus.piece import Piece, PieceReader
from mmbpe.jobs.work import Work
from mmbpe.runtime import budget
from mmbpe.runtime.arrays import Int32s, Int64s, bounds_of, id_dtype
from mmbpe.runtime.integrity import Json, OutputFile
from mmbpe.runtime.sizes import MIB
from mmbpe.tokenizer.encoder import BatchEncoder, encoder_memory
from mmbpe.tokenizer.model import Model

_BATCH_MEMORY = 16 * MIB  # one ordinary batch as words, as ids and as stored ids
_LEAST_WORD_CACHE = 4 * MIB


class PieceTotals:
    """What encoding has made of each piece of a task, or of one part of a relayed piece."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.segment = Segment("", 0, 0, 0)
        self.tokens, self.documents, self.dropped = np.zeros((3, len(pieces)), np.int64)
        self.found: dict[int, Account] = defaultdict(Account)  # beyond the reader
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

    def add(self, other: "PieceTotals") -> None:
        for owner, findings in other.findings.items():
            self.note(owner, findings)
        self.tokens += other.tokens
        self.documents += other.documents
        self.dropped += other.dropped
        for owner, found in other.found.items():
            self.found[owner].add(found)


@dataclass
class EncodeDocuments(Work[PieceTotals]):
    """The encoder and its cache of words serve the next task too."""

    encoding: Encoding
    is_for_parts: bool = field(default=False, kw_only=True)
    part_bytes: ClassVar[int] = 4 * MIB
    memory_beside: ClassVar[int] = 0  # of the memory for tables, what the encoder does not get
    _encoder: BatchEncoder | None = field(default=None, init=False)
    _room: int = field(default=0, init=False)

    def run(
        self, batches: Iterable[Batch], pieces: Sequence[Piece], out: OutputFile
    ) -> PieceTotals:
        encoded = PieceTotals(pieces)
        with self._writer(out) as writer:
            for batch in batches:
                self._encode(batch, pieces, writer, encoded)
                owner = int(batch.columns[PIECE][-1])
                self._stop_early(encoded, owner, pieces[owner])
            encoded.segment = writer.finish()
        return encoded

    def for_parts(self) -> "EncodeDocuments":
        return replace(self, is_for_parts=True)

    def join(
        self, parts: Iterable[tuple[BinaryIO, PieceTotals]], piece: Piece, out: OutputFile
    ) -> PieceTotals:
        encoded = PieceTotals([piece])
        with self._writer(out) as writer:
            for file, part in parts:
                # A part does not know how many of the records before it became documents.
                writer.append_segment(file, part.segment, -int(encoded.documents[0]))
                encoded.add(part)
                self._stop_early(encoded, 0, piece)
            encoded.segment = writer.finish()
        return encoded

    def describe(self, result: PieceTotals, read: PieceReader) -> tuple[Json, list[Any]]:
        """A piece's result is its tokens and documents in the segment, and what was found in it."""
        for owner, found in result.found.items():
            found.add(read.accounts[owner])
            read.accounts[owner] = found.to_json()
        tokens = bounds_of(result.tokens, np.int64).tolist()
        documents = bounds_of(result.documents, np.int64).tolist()
        bounds = (tokens, tokens[1:], documents, documents[1:])
        findings = {owner: each.to_json() for owner, each in result.findings.items()}
        by_piece = [findings.get(owner, {}) for owner in range(len(read.pieces))]
        results = zip(*bounds, result.dropped.tolist(), by_piece, read.accounts, strict=False)
        return result.segment._asdict(), list(results)

    def _writer(self, out: OutputFile) -> closing[SegmentWriter]:
        dtype, compress = id_dtype(self.encoding.model.vocab_size), self.encoding.compress
        return closing(SegmentWriter(out, self.scratch, dtype, compress, is_part=self.is_for_parts))

    def _stop_early(self, encoded: PieceTotals, owner: int, piece: Piece) -> None:
        if not self.encoding.is_settled and encoded.tokens[owner] >= EARLY_PIECE_TOKENS:
            where = f" read so far from {piece.source.name}"
            encoded.findings[owner].special.stop_if_most(int(encoded.documents[owner]), where)

    def _count_special(self, batch: Batch, owners: Int64s, encoded: PieceTotals) -> None:
        for owner, counts in self._counter.count(batch, owners).items():
            encoded.note(owner, Findings(counts))

    @cached_property
    def _counter(self) -> SpecialCounter:
        return SpecialCounter(self.encoding.model)

    def _encode(
        self, batch: Batch, pieces: Sequence[Piece], writer: SegmentWriter, encoded: PieceTotals
    ) -> None:
        encoding, encoder, owners = self.encoding, self._current_encoder(), batch.columns[PIECE]
        dropped_before = encoder.dropped
        bos, eos = encoding.added_ids
        ids, offsets = encoder.encode_for_storing(
            batch, allow_special=encoding.allow_special, bos=bos, eos=eos
        )
        if encoder.dropped > dropped_before and owners[0] != owners[-1]:
            bounds = [0, *np.flatnonzero(np.diff(owners)) + 1, len(owners)]
            for first, stop in pairwise(bounds):  # to learn whose bytes those were
                self._encode(batch.slice(first, stop), pieces, writer, encoded)
            return
        self._count_special(batch, owners, encoded)
        if encoding.may_double:
            ids, offsets, shortened, edges = undoubled(ids, offsets, batch, bos, eos)
            for owner in set(owners[shortened].tolist()):
                encoded.findings[owner].is_revised = True
            for edge in edges:
                first = int(owners.searchsorted(owner := int(owners[edge.document])))
                encoded.note(owner, Findings(edges=[edge.after(-int(offsets[first]), -first)]))
        ended = batch.size - batch.unfinished
        encoded.dropped[owners[0]] += encoder.dropped - dropped_before
        gaps = encoded.count(offsets, owners, batch.columns[RECORD][:ended])
        writer.append(ids, offsets[1 : ended + 1], gaps)

    def _current_encoder(self) -> BatchEncoder:
        room = budget.table_memory() - self.memory_beside
        if self._encoder is None or room < self._room:
            model = self.encoding.model
            self._encoder, self._room = None, room  # the old one goes before the new one comes
            self._encoder = BatchEncoder(model, room - encoder_memory(model) - _BATCH_MEMORY)
        return self._encoder


def least_table_memory(model: Model) -> int:
    return encoder_memory(model) + _BATCH_MEMORY + _LEAST_WORD_CACHE
