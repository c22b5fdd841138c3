"""BPE that lists no merges, as in tiktoken and SentencePiece.

There, any two neighbours that spell a token are joined, those of the lowest rank first. Yet
wherever a token comes about, no merge has crossed its ends, so it comes about from the same two
parts as it does alone. One merge for each token therefore gives the same ids.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import AnyStr

_NO_RANK = float("inf")


class OtherIds(Exception):
    """A format cannot give the tokenizer's ids. The message says why."""


def last_parts(token: AnyStr, ranks: Mapping[AnyStr, float]) -> list[AnyStr]:
    """The two parts from which the token comes about. More, if it never does."""
    parts = [token[index : index + 1] for index in range(len(token))]
    seams = [ranks.get(left + right, _NO_RANK) for left, right in pairwise(parts)]
    while len(parts) > 2 and (best := min(seams)) != _NO_RANK:
        index = seams.index(best)
        joined = parts[index] = parts[index] + parts.pop(index + 1)
        del seams[index]
        if index:
            seams[index - 1] = ranks.get(parts[index - 1] + joined, _NO_RANK)
        if index < len(seams):
            seams[index] = ranks.get(joined + parts[index + 1], _NO_RANK)
    return parts
