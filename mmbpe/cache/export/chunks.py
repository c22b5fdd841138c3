"""A cache in chunks of bounded size."""

from collections.abc import Iterator
from typing import NamedTuple

from mmbpe.cache.read.token_cache import TokenCache, runs_of
from mmbpe.runtime.arrays import Int64s

CHUNK = 1 << 18  # tokens, or documents


class ChunkStart(NamedTuple):
    """Where a chunk begins."""

    token: int
    document: int  # the first that has not ended before


START = ChunkStart(0, 0)


class ExportChunk(NamedTuple):
    """A stretch of tokens. A long document may begin in one chunk and end in a later one."""

    start: int
    stop: int
    ends: Int64s  # of the documents that end here, from `start`
    first_document: int  # of those

    @property
    def place(self) -> ChunkStart:
        return ChunkStart(self.start, self.first_document)


def spans(start: int, stop: int) -> Iterator[tuple[int, int]]:
    return ((low, min(low + CHUNK, stop)) for low in range(start, stop, CHUNK))


def document_bounds(cache: TokenCache) -> Iterator[Int64s]:
    """For each chunk of documents, where the first begins and where each ends."""
    return (runs_of(cache).document_bounds(*span) for span in spans(0, len(cache)))


def chunks_of(cache: TokenCache, first: ChunkStart = START) -> Iterator[ExportChunk]:
    """From the place of any one of them on, they are the same."""
    start, document = first
    for _, high in spans(document - document % CHUNK, len(cache)):
        ends = runs_of(cache).document_ends(document, high)
        while len(ends):
            stop = min(start + CHUNK, int(ends[-1]))
            ending = int(ends.searchsorted(stop, "right"))
            yield ExportChunk(start, stop, ends[:ending] - start, document)
            start, ends, document = stop, ends[ending:], document + ending
