"""One conversation as `encode --chat` would store it, for `mmbpe show`."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress

from mmbpe.chat.conversation import FIELDS, ConversationParser
from mmbpe.chat.encoder import UNCERTAIN, ChatEncoder
from mmbpe.chat.limits import OverLimit
from mmbpe.chat.renderer import Renderer, left_out_warning
from mmbpe.chat.settings import ChatSettings
from mmbpe.corpus.account import Unusable
from mmbpe.corpus.corpus import Corpus
from mmbpe.corpus.options import ReadOptions
from mmbpe.corpus.piece import PieceReader
from mmbpe.errors import Error, UsageError, warn
from mmbpe.runtime.sizes import MIB
from mmbpe.tokenizer.encoder import BatchEncoder
from mmbpe.tokenizer.model import Model


def first_conversation(
    text: str,
    model: Model,
    allow_special: bool,
    *,
    chat_template: str | None,
    train_on: str | None,
    chat_options: Mapping[str, object],
) -> tuple[list[int], list[bool]]:
    """The ids and the loss mask. `text` is JSON, JSON Lines, or the path of an input."""
    settings = ChatSettings.of(model, chat_template, train_on, chat_options)
    renderer = Renderer(settings, model, allow_special)
    renderer.warn_of_missing_tokens()
    record = _first_record(text)
    try:
        rendered = renderer.render(ConversationParser(None).parse(record), len(record))
        encoded = ChatEncoder(model).encode([rendered], BatchEncoder(model, MIB))
        if not encoded.is_certain[0]:
            raise Unusable(UNCERTAIN)
    except Unusable as fault:
        raise Error(f"`encode --chat` would skip this record: {fault}.") from None
    except OverLimit as excess:
        raise Error(f"The chat template {excess}, which is the limit. Mend it.") from None
    for what in sorted(rendered.left_out):
        warn(left_out_warning(what, "The conversation"))
    return encoded.ids.tolist(), encoded.mask.tolist()


def _first_record(text: str) -> str:
    if os.path.exists(text):
        corpus = Corpus(text, None, ReadOptions(column=FIELDS, whole_records=True))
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
