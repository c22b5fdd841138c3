"""The chunks of the stores, as training reads them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from pathlib import Path
from typing import TypeVar

import numpy as np

from mmbpe.store.chunks import Chunk
from mmbpe.store.contents import Contents
from mmbpe.store.store_layout import CHUNKS
from mmbpe.store.words import WordList

Item = TypeVar("Item")


@dataclass(frozen=True)
class WeightedChunk:
    """A chunk, with the factor for its counts and what pruning leaves of it."""

    folder: Path
    chunk: Chunk
    factor: int = 1
    above: int = 0  # keeps the words that count more than this,
    ties: int = 0  # and the first this many of those that count just as much
    text: int = 0  # parity-aware BPE counts each language, and each parallel text, by itself
    pages: range | None = None  # if only some are meant

    def read(self) -> Iterator[WordList]:
        pages = self.pages or range(self.chunk.pages)
        return islice(self._all_pages(), pages.start, pages.stop)

    def divided(self, parts: int) -> list["WeightedChunk"]:
        """Into stretches of whole pages, as many as `parts` if it has enough."""
        if (parts := min(parts, self.chunk.pages)) <= 1:
            return [self]
        bounds = [self.chunk.pages * part // parts for part in range(parts + 1)]
        return [replace(self, pages=range(*ends)) for ends in pairwise(bounds)]

    def _all_pages(self) -> Iterator[WordList]:
        ties = self.ties
        for page in self.chunk.read(self.folder):
            page = page._replace(counts=page.counts * self.factor)
            if self.above:
                keep = page.counts > self.above
                tied = np.flatnonzero(page.counts == self.above)[:ties]
                keep[tied] = True
                ties -= len(tied)
                page = page.where(keep)
            yield page


def chunks_of(store: Contents, factor: int) -> list[WeightedChunk]:
    chunks = (chunk for chunk in store.chunks if chunk.distinct_words)
    return [WeightedChunk(store.folder / CHUNKS, chunk, factor) for chunk in chunks]


def shared_out(
    items: Iterable[Item], workers: int, source_of: Callable[[Item], WeightedChunk]
) -> list[list[Item]]:
    """At most one list of items for each worker, with sources of about equal size."""
    by_size = sorted(items, key=lambda item: source_of(item).chunk.symbols)
    return [by_size[worker::workers] for worker in range(min(workers, len(by_size)))]
