"""From ids back to bytes."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from mmbpe.errors import UsageError
from mmbpe.pretokenize.rules import MarkSpaces, Prepend, Replace, SplitRules
from mmbpe.runtime.arrays import Int64s
from mmbpe.tokenizer.model import Model


def space_mark(rules: SplitRules) -> MarkSpaces | None:
    """How SentencePiece-style rules write a space, in either layout. Decoding undoes that."""
    for step in rules.steps:
        if isinstance(step, MarkSpaces) and step.mark != " ":
            return step
    for part in rules.normalizers:
        match part:
            case Replace(" ", mark) if len(mark) == 1 and not mark.isascii():
                prefixed = not {Prepend(mark), Prepend(" ")}.isdisjoint(rules.normalizers)
                return MarkSpaces(mark, "always" if prefixed else "never")
    return None


def byte_lengths(model: Model) -> Int64s:
    """By id, the bytes of text that a token stands for. A special token stands for none."""
    if model.unit == "byte" and space_mark(model.rules) is None:
        # A name has one character for each byte, unless it is an added token's own text.
        lengths = np.array([len(name or "") for name in model.names], np.int64)
        for id_ in model.ids_apart():
            lengths[id_] = len((model.names[id_] or "").encode())
    else:
        decoder = Decoder(model)
        lengths = np.array([len(decoder.token(id_)) for id_ in range(model.vocab_size)], np.int64)
    lengths[list(model.special_ids.values())] = 0
    lengths.flags.writeable = False
    return lengths


class Decoder:
    def __init__(self, model: Model) -> None:
        self._marking = space_mark(model.rules)
        self._vocab_size = model.vocab_size
        # By id. A dict, since a list would take negative ids.
        self._tokens = {
            id_: spelling or name.encode()
            for id_, (name, spelling) in enumerate(zip(model.names, model.spellings(), strict=True))
            if name is not None
        }
        self._tokens |= {id_: bytes([byte]) for byte, id_ in enumerate(model.byte_ids) if id_ >= 0}

    def token(self, id_: int) -> bytes:
        """The text that one id stands for inside a document. b"" for an id that is not in use."""
        return self._with_spaces(self._tokens.get(id_, b""))

    def decode(self, ids: Iterable[int], *, is_start: bool = True) -> bytes:
        """At a document's start, the space that SentencePiece-style rules put there comes off."""
        numbers: Any = ids.tolist() if hasattr(ids, "tolist") else ids
        try:
            data = self._with_spaces(b"".join(map(self._tokens.__getitem__, numbers)))
        except KeyError as id_:
            raise UsageError(
                f"The tokenizer has no token with the id {id_}. Its ids run from 0 to "
                f"{self._vocab_size - 1:,}: check that these came from the same tokenizer."
            ) from None
        except TypeError:
            raise UsageError("decode takes one flat sequence of ids, such as [1, 2].") from None
        is_prefixed = self._marking is not None and self._marking.prefix != "never"
        return data.removeprefix(b" ") if is_prefixed and is_start else data

    def _with_spaces(self, data: bytes) -> bytes:
        return data.replace(self._marking.mark.encode(), b" ") if self._marking else data
