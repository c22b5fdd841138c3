"""The work of `encode --chat`: one task's conversations, as ids and a loss mask in one segment."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, groupby
from operator import attrgetter
from typing import ClassVar, NamedTuple

import numpy as np

from mmbpe.cache.build.encoding_work import EncodeDocuments, PieceTotals
from mmbpe.cache.segment import SegmentWriter
from mmbpe.chat.encoder import ChatEncoder
from mmbpe.chat.faults import UNCERTAIN, leave_out
from mmbpe.chat.process import MEMORY, OverLimit, Rendered, RenderProcess
from mmbpe.corpus.account import Account, Unusable
from mmbpe.corpus.batch import BATCH_BYTES, PIECE, PLACE, RECORD, Batch, batch_of
from mmbpe.corpus.context import ReadContext
from mmbpe.corpus.piece import Piece
from mmbpe.runtime.sizes import MIB

_CHARACTERS_AT_ONCE = BATCH_BYTES // 4  # a template may write far more than its records hold


class _Waiting(NamedTuple):
    rendered: Rendered
    owner: int
    record: int
    place: str


@dataclass
class EncodeChats(EncodeDocuments):
    rendering: RenderProcess
    part_bytes: ClassVar[int] = MIB
    workers_fed: ClassVar[int] = 8  # rendering is slow
    memory_beside: ClassVar[int] = MEMORY

    def _encode(
        self, batch: Batch, pieces: Sequence[Piece], writer: SegmentWriter, done: PieceTotals
    ) -> None:
        waiting: list[_Waiting] = []
        size = 0
        labels = [batch.columns[name].tolist() for name in (PIECE, RECORD, PLACE)]
        documents = list(batch.documents())
        longest = labels[0][int(np.diff(batch.offsets).argmax())]
        outcomes = self.rendering.render(documents, pieces[longest].source.name)
        for document, owner, record, place in zip(documents, *labels, strict=True):
            found = done.found[owner]
            found.bytes -= len(document)  # to the reader, all its JSON was text
            try:
                rendered, replaced, is_revised = next(outcomes)
            except OverLimit as excess:
                raise excess.at(_context(pieces[owner], found), place) from None
            if isinstance(rendered, Unusable):
                leave_out(_context(pieces[owner], found), place, rendered)
            else:
                waiting.append(_Waiting(rendered, owner, record, place))
                size += len(rendered.text)
                if rendered.left_out:
                    found.unwritten.update(rendered.left_out)
            if replaced:
                found.add({"replaced": replaced, "replaced_in": [pieces[owner].source.name]})
            if is_revised:
                done.findings[owner].is_revised = True
            if size >= _CHARACTERS_AT_ONCE:
                self._store(waiting, pieces, writer, done)
                waiting, size = [], 0
        self._store(waiting, pieces, writer, done)

    def _store(
        self,
        waiting: list[_Waiting],
        pieces: Sequence[Piece],
        writer: SegmentWriter,
        done: PieceTotals,
    ) -> None:
        if not waiting:
            return
        encoded = self._chat_encoder.encode(
            [each.rendered for each in waiting], self._current_encoder()
        )
        if not encoded.is_certain.all():
            for each in compress(waiting, ~encoded.is_certain):
                context = _context(pieces[each.owner], done.found[each.owner])
                leave_out(context, each.place, UNCERTAIN)
            self._store([*compress(waiting, encoded.is_certain)], pieces, writer, done)
        elif encoded.dropped and waiting[0].owner != waiting[-1].owner:
            for _, own in groupby(waiting, attrgetter("owner")):  # to learn whose bytes those were
                self._store(list(own), pieces, writer, done)
        else:
            for each, size in zip(waiting, encoded.sizes, strict=True):
                done.found[each.owner].bytes += size
            owners, records = np.array([(each.owner, each.record) for each in waiting]).T
            done.dropped[owners[0]] += encoded.dropped
            typed = [each.rendered.typed.encode(errors="replace") for each in waiting]
            if any(typed):
                self._count_special(batch_of(typed), owners, done)
            gaps = done.count(encoded.offsets, owners, records)
            writer.append(encoded.ids, encoded.offsets[1:], gaps, encoded.mask)

    @cached_property
    def _chat_encoder(self) -> ChatEncoder:
        return ChatEncoder(self.encoding.model)


def _context(piece: Piece, account: Account) -> ReadContext:
    """To report to. A record's place already counts the earlier parts of its stream."""
    return replace(piece.context(), records_before=0, account=account)
