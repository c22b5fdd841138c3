"""Random access to the ids of a segment, and of caches as one sequence over their runs."""

import operator
import struct
import weakref
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, SupportsIndex, overload

import numpy as np
from numpy.typing import NDArray

from mmbpe.cache.layout import FORMAT
from mmbpe.cache.manifest import Manifest
from mmbpe.cache.read.stored_file import close_segments, stored_file
from mmbpe.cache.segment import BLOCK_TOKENS, OFFSET, Segment
from mmbpe.corpus.sources.remote.addresses import is_remote
from mmbpe.kernels.checked_reads import CHECKED_BYTES, Read
from mmbpe.kernels.run_ids import RunIds
from mmbpe.runtime.arrays import Int64s, Integers
from mmbpe.runtime.threads import MOST_THREADS, Item, Result, map_in_threads

_ENDS_IN_A_PAGE = CHECKED_BYTES // OFFSET.itemsize
_BULK_READS_AT_ONCE = 4
_TOKENS_AT_ONCE = 1 << 20
_MOST_READERS = 1 << 13


class SegmentReader:
    def __init__(self, segment: Segment, folder: Path, id_size: int) -> None:
        self._segment, self._id_size = segment, id_size
        self._file = stored_file(segment.path_in(folder))
        self._read = self._file.checked(segment.size, segment.checks)
        self._ends_at, self.id_bytes = segment.ends_at, self._read

    def ends(self, start: int, stop: int) -> Int64s:
        """Where the documents from `start` up to `stop` end."""
        data = self._read(self._ends_at + start * OFFSET.itemsize, (stop - start) * OFFSET.itemsize)
        return np.frombuffer(data, OFFSET)

    def span(self, document: int) -> tuple[int, int]:
        """Where a document other than the first begins and ends."""
        position = self._ends_at + (document - 1) * OFFSET.itemsize
        return struct.unpack("<2q", self._read(position, 2 * OFFSET.itemsize))

    def gaps(self, start: int, stop: int) -> Int64s:
        """How many records of its piece were left out before each of these documents."""
        if not self._segment.has_gaps:
            return np.zeros(stop - start, OFFSET)
        position = self._segment.gaps_at + start * OFFSET.itemsize
        return np.frombuffer(self._read(position, (stop - start) * OFFSET.itemsize), OFFSET)

    def mask(self, start: int, count: int) -> NDArray[np.bool_]:
        """Which of these tokens are learned. With no mask, all are."""
        if not self._segment.has_mask or not count:
            return np.ones(count, bool)
        first, skipped = divmod(start, 8)
        data = self._read(self._segment.mask_at + first, (skipped + count + 7) // 8)
        bits = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")
        return bits[skipped : skipped + count].view(bool)

    def ends_between(self, low: int, high: int) -> Int64s:
        """The document ends `end` with `low < end <= high`."""
        stop, ends = self._page_of_ends(low)
        found, count = [ends], _ENDS_IN_A_PAGE
        while stop < self._segment.documents and not (len(ends) and ends[-1] > high):
            found.append(ends := self.ends(stop, min(stop + count, self._segment.documents)))
            stop, count = stop + count, 2 * count
        ends = np.concatenate(found)
        return ends[slice(*ends.searchsorted((low, high), "right"))]

    def _page_of_ends(self, token: int) -> tuple[int, Int64s]:
        """Some ends, before which none is past `token`, and the number of the document after them.

        Each guess takes the documents to be equally long, so it needs few reads: a remote one is
        slow. Where that leads nowhere, every second is a halving.
        """
        segment, ends = self._segment, np.empty(0, OFFSET)
        skew = (segment.ends_at - segment.checks_at - segment.checks_size) // OFFSET.itemsize
        low, high, low_token, high_token, turn = 0, segment.documents, 0, segment.tokens + 1, 0
        while low < high:
            share = (token - low_token) / (high_token - low_token)
            guess = low + int((high - low) * (0.5 if turn > 2 and turn % 2 else share))
            guess, turn = min(guess, high - 1), turn + 1
            start = guess - (guess + skew) % _ENDS_IN_A_PAGE  # as the checked blocks lie
            start, stop = max(start, low), min(start + _ENDS_IN_A_PAGE, high)
            page = self.ends(start, stop)
            if page[-1] <= token:
                low, low_token = stop, int(page[-1])
            elif page[0] > token:
                high, high_token, ends = start, int(page[0]), page
            else:
                return stop, page
        return high + len(ends), ends


class CompressedSegmentReader(SegmentReader):
    def __init__(self, segment: Segment, folder: Path, id_size: int) -> None:
        super().__init__(segment, folder, id_size)
        self.id_bytes = self._decompressed

    def _decompressed(self, position: int, size: int) -> bytes:
        block_bytes = BLOCK_TOKENS * self._id_size
        first, skipped = divmod(position, block_bytes)
        blocks = range(first, (position + size - 1) // block_bytes + 1)
        data = b"".join([_recent_block(self, block) for block in blocks])
        return data[skipped : skipped + size]

    def block(self, number: int) -> bytes:
        import zstandard

        blocks = -(-self._segment.tokens // BLOCK_TOKENS)
        bounds_at = self._segment.mask_at - (blocks + 1 - number) * OFFSET.itemsize
        start, stop = struct.unpack("<2q", self._read(bounds_at, 2 * OFFSET.itemsize))
        size = min(BLOCK_TOKENS, self._segment.tokens - number * BLOCK_TOKENS) * self._id_size
        try:
            if 0 <= start < stop <= self._ends_at:
                frame = self._read(start, stop - start)
                if zstandard.frame_content_size(frame) == size:
                    return zstandard.decompress(frame)
        except zstandard.ZstdError:
            pass
        raise FORMAT.damaged(self._file.path, f"block {number} does not decompress")


# Short documents read in order lie in the same block.
_recent_block = lru_cache(16)(CompressedSegmentReader.block)


def position_in(length: int, index: SupportsIndex, noun: str) -> int:
    """`index` counted from the start, as a list would take it."""
    position = operator.index(index)
    if not -length <= position < length:
        raise IndexError(f"there is no {noun} {position} among {length:,}")
    return position % length


class IdReader(ABC):
    """The documents of a cache or of a view, end to end. Nothing above it knows which."""

    dtype: np.dtype[Any]
    tokens: int
    documents: int
    has_mask: bool
    raw_ids: Read  # takes a position and a count. It is no method, so that a kernel's can be it.
    is_remote = False

    @abstractmethod
    def mask(self, start: int, stop: int) -> NDArray[np.bool_]:
        """Which of these tokens are learned."""

    @abstractmethod
    def document_span(self, document: int) -> tuple[int, int]:
        """Where a document begins and ends."""

    @abstractmethod
    def document_at(self, token: int) -> int: ...

    @abstractmethod
    def document_ends(self, start: int, stop: int) -> Int64s:
        """Where the documents from `start` up to `stop` end."""

    @abstractmethod
    def document_starts_within(self, start: int, stop: int) -> Int64s:
        """The positions after `start` and before `stop` where a document begins; some twice."""

    def map(
        self, read: Callable[[Item], Result], items: Iterable[Item], *, bulk: bool = False
    ) -> Iterator[Result]:
        """As `map`, but remote reads go many at a time, or a few if each takes megabytes."""
        threads = _BULK_READS_AT_ONCE if bulk else MOST_THREADS
        return map_in_threads(read, items, threads) if self.is_remote else map(read, items)

    def ids(self, start: int, stop: int) -> Integers:
        ids = np.empty(stop - start, self.dtype)
        for done in range(0, len(ids), _TOKENS_AT_ONCE):
            count = min(_TOKENS_AT_ONCE, len(ids) - done)
            ids[done : done + count] = np.frombuffer(self.raw_ids(start + done, count), self.dtype)
        return ids

    def document_start(self, document: int) -> int:
        """The position of a document's first token. One past the last document, the end."""
        if 0 < document < self.documents:
            return int(self.document_ends(document - 1, document)[0])
        return document and self.tokens

    def document_bounds(self, start: int, stop: int) -> Int64s:
        """Where the document `start` begins, and where each up to `stop` ends."""
        if start:
            return self.document_ends(start - 1, stop)
        return np.insert(self.document_ends(0, stop), 0, 0)


class _SegmentReaders(dict[int, SegmentReader]):
    """By run. Each is made when it is needed, and only some thousands are kept."""

    def __init__(self, caches: Sequence[tuple[Path, Manifest]]) -> None:
        self._caches = [(manifest.segment_folder(cache), manifest) for cache, manifest in caches]
        self._run_bounds = [0, *accumulate(len(manifest.runs) for _, manifest in caches)]

    def __missing__(self, run: int) -> SegmentReader:
        cache = bisect_right(self._run_bounds, run) - 1
        folder, manifest = self._caches[cache]
        kind = CompressedSegmentReader if manifest.compressed else SegmentReader
        segment = manifest.runs[run - self._run_bounds[cache]].segment
        if len(self) >= _MOST_READERS:
            self.clear()
        reader = self[run] = kind(segment, folder, manifest.dtype.itemsize)
        return reader


class RunReader(IdReader):
    """Turns positions in some caches, laid end to end, into positions in their segments."""

    def __init__(self, caches: Sequence[tuple[Path, Manifest]]) -> None:
        self.dtype = caches[0][1].dtype
        self._runs = runs = [run for _, manifest in caches for run in manifest.runs]
        self._readers = _SegmentReaders(caches)
        self._token_bounds = [0, *accumulate(run.tokens for run in runs)]
        self._document_bounds = [0, *accumulate(run.documents for run in runs)]
        # What to add to a token's position in the cache to get its position in the segment.
        self._shifts = [run.token_start - self._token_bounds[k] for k, run in enumerate(runs)]
        self.tokens, self.documents = self._token_bounds[-1], self._document_bounds[-1]
        self.has_mask = any(run.segment.has_mask for run in runs)
        bounds, shifts = (np.array(each, np.int64) for each in (self._token_bounds, self._shifts))
        self.raw_ids = RunIds(bounds, shifts, self._readers, self.dtype.itemsize).read
        self.is_remote = is_remote(caches[0][0])
        close_segments()  # a damaged file may have been replaced since it was opened
        weakref.finalize(self, close_segments)

    def document_span(self, document: int) -> tuple[int, int]:
        run = bisect_right(self._document_bounds, document) - 1
        within = document - self._document_bounds[run]
        if not within:
            return self.document_start(document), self.document_start(document + 1)
        start, stop = self._readers[run].span(within + self._runs[run].document_start)
        return start - self._shifts[run], stop - self._shifts[run]

    def document_at(self, token: int) -> int:
        """Only the token's own segment is searched."""
        run = bisect_right(self._token_bounds, token, hi=len(self._runs)) - 1
        low, high = self._document_bounds[run : run + 2]
        starting = range(low + 1, min(high + 1, self.documents))
        return min(low + bisect_right(starting, token, key=self.document_start), self.documents - 1)

    def mask(self, start: int, stop: int) -> NDArray[np.bool_]:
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
        found = [np.empty(0, OFFSET)]
        for run, low, high in self._in_segments(start, stop):
            found.append(self._readers[run].ends(low, high) - self._shifts[run])
        return np.concatenate(found)

    def document_starts_within(self, start: int, stop: int) -> Int64s:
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

    def __init__(self, runs: IdReader) -> None:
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
