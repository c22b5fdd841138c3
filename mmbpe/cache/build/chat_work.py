"""The work of `encode --chat`: one task's conversations, as ids and a loss mask in one segment."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, groupby
from operator import attrgetter
from typing import ClassVar, NamedTuple

import numpy as np

from mmbpe.cache.build.encoding_work import EncodeDocuments, IdWriter, Tally
from mmbpe.chat.conversation import ConversationParser
from mmbpe.chat.encoder import UNCERTAIN, ChatEncoder
from mmbpe.chat.limits import OverLimit
from mmbpe.chat.renderer import Rendered, Renderer, left_out_warning
from mmbpe.chat.settings import ChatSettings
from mmbpe.chat.special_tokens import ESCAPE
from mmbpe.corpus.batch import BATCH_BYTES, Batch, batch_of, documents_of
from mmbpe.corpus.planning.piece import Piece
from mmbpe.corpus.reading.claims import MemoryClaims
from mmbpe.corpus.reading.columns import Unusable
from mmbpe.corpus.reading.reading import Reading
from mmbpe.corpus.reading.whole_records import PLACE_BYTES, place_of
from mmbpe.corpus.statistics import ReadStatistics, no_usable_record
from mmbpe.errors import Error
from mmbpe.jobs.work import TaskInput
from mmbpe.runtime.arrays import Int64s
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.sizes import MIB, format_size

_CHARACTERS_AT_ONCE = BATCH_BYTES // 4  # a template may write far more than its records hold
_ORDINARY_RECORD = BATCH_BYTES // 2
_BYTES_PER_RECORD_BYTE = 64  # as strings of up to four bytes a character, ids and their positions


class _Waiting(NamedTuple):
    rendered: Rendered
    owner: int
    record: int
    place: bytes
    typed: str  # what the record says, if that may hold a special token


@dataclass
class EncodeChats(EncodeDocuments):
    part_bytes: ClassVar[int] = MIB
    workers_fed: ClassVar[int] = 8  # rendering is slow

    def _statistics(self, task: TaskInput, tally: Tally) -> list[Json]:
        statistics = []
        for number, piece in enumerate(task.pieces):
            read, found = ReadStatistics.from_json(task.statistics[number]), tally.found[number]
            # To the reader, each was a good record and all its JSON was text.
            found.documents, found.records, read.bytes = -found.skipped, -found.skipped, 0
            read.add(found)
            if found.skipped and not read.records and piece.recipe.is_whole:
                raise no_usable_record(piece.source.name, read.bad_records[0])
            statistics.append(read.to_brief_json())
        return statistics

    def _encode(self, batch: Batch, owners: Int64s, writer: IdWriter, tally: Tally) -> None:
        assert batch.records is not None
        parser, renderer = ConversationParser(self._settings.column), self._renderer
        waiting: list[_Waiting] = []
        size = 0
        rows = zip(documents_of(batch), owners.tolist(), batch.records.tolist(), strict=True)
        for document, owner, record in rows:
            if len(document) > _ORDINARY_RECORD and not _may_hold(
                len(document), tally.pieces[owner]
            ):
                continue  # only while the whole job is measured, to name a budget
            place = document[:PLACE_BYTES]
            try:
                conversation = parser.parse(document[PLACE_BYTES:].decode())
                rendered = renderer.render(conversation, len(document))
            except Unusable as fault:
                _reading(tally, owner).skip(*place_of(place), str(fault))
            except OverLimit as excess:
                reading = _reading(tally, owner)
                bad = reading.place(*place_of(place), f"the chat template {excess}")
                raise Error(f"{reading.describe(bad)}, which is the limit. Mend it.") from None
            else:
                may_hold = self.encoding.allow_special or ESCAPE in rendered.text
                typed = json.dumps(conversation[:2], ensure_ascii=False) if may_hold else ""
                waiting.append(_Waiting(rendered, owner, record, place, typed))
                size += len(rendered.text)
                for what in rendered.left_out:
                    tally.found[owner].doubt(
                        what, left_out_warning(what, tally.pieces[owner].source.name)
                    )
            if parser.replaced:
                name = tally.pieces[owner].source.name
                tally.found[owner].add(ReadStatistics(replaced=parser.replaced, replaced_in=[name]))
                parser.replaced = 0
            if size >= _CHARACTERS_AT_ONCE:
                self._store(waiting, writer, tally)
                waiting, size = [], 0
        self._store(waiting, writer, tally)

    def _store(self, waiting: list[_Waiting], writer: IdWriter, tally: Tally) -> None:
        if not waiting:
            return
        encoded = self._chat_encoder.encode(
            [each.rendered for each in waiting], self._current_encoder()
        )
        if not encoded.is_certain.all():
            for each in compress(waiting, ~encoded.is_certain):
                _reading(tally, each.owner).skip(*place_of(each.place), UNCERTAIN)
            self._store([*compress(waiting, encoded.is_certain)], writer, tally)
        elif encoded.dropped and waiting[0].owner != waiting[-1].owner:
            for _, own in groupby(waiting, attrgetter("owner")):  # to learn whose bytes those were
                self._store(list(own), writer, tally)
        else:
            for each, size in zip(waiting, encoded.sizes, strict=True):
                tally.found[each.owner].bytes += size
            owners, records = np.array([(each.owner, each.record) for each in waiting]).T
            tally.dropped[owners[0]] += encoded.dropped
            typed = batch_of([each.typed.encode(errors="replace") for each in waiting])
            self._count_special(typed, owners, tally)
            gaps = tally.count(encoded.offsets, owners, records)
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


def _may_hold(size: int, piece: Piece) -> bool:
    reason = f"for a conversation of {format_size(size)} in {piece.source.name}"
    return MemoryClaims().admit("chat", _BYTES_PER_RECORD_BYTE * size, reason)


def _reading(tally: Tally, owner: int) -> Reading:
    """To report to. A record's place already counts the earlier parts of its stream."""
    return replace(tally.pieces[owner].reading(), records_before=0, statistics=tally.found[owner])
