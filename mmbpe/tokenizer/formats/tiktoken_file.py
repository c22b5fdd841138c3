"""tiktoken's file: each token in base64 with its rank, which is both its id and its priority."""

from base64 import b64decode, b64encode
from itertools import pairwise
from pathlib import Path

import numpy as np

from mmbpe.pretokenize.rules import SplitRules
from mmbpe.tokenizer.formats.named_vocabulary import Malformed, names_by_id, reading
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.segmenters import Bpe
from mmbpe.tokenizer.token_names import name_of

SUFFIX = ".tiktoken"

_NO_RANK = 1 << 62


class OtherIds(Exception):
    """tiktoken's way of merging would give other ids. The message says why."""


def read_tiktoken(path: Path, rules: SplitRules) -> Model:
    with reading(path):
        ranks = _parse(path.read_bytes())
        names = names_by_id({name_of(token, "byte") or "": rank for token, rank in ranks.items()})
    merges, unreachable = _merges_of(ranks)
    rows = np.array(merges, np.int32).reshape(-1, 3)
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
    odd = [merge[2] for merge in merges if merge not in own]
    if odd := odd if bpe.ignore_merges else odd + unreachable:
        raise OtherIds(f"tiktoken would make the token {model.names[odd[0]]!r} in another way")
    return b"".join(b"%b %d\n" % (b64encode(token), rank) for token, rank in ranks.items())


def _parse(data: bytes) -> dict[bytes, int]:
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


def _merges_of(ranks: dict[bytes, int]) -> tuple[list[tuple[int, int, int]], list[int]]:
    """The merges that give tiktoken's ids, and the tokens that none of them makes.

    tiktoken joins any two neighbours that spell a token. Yet wherever a token comes about, no
    merge has crossed its ends, so it comes about from the same two parts as it does alone.
    """
    merges, unreachable = [], []
    for token, rank in sorted(ranks.items(), key=lambda item: item[1]):
        if len(token) < 2:
            continue
        parts = _merged_until_two(token, ranks)
        if len(parts) == 2 and parts[0] in ranks and parts[1] in ranks:
            merges.append((ranks[parts[0]], ranks[parts[1]], rank))
        else:
            unreachable.append(rank)
    return merges, unreachable


def _merged_until_two(token: bytes, ranks: dict[bytes, int]) -> list[bytes]:
    parts = [token[index : index + 1] for index in range(len(token))]
    seams = [ranks.get(left + right, _NO_RANK) for left, right in pairwise(parts)]
    while len(parts) > 2 and (best := min(seams)) != _NO_RANK:
        index = seams.index(best)
        parts[index] += parts.pop(index + 1)
        del seams[index]
        for seam in range(max(index - 1, 0), min(index + 1, len(seams))):
            seams[seam] = ranks.get(parts[seam] + parts[seam + 1], _NO_RANK)
    return parts
