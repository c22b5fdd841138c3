"""From ids back to text."""

import codecs
from collections.abc import Iterable
from typing import Any

import numpy as np

from mmbpe.errors import UsageError
from mmbpe.kernels.decode import TokenJoiner
from mmbpe.pretokenize.normalizers import token_spellings
from mmbpe.pretokenize.rules import MarkSpaces, Prepend, Replace, SplitRules
from mmbpe.runtime.arrays import Int64s
from mmbpe.tokenizer.model import Model

_NOT_PLAIN_IDS = (TypeError, ValueError, OverflowError, LookupError)
_NOT_FLAT = "decode takes one flat sequence of ids, such as [1, 2]. For rows, use decode_batch."


def space_mark(rules: SplitRules) -> MarkSpaces | None:
    """How SentencePiece-style rules write a space, in either layout. Decoding undoes that."""
    for step in rules.steps:
        if isinstance(step, MarkSpaces) and step.mark != " ":
            prefixed = Prepend(step.mark) in rules.normalizers
            return MarkSpaces(step.mark, "always") if prefixed else step
    for part in rules.normalizers:
        match part:
            case Replace(" ", mark) if len(mark) == 1 and not mark.isascii():
                prefixed = not {Prepend(mark), Prepend(" ")}.isdisjoint(rules.normalizers)
                return MarkSpaces(mark, "always" if prefixed else "never")
    return None


def vocabulary_bytes(model: Model) -> list[bytes | None]:
    """By id, the bytes that a token takes of a word. None for an id that is not in use."""
    tokens = [
        None if name is None else spelling or name.encode()
        for name, spelling in zip(model.names, model.spellings(), strict=True)
    ]
    for byte, id_ in enumerate(model.byte_ids):
        if id_ >= 0:
            tokens[id_] = bytes([byte])
    return tokens


def _normalized_tokens(model: Model) -> dict[int, bytes]:
    """The added tokens that stand for other text than their own, as `word` does for `▁word`."""
    tokens = zip(model.added_ids, token_spellings(model.rules)[1], strict=True)
    return {id_: text for id_, text in tokens if text and text.decode() != model.names[id_]}


def byte_lengths(model: Model) -> Int64s:
    """By id, the bytes of text that a token stands for. A special token stands for none."""
    if model.unit == "byte" and space_mark(model.rules) is None:
        # A name has one character for each byte, unless it is an added token's own text.
        lengths = model.name_lengths.astype(np.int64)
        for id_ in model.ids_apart():
            lengths[id_] = len((model.names[id_] or "").encode())
        for id_, text in _normalized_tokens(model).items():
            lengths[id_] = len(text)
    else:
        decoder = Decoder(model)
        lengths = np.array([len(decoder.token(id_)) for id_ in range(model.vocab_size)], np.int64)
    lengths[list(model.special_ids.values())] = 0
    lengths.flags.writeable = False
    return lengths


class Decoder:
    def __init__(self, model: Model, *, skip_special: bool = False) -> None:
        marking = space_mark(model.rules)
        self.mark = marking.mark if marking else ""
        self.is_prefixed = marking is not None and marking.prefix != "never"
        self._tokens = vocabulary_bytes(model)
        for id_, text in _normalized_tokens(model).items():
            self._tokens[id_] = text
        for id_ in model.special_ids.values() if skip_special else ():
            self._tokens[id_] = b""
        self._joiner = TokenJoiner(self._tokens, self.mark.encode(), self.is_prefixed)

    def token(self, id_: int) -> bytes:
        """The text that one id stands for inside a document. b"" for an id that is not in use."""
        return self._joiner.data([int(id_)], False) if self._is_in_use(id_) else b""

    def spelling(self, id_: int) -> bytes:
        """The bytes of one token, with spaces as the rules write them."""
        return self._tokens[self._checked(id_)] or b""

    def text(self, ids: Any) -> str:
        if type(ids) is not list:
            ids = _listed(ids)
        try:
            return self._joiner.text(ids)
        except _NOT_PLAIN_IDS:
            return self._joiner.text(list(map(self._checked, ids)))

    def texts(self, rows: Any) -> list[str]:
        texts = []
        for row in _listed(rows):
            if not isinstance(row, Iterable):
                raise UsageError("decode_batch takes rows of ids. For one row, use decode.")
            texts.append(self.text(row))
        return texts

    def decode(self, ids: Iterable[int], *, is_start: bool = True) -> bytes:
        """At a document's start, the space that SentencePiece-style rules put there comes off."""
        numbers = _listed(ids)
        try:
            return self._joiner.data(numbers, is_start)
        except _NOT_PLAIN_IDS:
            return self._joiner.data(list(map(self._checked, numbers)), is_start)

    def _is_in_use(self, id_: int) -> bool:
        return 0 <= id_ < len(self._tokens) and self._tokens[id_] is not None

    def _checked(self, id_: Any) -> int:
        """An id as an `int`, from any kind of number."""
        number = id_.tolist() if hasattr(id_, "tolist") else id_
        if not isinstance(number, int | float):
            raise UsageError(_NOT_FLAT)
        if number % 1 or not self._is_in_use(int(number)):
            raise UsageError(
                f"The tokenizer has no token with the id {number}. Its ids run from 0 to "
                f"{len(self._tokens) - 1:,}: check that these came from the same tokenizer."
            )
        return int(number)


class DecodeStream:
    """Decodes ids as a model writes them. The pieces join to the `decode` of them all."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._owes_space = decoder.is_prefixed

    def step(self, id_: int) -> str:
        """The text that this id completes: "" inside a character.

        >>> stream = gpt2.decode_stream()
        >>> stream.step(23877), stream.step(229)
        ('', '文')
        """
        return self._shown(self._characters.decode(self._decoder.spelling(id_)))

    def flush(self) -> str:
        """U+FFFD if the ids stopped inside a character, else "".

        >>> stream.step(23877), stream.flush()
        ('', '�')
        """
        return self._shown(self._characters.decode(b"", final=True))

    def _shown(self, text: str) -> str:
        if self._decoder.mark:
            text = text.replace(self._decoder.mark, " ")
        if text and self._owes_space:
            self._owes_space = False
            return text.removeprefix(" ")
        return text


def _listed(ids: Any) -> list[Any]:
    numbers = ids.tolist() if hasattr(ids, "tolist") else ids
    if not isinstance(numbers, Iterable):
        raise UsageError(_NOT_FLAT)
    return numbers if type(numbers) is list else list(numbers)
