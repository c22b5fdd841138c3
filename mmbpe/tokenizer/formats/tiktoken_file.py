"""tiktoken's file: each token in base64 with its rank, which is both its id and its priority."""

import re
from array import array
from base64 import b64decode, b64encode

import numpy as np

from mmbpe.pretokenize.rules import SplitRules
from mmbpe.runtime.arrays import Int32s
from mmbpe.tokenizer.formats.named_vocabulary import (
    Malformed,
    OtherIds,
    Unsupported,
    last_parts,
    names_by_id,
)
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.segmenters import Bpe
from mmbpe.tokenizer.token_names import name_of

SUFFIX = ".tiktoken"

_FIRST_LINE = re.compile(rb"[A-Za-z0-9+/=]+ \d+\r?\n")


def holds_ranks(data: bytes) -> bool:
    return _FIRST_LINE.match(data) is not None


def model_from_ranks(ranks: dict[bytes, int], rules: SplitRules, first_added_id: int) -> Model:
    """The added tokens of `rules` are numbered from `first_added_id`."""
    ids = {name_of(token, "byte") or "": rank for token, rank in ranks.items()}
    for id_, token in enumerate(rules.added_tokens, first_added_id):
        if ids.setdefault(token.content, id_) != id_:
            raise Unsupported(f"{token.content!r} as a special token and as an ordinary one")
    names = names_by_id(ids)
    del ids
    rows, unreachable = _merges_of(ranks)
    # tiktoken looks each word up before it merges, which shows only with tokens no merge makes.
    return Model("byte", rules, names, Bpe(rows, ignore_merges=bool(unreachable)))


def model_to_tiktoken(model: Model) -> bytes:
    bpe = model.bpe()
    made = {*model.byte_ids, *bpe.merges[:, 2].tolist()}
    ranks = {
        spelling: id_
        for id_, spelling in enumerate(model.spellings())
        if spelling and (id_ in made or bpe.ignore_merges)
    }
    if (np.diff(bpe.merges[:, 2]) < 0).any():
        raise OtherIds("its ids are not in the order of its merges")
    merges, unreachable = _merges_of(ranks)
    own = set(map(tuple, bpe.merges.tolist()))
    odd = [merge[2] for merge in merges.tolist() if tuple(merge) not in own]
    if odd := odd if bpe.ignore_merges else odd + unreachable:
        raise OtherIds(f"tiktoken would make the token {model.names[odd[0]]!r} in another way")
    return b"".join(b"%b %d\n" % (b64encode(token), rank) for token, rank in ranks.items())


def read_ranks(data: bytes) -> dict[bytes, int]:
    ranks: dict[bytes, int] = {}
    for number, line in enumerate(data.splitlines(), 1):
        if not line:
            continue
        try:
            text, rank = line.split()
            # Whisper's file writes an empty token as "=".
            token = b"" if text == b"=" else b64decode(text, validate=True)
            is_new = token not in ranks
            ranks[token] = int(rank)
        except ValueError:
            raise Malformed(f"line {number:,} is not a base64 token and a rank") from None
        if not is_new:
            raise Malformed(f"line {number:,} repeats a token")
    return ranks


def _merges_of(ranks: dict[bytes, int]) -> tuple[Int32s, list[int]]:
    """The merges that give tiktoken's ids, and the tokens that none of them makes."""
    merges, unreachable = array("i"), []
    for token in sorted(ranks, key=ranks.__getitem__):
        if len(token) < 2:
            continue
        parts = last_parts(token, ranks)
        if parts and parts[0] in ranks and parts[1] in ranks:
            merges.extend((ranks[parts[0]], ranks[parts[1]], ranks[token]))
        else:
            unreachable.append(ranks[token])
    return np.array(merges, np.int32).reshape(-1, 3), unreachable
