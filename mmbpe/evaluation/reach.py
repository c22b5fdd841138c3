"""Finds the tokens that no text gives. A model never sees them, so their embeddings stay untrained.

Inside any word, a token comes out only if its own spelling, taken as a word, encodes to it. And the
rules must leave that spelling within one word, which is tried among a few kinds of neighbours.
"""

import codecs
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from mmbpe.corpus.batch import batch_of
from mmbpe.pretokenize.rules import SplitRules
from mmbpe.pretokenize.splitter import Splitter
from mmbpe.runtime.sizes import MIB
from mmbpe.tokenizer.encoder import BatchEncoder
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.tokenizer import Tokenizer, decoder_of, model_of

_NEIGHBOURS = [text.encode() for text in ("", "a", "A", " ", "1", ".", "'", "\n", "中", "!!", "  ")]
_TOKENS_AT_A_TIME = 4096
_CONTINUATIONS = bytes(range(0x80, 0xC0))


def unreachable_ids(tokenizer: Tokenizer) -> list[int]:
    """Added tokens and the unknown token are left out: they come about in ways of their own."""
    model = model_of(tokenizer)
    others = {*model.added_ids, model.unknown_id}
    texts = {
        id_: decoder_of(tokenizer).token(id_) for id_ in model.ids.values() if id_ not in others
    }
    spellings = model.spellings()
    unproven: dict[int, tuple[bytes, bytes]] = {}  # how its whole characters are typed, and spelled
    unreachable = []
    for id_, is_own_encoding in _own_encodings(model, [*texts], spellings, texts):
        inner = _whole_characters(texts[id_])
        if inner is None or not is_own_encoding:
            unreachable.append(id_)
        elif inner and spellings[id_]:
            unproven[id_] = inner, _whole_characters(spellings[id_]) or b""
    splitter = Splitter(model.rules)
    for before, after in product(_NEIGHBOURS, repeat=2):
        ids = [*unproven]
        for first in range(0, len(ids), _TOKENS_AT_A_TIME):
            part = ids[first : first + _TOKENS_AT_A_TIME]
            batch = batch_of([before + unproven[id_][0] + after for id_ in part])
            words = splitter.split(batch.data, batch.offsets, False)
            bounds = words.bounds.tolist()
            ends = [0, *words.run_ends[words.document_ends - 1].tolist()]
            for id_, start, end in zip(part, ends, ends[1:], strict=False):
                if any(
                    unproven[id_][1] in words.data[bounds[k] : bounds[k + 1]]
                    for k in range(start, end)
                ):
                    del unproven[id_]
    return sorted([*unreachable, *unproven])


def _own_encodings(
    model: Model, ids: list[int], spellings: list[bytes], texts: dict[int, bytes]
) -> Iterator[tuple[int, bool]]:
    """For each id, whether it is what its spelling encodes to."""
    encoder = BatchEncoder(
        replace(model, rules=SplitRules(added_tokens=model.rules.added_tokens)), 4 * MIB
    )
    # A byte of a wide character stands in for any character that the vocabulary lacks.
    fallbacks = set(model.byte_ids[0x80:]) if model.unit == "unicode" else set()
    yield from ((id_, True) for id_ in ids if id_ in fallbacks)
    ids = [id_ for id_ in ids if id_ not in fallbacks]
    for first in range(0, len(ids), _TOKENS_AT_A_TIME):
        part = ids[first : first + _TOKENS_AT_A_TIME]
        batch = batch_of([spellings[id_] or texts[id_] for id_ in part])
        encoded, offsets = encoder.encode(batch, allow_special=False)
        is_own = (np.diff(offsets) == 1) & (np.append(encoded, -1)[offsets[:-1]] == part)
        yield from zip(part, is_own.tolist(), strict=True)


def _whole_characters(token: bytes) -> bytes | None:
    """Without the parts of characters at its ends. None if no UTF-8 text holds these bytes."""
    inner = token.lstrip(_CONTINUATIONS)
    try:
        whole = codecs.getincrementaldecoder("utf-8")().decode(inner)
    except UnicodeDecodeError:
        return None
    return whole.encode() if len(token) - len(inner) < 4 else None
