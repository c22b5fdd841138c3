"""From rendered conversations to ids, and which of those are learned."""

from collections.abc import Sequence
from itertools import pairwise
from operator import sub
from typing import NamedTuple
from unicodedata import is_normalized

import numpy as np
from numpy.typing import NDArray

from mmbpe.chat.process import Rendered
from mmbpe.chat.special_tokens import ESCAPE
from mmbpe.corpus.batch import Batch, batch_of
from mmbpe.pretokenize.rules import MarkSpaces, Replace, SplitRules, Transform
from mmbpe.runtime.arrays import Int32s, Int64s, bounds_of
from mmbpe.tokenizer.decoder import byte_lengths
from mmbpe.tokenizer.encoder import BatchEncoder
from mmbpe.tokenizer.model import Model

_NFC = Transform("NFC")
_CONTEXT = 8  # characters, beyond the longest added token


class Encoded(NamedTuple):
    ids: Int32s
    offsets: Int32s  # by conversation
    mask: NDArray[np.bool_]
    is_certain: NDArray[np.bool_]  # by conversation: whether its mask is
    sizes: list[int]  # by conversation, in bytes of text
    dropped: int  # bytes that had no token


class ChatEncoder:
    """Each conversation is encoded whole, so its ids owe nothing to the mask.

    A token is learned if it overlaps a learned stretch. Tokens are measured in the bytes that they
    spell, and normalizing or a prefix can make those differ from the text's. A stretch is then
    measured in the same way: by what it adds to the tokens of the few characters before it.
    """

    def __init__(self, model: Model) -> None:
        self._lengths = byte_lengths(model).copy()
        for content, id_ in model.special_ids.items():
            self._lengths[id_] = len(content.encode())
        added = (len(token.content) for token in model.rules.added_tokens)
        self._keeps_text, self._composes = _keeps_text(model.rules), _NFC in model.rules.normalizers
        self._context = max(added, default=0) + _CONTEXT

    def encode(self, conversations: Sequence[Rendered], encoder: BatchEncoder) -> Encoded:
        encoder.splitter.escape = ESCAPE.encode()
        batch, dropped_before = _batch_of([each.text for each in conversations]), encoder.dropped
        ids, offsets, positions = self._encode(batch, encoder)
        dropped = encoder.dropped - dropped_before
        # The stretches of each conversation in turn: not learned, learned, ..., not learned.
        cuts = [_cuts_of(each) for each in conversations]
        firsts = bounds_of(np.array([len(each) - 1 for each in cuts]), np.int64)
        owners = np.repeat(np.arange(len(cuts)), np.diff(firsts))
        is_learned = (np.arange(len(owners)) - firsts[owners]) % 2 == 1
        starts = positions[offsets]
        is_as_long = np.diff(batch.offsets) == np.diff(starts)
        sizes = self._sizes(conversations, cuts, is_as_long.tolist(), encoder)
        bounds = bounds_of(sizes, np.int64)
        is_certain = np.diff(bounds[firsts]) == np.diff(starts)
        learned = np.flatnonzero(is_learned & (sizes > 0) & is_certain[owners])
        lows = bounds[learned] + (starts - bounds[firsts])[owners[learned]]
        first_tokens = positions.searchsorted(lows, "right") - 1
        stop_tokens = positions.searchsorted(lows + sizes[learned])
        steps = np.zeros(len(ids) + 1, np.int32)
        np.add.at(steps, first_tokens, 1)
        np.add.at(steps, stop_tokens, -1)
        is_certain &= np.bincount(owners[learned], minlength=len(cuts)) > 0
        mask = steps.cumsum(dtype=np.int32)[:-1] > 0
        return Encoded(ids, offsets, mask, is_certain, np.diff(batch.offsets).tolist(), dropped)

    def _sizes(
        self,
        conversations: Sequence[Rendered],
        cuts: list[list[int]],
        is_as_long: list[bool],
        encoder: BatchEncoder,
    ) -> Int64s:
        """Of each stretch. `is_as_long` says if a conversation's tokens are as long as its text."""
        sizes: list[int] = []
        texts: list[str] = []
        for (text, *_), own, as_long in zip(conversations, cuts, is_as_long, strict=True):
            if as_long and self._keeps_text and (not self._composes or is_normalized("NFC", text)):
                if text.isascii():
                    sizes += map(sub, own[1:], own)
                else:
                    sizes += [len(text[a:b].encode(errors="replace")) for a, b in pairwise(own)]
                continue
            for start, end in pairwise(own):
                # White space may be what an earlier token strips, so the context reaches past it.
                before = start
                while before and text[before - 1].isspace():
                    before -= 1
                before = max(before - self._context, 0)
                texts += (text[before:start], text[before:end])
                sizes.append(-1)
        result = np.array(sizes, np.int64)
        if texts:
            _, offsets, positions = self._encode(_batch_of(texts), encoder)
            measured = np.diff(positions[offsets])
            result[result < 0] = measured[1::2] - measured[::2]
        return result

    def _encode(self, batch: Batch, encoder: BatchEncoder) -> tuple[Int32s, Int32s, Int64s]:
        """The ids, their offsets by text, and the bounds of each token in bytes."""
        ids, offsets = encoder.encode(batch, allow_special=True)
        return ids, offsets, bounds_of(self._lengths[ids], np.int64)


def _keeps_text(rules: SplitRules) -> bool:
    """Whether nothing is added to a text in NFC. Tokens that are as long then lost nothing."""
    marks_spaces = (step for step in rules.steps if isinstance(step, MarkSpaces))
    return {_NFC, Replace(" ", "▁")}.issuperset(rules.normalizers) and all(
        step.prefix == "never" for step in marks_spaces
    )


def _batch_of(texts: list[str]) -> Batch:
    return batch_of([text.encode(errors="replace") for text in texts])


def _cuts_of(conversation: Rendered) -> list[int]:
    cuts = [0]
    for start, end in conversation.learned:
        cuts += (max(start, cuts[-1]), max(end, cuts[-1]))
    return [*cuts, len(conversation.text)]
