"""Conversations as `encode --chat` would store them, for `mmbpe show` and `mmbpe peek`."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress

from mmbpe.chat.encoder import ChatEncoder
from mmbpe.chat.faults import UNCERTAIN, leave_out
from mmbpe.chat.process import OverLimit, RenderProcess
from mmbpe.chat.reading import for_chats
from mmbpe.chat.settings import ChatSettings
from mmbpe.corpus.account import Account, Unusable
from mmbpe.corpus.batch import PLACE, Batch
from mmbpe.corpus.context import ReadContext
from mmbpe.corpus.corpus import Corpus
from mmbpe.corpus.options import ReadOptions
from mmbpe.corpus.piece import PieceReader
from mmbpe.errors import Error, UsageError, warn
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.sizes import MIB
from mmbpe.tokenizer.encoder import BatchEncoder
from mmbpe.tokenizer.model import Model


class ChatPreview:
    def __init__(
        self,
        model: Model,
        allow_special: bool,
        column: str | None = None,
        *,
        chat_template: str | None,
        train_on: str | None,
        chat_options: Mapping[str, object],
    ) -> None:
        settings = ChatSettings.of(model, chat_template, train_on, chat_options, column)
        self._process = RenderProcess(settings, model, allow_special)
        self._encoders = ChatEncoder(model), BatchEncoder(model, MIB)

    def first_conversation(self, text: str) -> tuple[list[int], list[bool]]:
        """The ids and the loss mask. `text` is JSON, JSON Lines, or the path of an input."""
        account = Account()
        try:
            seen = self._seen(_first_record(text).encode(), account)
        except Unusable as fault:
            raise Error(f"`encode --chat` would skip this record: {fault}.") from None
        except OverLimit as excess:
            raise Error(f"The chat template {excess}, which is the limit. Mend it.") from None
        for message in account.warnings():
            warn(message)
        return seen["ids"], seen["mask"]

    def survey(self, batches: Iterable[Batch], context: ReadContext) -> Json:
        """The shapes of the records, the reasons for those left out, and the first good one."""
        shapes: Counter[str] = Counter()
        first = None
        for batch in batches:
            for record, place in zip(batch.documents(), batch.columns[PLACE], strict=True):
                try:
                    seen = self._seen(record, context.account)
                except Unusable as fault:
                    leave_out(context, place, fault)
                except OverLimit as excess:
                    raise excess.at(context, place) from None
                else:
                    shapes[seen.pop("shape")] += 1
                    first = first or {"place": place, **seen}
        return {"shapes": dict(shapes), "left_out": dict(context.account.reasons), "first": first}

    def _seen(self, record: bytes, account: Account) -> Json:
        ((rendered, *_),) = self._process.render([record], "the input")
        if isinstance(rendered, Unusable):
            raise rendered
        encoded = self._encoders[0].encode([rendered], self._encoders[1])
        if not encoded.is_certain[0]:
            raise Unusable(str(UNCERTAIN), UNCERTAIN.reason)
        account.unwritten.update(rendered.left_out)
        return {"shape": rendered.shape, "ids": encoded.ids.tolist(), "mask": encoded.mask.tolist()}


def _first_record(text: str) -> str:
    if os.path.exists(text):
        corpus = Corpus(text, None, for_chats(ReadOptions()))
        for piece in corpus.pieces(None, None):
            for batch in PieceReader([piece], None):
                return next(batch.documents()).decode()
    text = text.lstrip("\ufeff \t\r\n")
    if not text.startswith(("{", "[")):
        raise UsageError(
            "With --chat, give a file of conversations, or one in JSON, such as "
            """'{"prompt": "Hi", "completion": "Hello"}'."""
        )
    with suppress(ValueError, RecursionError):  # for which the parser has the message
        return text[: json.JSONDecoder().raw_decode(text)[1]]
    return text
