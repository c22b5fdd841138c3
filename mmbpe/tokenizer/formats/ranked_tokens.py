"""BPE that lists no merges, as in tiktoken and SentencePiece.

There, any two neighbours that spell a token are joined, those of the lowest rank first. Yet
wherever a token comes about, no merge has crossed its ends, so it comes about from the same two
parts as it does alone. One merge for each token therefore gives the same ids.
"""

from collections.abc import Mapping
from heapq import heapify, heappop, heappush
from typing import AnyStr

from mmbpe.pretokenize.limits import require_within

_LONGEST_TOKEN = 65_536


class OtherIds(Exception):
    """A format cannot give the tokenizer's ids. The message says why."""


def last_parts(token: AnyStr, ranks: Mapping[AnyStr, float]) -> tuple[AnyStr, AnyStr] | None:
    """The two parts from which the token comes about, if it does."""
    count = size = len(token)
    if size > _LONGEST_TOKEN:
        require_within(_LONGEST_TOKEN, size, "A ranked token has a length of {}")
    # By the start of each part, its end, and the start of the part before it.
    ends, starts = list(range(1, size + 2)), list(range(-1, size))
    get = ranks.get
    pairs = [
        (r, at, at + 2) for at in range(size - 1) if (r := get(token[at : at + 2])) is not None
    ]
    heapify(pairs)
    while count > 2 and pairs:
        _, start, end = heappop(pairs)
        if ends[middle := ends[start]] != end:  # one of the two has joined another since
            continue
        ends[start], ends[middle], starts[end] = end, -1, start
        count -= 1
        if start and (rank := get(token[starts[start] : end])) is not None:
            heappush(pairs, (rank, starts[start], end))
        if end < size and (rank := get(token[start : ends[end]])) is not None:
            heappush(pairs, (rank, start, ends[end]))
    return (token[: ends[0]], token[ends[0] :]) if count == 2 else None
