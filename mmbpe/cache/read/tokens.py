"""All the ids of a cache as one sequence, over the runs that hold them."""

import operator
import weakref
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any, SupportsIndex, overload

import numpy as np
from numpy.typing import NDArray

from mmbpe.cache.manifest import Manifest
from mmbpe.cache.read.segment_reader import CompressedSegmentReader, SegmentReader, close_segments
from mmbpe.cache.segment import OFFSET
from mmbpe.runtime.arrays import Int64s, Integers

_TOKENS_AT_ONCE = 1 << 20


def position_in(length: int, index: SupportsIndex, noun: str) -> int:
    """`index` counted from the start, as a list would take it."""
    position = operator.index(index)
    if not -length <= position < length:
        raise IndexError(f"there is no {noun} {position} among {length:,}")
    return position % length


class RunReader:
    """Turns positions in a cache into positions in its segments, and reads there."""

    def __init__(self, cache: Path, manifest: Manifest) -> None:
        self.dtype = manifest.dtype
        self._runs = runs = manifest.runs
        reader = CompressedSegmentReader if manifest.compressed else SegmentReader
        folder = manifest.segment_folder(cache)
        self._readers = [reader(run.segment, folder, self.dtype.itemsize) for run in runs]
        self._token_bounds = [0, *accumulate(run.tokens for run in runs)]
        self._document_bounds = [0, *accumulate(run.documents for run in runs)]
        # What to add to a token's position in the cache to get its position in the segment.
        self._shifts = [run.token_start - self._token_bounds[k] for k, run in enumerate(runs)]
        self.tokens, self.documents = self._token_bounds[-1], self._document_bounds[-1]
        self.has_mask = any(run.segment.has_mask for run in runs)
        close_segments()  # a damaged file may have been replaced since it was opened
        weakref.finalize(self, close_segments)

    def raw_ids(self, start: int, count: int) -> bytes:
        run = bisect_right(self._token_bounds, start) - 1
        if count and start + count <= self._token_bounds[run + 1]:
            return self._readers[run].ids(start + self._shifts[run], count)
        return b"".join(
            self._readers[run].ids(low + self._shifts[run], high - low)
            for run, low, high in _overlaps(self._token_bounds, start, start + count)
        )

    def ids(self, start: int, stop: int) -> Integers:
        ids = np.empty(stop - start, self.dtype)
        for done in range(0, len(ids), _TOKENS_AT_ONCE):
            count = min(_TOKENS_AT_ONCE, len(ids) - done)
            ids[done : done + count] = np.frombuffer(self.raw_ids(start + done, count), self.dtype)
        return ids

    def document_start(self, document: int) -> int:
        """The position of a document's first token. One past the last document, the end."""
        if document == 0:
            return 0
        run = bisect_right(self._document_bounds, document - 1) - 1
        within = document - 1 - self._document_bounds[run] + self._runs[run].document_start
        return self._readers[run].end(within) - self._shifts[run]

    def document_span(self, document: int) -> tuple[int, int]:
        """Where a document begins and ends, mostly with one read."""
        run = bisect_right(self._document_bounds, document) - 1
        within = document - self._document_bounds[run]
        if not within:
            return self.document_start(document), self.document_start(document + 1)
        start, stop = self._readers[run].span(within + self._runs[run].document_start)
        return start - self._shifts[run], stop - self._shifts[run]

    def document_at(self, token: int) -> int:
        return bisect_right(range(self.documents), token, key=self.document_start) - 1

    def mask(self, start: int, stop: int) -> NDArray[np.bool_]:
        """Which of these tokens are learned."""
        found = [
            self._readers[run].mask(low + self._shifts[run], high - low)
            for run, low, high in _overlaps(self._token_bounds, start, stop)
        ]
        return found[0] if len(found) == 1 else np.concatenate([np.empty(0, bool), *found])

    def gaps(self, start: int, stop: int) -> Int64s:
        """How many records of its piece were left out before each of these documents."""
        found = [np.empty(0, OFFSET)]
        for run, low, high in self._in_segments(start, stop):
            found.append(self._readers[run].gaps(low, high))
        return np.concatenate(found)

    def document_ends(self, start: int, stop: int) -> Int64s:
        """Where the documents from `start` up to `stop` end."""
        found = [np.empty(0, OFFSET)]
        for run, low, high in self._in_segments(start, stop):
            found.append(self._readers[run].ends(low, high) - self._shifts[run])
        return np.concatenate(found)

    def document_bounds(self, start: int, stop: int) -> Int64s:
        """Where the document `start` begins, and where each up to `stop` ends."""
        if start:
            return self.document_ends(start - 1, stop)
        return np.insert(self.document_ends(0, stop), 0, 0)

    def document_starts_within(self, start: int, stop: int) -> Int64s:
        """The positions after `start` and before `stop` where a document begins; some twice."""
        found = [np.empty(0, OFFSET)]
        for run, low, high in _overlaps(self._token_bounds, start, stop - 1):
            shift = self._shifts[run]
            found.append(self._readers[run].ends_between(low + shift, high + shift) - shift)
            # A document may also end in a later run, with none of its tokens there.
            following = self._document_bounds[run + 1]
            if high == self._token_bounds[run + 1] and following < self.documents:
                end = self.document_ends(following, following + 1)
                found.append(end[end == high])
        return np.concatenate(found)

    def _in_segments(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Each run that ends some of these documents, with their numbers in its segment."""
        for run, low, high in _overlaps(self._document_bounds, start, stop):
            shift = self._runs[run].document_start - self._document_bounds[run]
            yield run, low + shift, high + shift


def _overlaps(bounds: list[int], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Each run that holds some of `start` up to `stop`, with the part that it holds."""
    while start < stop:
        run = bisect_right(bounds, start) - 1
        end = min(stop, bounds[run + 1])
        yield run, start, end
        start = end


class Tokens:
    """The ids of all documents end to end. A slice is a numpy array; only that part is read.

    >>> mmbpe.encode(texts=["Hello world", "hello world"], tokenizer=gpt2).tokens[2:5]
    array([50256, 31373,   995], dtype=uint16)
    """

    def __init__(self, runs: RunReader) -> None:
        self._runs = runs

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._runs.dtype

    def __len__(self) -> int:
        return self._runs.tokens

    @overload
    def __getitem__(self, index: SupportsIndex) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> Integers: ...
    def __getitem__(self, index: SupportsIndex | slice) -> int | Integers:
        if not isinstance(index, slice):
            position = position_in(len(self), index, "token")
            return int.from_bytes(self._runs.raw_ids(position, 1), "little")
        wanted = range(len(self))[index]
        if wanted.step == 1:
            return self._runs.ids(wanted.start, wanted.start + len(wanted))
        ids = np.empty(len(wanted), self.dtype)
        at_once = max(_TOKENS_AT_ONCE // abs(wanted.step), 1)
        for done in range(0, len(wanted), at_once):
            part = wanted[done : done + at_once]
            low, high = sorted((part[0], part[-1]))
            ids[done : done + at_once] = self._runs.ids(low, high + 1)[:: wanted.step]
        return ids

    def __iter__(self) -> Iterator[int]:
        for start in range(0, len(self), _TOKENS_AT_ONCE):
            yield from self[start : start + _TOKENS_AT_ONCE].tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Integers:
        if copy is False:
            raise ValueError("the ids lie on disk, so an array of them is a copy")
        return np.asarray(self[:], dtype)

    def __repr__(self) -> str:
        return f"<{len(self):,} token ids, {self.dtype.name}>"
