"""Runs `select`'s passes over the documents, and keeps each finished task for a run that resumes.

The documents of the caches, end to end, are divided into at most 256 parts, whatever the workers
and the budget. A pass has a task for each part, which goes through it a stretch at a time. So
neither the driver nor a task holds anything that grows with the number of documents.

A task writes a bit for each document that is still kept, or a spill, and last a record of their
checksums. Nothing is synced: a task whose files do not match its record is run again.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from math import isqrt
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mmbpe.cache.read.token_cache import TokenCache, runs_of
from mmbpe.errors import Error
from mmbpe.runtime import progress
from mmbpe.runtime.arrays import Int64s
from mmbpe.runtime.files import atomic_write, explained_os_errors
from mmbpe.runtime.integrity import StoredFormat, file_checksum, json_checksum
from mmbpe.runtime.pool.pool import Pool
from mmbpe.runtime.spill import PARTITIONS
from mmbpe.version import VERSION

Bools: TypeAlias = NDArray[np.bool_]
Facts: TypeAlias = Counter[str]  # those of stretches add up to those of a pass

PROGRESS = StoredFormat("mmbpe selection task", 1, "Run the same `mmbpe select` again.")
KEPT, ROWS, _RECORD = "kept", "rows", "json"  # the suffixes of a task's files

_STRETCH_DOCUMENTS = 1 << 14
_PART_TOKENS = 1 << 24
_TOKENS_PER_DOCUMENT = 64  # as many take as long as a document does by itself


class Kept(NamedTuple):
    """What is left after a pass."""

    name: str | None  # of the pass; None before the first, when all are kept
    documents: int
    tokens: int


class DocumentStretch(NamedTuple):
    """The documents of one cache from `start` up to `stop`."""

    cache: TokenCache
    start: int
    stop: int
    bounds: Int64s  # where they begin and end among the cache's tokens
    kept: Bools  # by the earlier steps
    first: int  # the number of `start` among the documents of all the caches
    tokens_before: int  # in the earlier caches


class Parts:
    """The documents as tasks see them, and the `folder` that holds what the passes made."""

    def __init__(self, caches: Sequence[TokenCache], folder: Path, scratch: Path) -> None:
        self.caches, self.folder, self.scratch = caches, folder, scratch
        self.document_bounds = [0, *accumulate(map(len, caches))]
        self.token_bounds = [0, *accumulate(len(cache.tokens) for cache in caches)]
        self.everything = Kept(None, documents := self.document_bounds[-1], self.token_bounds[-1])
        work = self._work_before(documents)
        # Each task of --dedup opens a file of each part, which must not outgrow the work.
        count = max(min(work // _PART_TOKENS, isqrt(16 * work // _PART_TOKENS), PARTITIONS), 1)
        cuts = (
            bisect_left(range(documents), work * part // count, key=self._work_before)
            for part in range(count)
        )
        self.bounds = sorted({*cuts, documents})
        self.plan = json_checksum([VERSION, self.bounds, _STRETCH_DOCUMENTS])

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def size(self, part: int) -> int:
        return self.bounds[part + 1] - self.bounds[part]

    def path(self, name: str, part: int, suffix: str) -> Path:
        return self.folder / f"{name}-{part}.{suffix}"

    def stretches(self, part: int, kept: Kept) -> Iterator[DocumentStretch]:
        for which, start, stop, mask in self._masks(part, kept):
            cache = self.caches[which]
            bounds = runs_of(cache).document_bounds(start, stop)
            first = self.document_bounds[which] + start
            yield DocumentStretch(cache, start, stop, bounds, mask, first, self.token_bounds[which])
            progress.advance(stop - start)

    def numbers(self, kept: Kept) -> Iterator[Int64s]:
        """Of the documents that are kept, in order."""
        for part in range(len(self)):
            for which, start, _, mask in self._masks(part, kept):
                if mask.any():
                    yield np.flatnonzero(mask) + (self.document_bounds[which] + start)

    def write_kept(
        self, name: str, part: int, masks: Iterable[tuple[DocumentStretch, Bools]]
    ) -> Facts:
        """Store what is kept of each of a part's stretches, and count it."""
        left: Facts = Counter()
        with atomic_write(self.path(name, part, KEPT), durable=False) as file:
            for stretch, mask in masks:
                file.write(np.packbits(mask).data)
                left["documents"] += int(np.count_nonzero(mask))
                left["tokens"] += int(np.diff(stretch.bounds) @ mask)
        return left

    def _masks(self, part: int, kept: Kept) -> Iterator[tuple[int, int, int, Bools]]:
        low, high = self.bounds[part : part + 2]
        with explained_os_errors(self.folder), ExitStack() as stack:
            file = kept.name and stack.enter_context(self.path(kept.name, part, KEPT).open("rb"))
            for which, (first, last) in enumerate(pairwise(self.document_bounds)):
                end = min(high, last) - first
                for start in range(max(low - first, 0), end, _STRETCH_DOCUMENTS):
                    count = min(_STRETCH_DOCUMENTS, end - start)
                    size = -(-count // 8)
                    bits = np.frombuffer(file.read(size) if file else b"\xff" * size, np.uint8)
                    yield which, start, start + count, np.unpackbits(bits)[:count].view(bool)

    def _work_before(self, document: int) -> int:
        if not document:
            return 0
        which = bisect_left(self.document_bounds, document) - 1
        within = runs_of(self.caches[which]).document_start(document - self.document_bounds[which])
        return self.token_bounds[which] + within + document * _TOKENS_PER_DOCUMENT


@dataclass(frozen=True)
class Passes:
    parts: Parts
    pool: Pool
    shows_progress: bool

    def run(self, name: str, label: str, task: Callable[[Parts, str, int], Facts]) -> Facts:
        """The sum of `task(parts, name, part)` over all parts."""
        facts: Facts = Counter()
        job, total = partial(_unless_done, self.parts, name, task), self.parts.everything.documents
        with progress.show_progress(label, total, "documents", enabled=self.shows_progress):
            for _, more in self.pool.map(job, range(len(self.parts)), ahead=True):
                facts.update(more)
        return facts


def _unless_done(
    parts: Parts, name: str, task: Callable[[Parts, str, int], Facts], part: int
) -> Facts:
    def checksums() -> list[str | None]:
        paths = (parts.path(name, part, suffix) for suffix in (KEPT, ROWS))
        return [parts.plan, *(file_checksum(path) if path.exists() else None for path in paths)]

    path = parts.path(name, part, _RECORD)
    with suppress(Error):  # there is no record, or a power cut tore it
        if (record := PROGRESS.read(path))["checksums"] == checksums():
            progress.advance(parts.size(part))
            return Counter(record["facts"])
    facts = task(parts, name, part)
    with atomic_write(path, durable=False) as file:
        file.write(PROGRESS.dumps({"checksums": checksums(), "facts": facts}))
    return facts
