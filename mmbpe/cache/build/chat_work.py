"""The work of `encode --chat`: one task's conversations, as ids and a loss mask in one segment."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, groupby
from operator import attrgetter
from typing import ClassVar, NamedTuple

import numpy as np

from mmbpe.cache.build.encoding_work import EncodeDocuments, PieceTotals
from mmbpe.cache.segment import SegmentWriter
from mmbpe.chat.conversation import ConversationParser
from mmbpe.chat.encoder import UNCERTAIN, ChatEncoder
from mmbpe.chat.limits import OverLimit
from mmbpe.chat.renderer import Rendered, Renderer, left_out_warning
from mmbpe.chat.settings import ChatSettings
from mmbpe.chat.special_tokens import ESCAPE
from mmbpe.corpus.account import Account, Unusable
from mmbpe.corpus.batch import BATCH_BYTES, PIECE, PLACE, RECORD, Batch, batch_of
from mmbpe.corpus.context import ReadContext
from mmbpe.corpus.memory import MemoryClaims
from mmbpe.corpus.piece import Piece
from mmbpe.errors import Error
from mmbpe.runtime.sizes import MIB, format_size

_CHARACTERS_AT_ONCE = BATCH_BYTES // 4  # a template may write far more than its records hold
_ORDINARY_RECORD = BATCH_BYTES // 2
_BYTES_PER_RECORD_BYTE = 64  # as strings of up to four bytes a character, ids and their positions


class _Waiting(NamedTuple):
    rendered: Rendered
    owner: int
    record: int
    place: str
    typed: str  # what the record says, if that may hold a special token


@dataclass
class EncodeChats(EncodeDocuments):
    part_bytes: ClassVar[int] = MIB
    workers_fed: ClassVar[int] = 8  # rendering is slow

    def _encode(
        self, batch: Batch, pieces: Sequence[Piece], writer: SegmentWriter, done: PieceTotals
    ) -> None:
        parser, renderer = ConversationParser(self._settings.column), self._renderer
        waiting: list[_Waiting] = []
        size = 0
        labels = (batch.columns[name].tolist() for name in (PIECE, RECORD, PLACE))
        for document, owner, record, place in zip(batch.documents(), *labels, strict=True):
            name, found = pieces[owner].source.name, done.found[owner]
            found.bytes -= len(document)  # to the reader, all its JSON was text
            if len(document) > _ORDINARY_RECORD:
                reason = f"for a conversation of {format_size(len(document))} in {name}"
                MemoryClaims().claim("chat", _BYTES_PER_RECORD_BYTE * len(document), reason)
            try:
                conversation = parser.parse(document.decode())
                rendered = renderer.render(conversation, len(document))
            except Unusable as fault:
                _reject(pieces[owner], found, place, fault)
            except OverLimit as excess:
                context, (noun, number) = _context(pieces[owner], found), place.split()
                bad = context.place(noun, int(number), f"the chat template {excess}")
                raise Error(f"{context.describe(bad)}, which is the limit. Mend it.") from None
            else:
                may_hold = self.encoding.allow_special or ESCAPE in rendered.text
                typed = json.dumps(conversation[:2], ensure_ascii=False) if may_hold else ""
                waiting.append(_Waiting(rendered, owner, record, place, typed))
                size += len(rendered.text)
                for what in rendered.left_out:
                    found.warn(what, left_out_warning(what, name))
            if parser.replaced:
                found.add({"replaced": parser.replaced, "replaced_in": [name]})
                parser.replaced = 0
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
                _reject(pieces[each.owner], done.found[each.owner], each.place, Unusable(UNCERTAIN))
            self._store([*compress(waiting, encoded.is_certain)], pieces, writer, done)
        elif encoded.dropped and waiting[0].owner != waiting[-1].owner:
            for _, own in groupby(waiting, attrgetter("owner")):  # to learn whose bytes those were
                self._store(list(own), pieces, writer, done)
        else:
            for each, size in zip(waiting, encoded.sizes, strict=True):
                done.found[each.owner].bytes += size
            owners, records = np.array([(each.owner, each.record) for each in waiting]).T
            done.dropped[owners[0]] += encoded.dropped
            typed = batch_of([each.typed.encode(errors="replace") for each in waiting])
            self._count_special(typed, owners, done)
            gaps = done.count(encoded.offsets, owners, records)
            writer.append(encoded.ids, encoded.offsets[1:], gaps, encoded.mask)

    @cached_property
    def _chat_encoder(self) -> ChatEncoder:
        return ChatEncoder(self.encoding.model)

    @property
    def _settings(self) -> ChatSettings:
        assert self.encoding.chat is not None
        return self.encoding.chat

    @cached_property
    def _renderer(self) -> Renderer:
        return Renderer(self._settings, self.encoding.model, self.encoding.allow_special)


def _reject(piece: Piece, found: Account, place: str, fault: Unusable) -> None:
    """To the reader, it was a good record."""
    noun, number = place.split()
    _context(piece, found).skip(noun, int(number), fault)
    found.add({"records": -1, "documents": -1})


def _context(piece: Piece, account: Account) -> ReadContext:
    """To report to. A record's place already counts the earlier parts of its stream."""
    return replace(piece.context(), records_before=0, account=account)
