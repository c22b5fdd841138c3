"""Reads the ids of a stretch in blocks of bounded size, and hashes each document."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_intdigest

from mmbpe.cache.read.token_cache import TokenCache
from mmbpe.cache.select.passes import DocumentStretch
from mmbpe.runtime import progress
from mmbpe.runtime.arrays import Int64s

# Gives so many tokens from a position on, each as the same number of bytes.
ReadTokens: TypeAlias = Callable[[TokenCache, int, int], bytes]

_BLOCK_TOKENS = 1 << 17


class DocumentBlock(NamedTuple):
    """Some of the documents that were asked for."""

    among: slice  # those
    data: bytes | None  # None for a long document, which comes alone
    starts: list[int]  # in `data`
    stops: list[int]


def blocks_of(
    stretch: DocumentStretch, documents: Int64s, read: ReadTokens
) -> Iterator[DocumentBlock]:
    """`documents` are rising numbers in the stretch."""
    starts, stops = stretch.bounds[documents], stretch.bounds[documents + 1]
    first = 0
    while first < len(documents):
        low = int(starts[first])
        last = int(stops.searchsorted(low + _BLOCK_TOKENS, "right"))
        if last <= first:
            yield DocumentBlock(among := slice(first, first + 1), None, [], [])
        else:
            among, count = slice(first, last), int(stops[last - 1]) - low
            data = read(stretch.cache, low, count)
            width = len(data) // max(count, 1)
            offsets = (((each[among] - low) * width).tolist() for each in (starts, stops))
            yield DocumentBlock(among, data, *offsets)
        first = among.stop


def in_blocks(cache: TokenCache, start: int, count: int, read: ReadTokens) -> Iterator[bytes]:
    """For a document that may be too long to hold."""
    for done in range(0, count, _BLOCK_TOKENS):
        yield read(cache, start + done, min(_BLOCK_TOKENS, count - done))
        progress.keep_alive()


def hashes_of(
    stretch: DocumentStretch, documents: Int64s, read: ReadTokens, seed: int
) -> NDArray[np.uint64]:
    """The XXH3-64 of what `read` gives for each of these."""
    hashes = np.empty(len(documents), np.uint64)
    for among, data, starts, stops in blocks_of(stretch, documents, read):
        if data is None:
            start, stop = stretch.bounds[documents[among.start] :][:2].tolist()
            hasher = xxh3_64(seed=seed)
            for block in in_blocks(stretch.cache, start, stop - start, read):
                hasher.update(block)
            hashes[among] = hasher.intdigest()
        else:
            spans = zip(starts, stops, strict=True)
            hashes[among] = [xxh3_64_intdigest(data[start:stop], seed) for start, stop in spans]
    return hashes
