"""A cache in chunks of bounded size."""

from collections.abc import Iterator
from typing import NamedTuple

from mmbpe.cache.read.token_cache import TokenCache, runs_of
from mmbpe.runtime.arrays import Int64s

CHUNK = 1 << 18  # tokens, or documents


class ExportChunk(NamedTuple):
    """A stretch of tokens. A long document may begin in one chunk and end in a later one."""

    start: int
    stop: int
    ends: Int64s  # of the documents that end here, from `start`
    first_document: int  # of those


def spans(start: int, stop: int) -> Iterator[tuple[int, int]]:
    return ((low, min(low + CHUNK, stop)) for low in range(start, stop, CHUNK))


def document_bounds(cache: TokenCache) -> Iterator[Int64s]:
    """For each chunk of documents, where the first begins and where each ends."""
    return (runs_of(cache).document_bounds(*span) for span in spans(0, len(cache)))


def chunks_of(cache: TokenCache) -> Iterator[ExportChunk]:
    document = 0
    for bounds in document_bounds(cache):
        start, ends = int(bounds[0]), bounds[1:]
        while len(ends):
            stop = min(start + CHUNK, int(ends[-1]))
            ending = int(ends.searchsorted(stop, "right"))
            yield ExportChunk(start, stop, ends[:ending] - start, document)
            start, ends, document = stop, ends[ending:], document + ending
