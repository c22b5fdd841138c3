"""Rows of whole documents. Saved states rely on this order, as on that of `schedule.py`.

A cache's documents are divided into windows, each of short stripes from all over the cache. An
epoch takes the windows in a new order and packs each anew, so only one is ever in memory. A window
gives the same number of rows in every epoch, so a row is found from its number with no replay.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from mmbpe.cache.read.token_cache import TokenCache, runs_of
from mmbpe.cache.row_counts import CountingPass, RowCounts
from mmbpe.errors import Error
from mmbpe.kernels.packing import pack
from mmbpe.loader.rows import NO_LOSS, DataSplit, Rows, Sample, have_targets
from mmbpe.loader.shuffle import random_keys, shuffled
from mmbpe.runtime.arrays import Int32s, Int64s, Integers, bounds_of, view
from mmbpe.runtime.integrity import checksum

_WINDOW_DOCUMENTS = 1 << 14
_WINDOW_ROWS = 512  # a window's last row is half empty, so tiny documents get larger windows
_LARGEST_WINDOW = 1 << 20
_STRIPE_DOCUMENTS = 32
_DOCUMENTS_COUNTED_AT_ONCE = 1 << 19
_SPARE = 512  # one token in so many is left empty, so that most packings fit the rows
_ATTEMPTS = 8
_ROWS_SHUFFLED_AT_ONCE = 1024  # one long document may fill millions

_Parts: TypeAlias = tuple[int, list[tuple[int, int]]]  # a cache's number, and what `parts_of` gives


class PackedRows(Rows):
    def __init__(
        self,
        caches: Sequence[TokenCache],
        names: Sequence[str],
        block_size: int,
        split: DataSplit,
        seed: int | None,
        require_targets: Sequence[bool],
    ) -> None:
        super().__init__(caches, block_size, split)
        self._packers = [
            _Packer(cache, name, block_size, split, seed, required)
            for cache, name, required in zip(caches, names, require_targets, strict=True)
        ]
        self.skips = [packer.skips for packer in self._packers]
        self.sizes = [packer.rows for packer in self._packers]
        self.cut_documents = sum(packer.cut_documents for packer in self._packers)

    def read(self, samples: list[Sample], count: int, boundaries: bool) -> tuple[Integers, ...]:
        return self._filled([*map(self._parts, samples)], count, boundaries)

    def reader(self, sample: Sample, boundaries: bool) -> Callable[[], tuple[Integers, ...]]:
        """The parts are found in order, since only the latest window is kept."""
        return partial(self._filled, [self._parts(sample)], 1, boundaries)

    def _parts(self, sample: Sample) -> _Parts:
        return sample[0], self._packers[sample[0]].parts_of(sample[1])

    def _filled(self, rows: list[_Parts], count: int, boundaries: bool) -> tuple[Integers, ...]:
        size, (inputs, targets) = self._block_size, self._padding(count)
        starts: list[Sequence[int] | Int64s] = []
        for row_inputs, row_targets, (cache, parts) in zip(inputs, targets, rows, strict=False):
            runs, used, ends = self._runs[cache], 0, []
            for document, part in parts:
                first, end = runs.document_span(document)
                start = first + (part if part >= 0 else (end - first) // size) * size
                stop = min(start + size + 1, end)  # a cut loses no target
                ids = np.frombuffer(runs.raw_ids(start, stop - start), runs.dtype)
                row_inputs[used : used + len(ids)] = ids[:size]
                learned = row_targets[used : used + len(ids) - 1]
                learned[:] = ids[1:]
                if runs.has_mask:
                    learned[~runs.mask(start + 1, stop)] = NO_LOSS
                used += len(ids)
                ends.append(used)
            starts.append([end for end in ends if end < size])
        return (inputs, targets, *self._layout(count, starts)) if boundaries else (inputs, targets)

    def documents(self, sample: Sample) -> list[int]:
        return [document for document, _ in self._parts(sample)[1]]

    def _too_short(self, number: int) -> Error:
        return Error(
            f"{self._caches[number].path} has no token for the {self._split.name} split. "
            "Leave it out, or change val_fraction."
        )


class SkippedRows:
    """Renumbers rows so that some are passed over."""

    def __init__(self, numbers: Int64s | None = None) -> None:
        numbers = np.empty(0, np.int64) if numbers is None else numbers
        self._kept_before = numbers - np.arange(len(numbers))

    def __len__(self) -> int:
        return len(self._kept_before)

    def one_among_all(self, kept: int) -> int:
        return kept + int(self._kept_before.searchsorted(kept, "right")) if self else kept


class _Window(NamedTuple):
    """Documents go by their slots in the window. Each fills `length // block_size` whole rows, and
    what is left of it is packed. The whole rows are numbered first."""

    long_slots: Int32s
    whole_bounds: Int64s  # by long slot
    skipped: SkippedRows  # of the whole rows
    packed_slots: Int32s
    packed_bounds: Int32s  # by packed row


class _Packer:
    """The rows of one cache."""

    def __init__(
        self,
        cache: TokenCache,
        name: str,
        block_size: int,
        split: DataSplit,
        seed: int | None,
        require_targets: bool,
    ) -> None:
        self._cache, self._block_size, self._seed = cache, block_size, seed
        self._require_targets = require_targets
        self._key = int(checksum(name.encode()), 16)
        self._documents = split.documents(cache)
        count, tokens = len(self._documents), len(split.tokens(cache))
        wanted = max(_WINDOW_DOCUMENTS, _WINDOW_ROWS * block_size * count // max(tokens, 1))
        self._windows = max(-(-count // min(wanted, _LARGEST_WINDOW)), 1)
        is_striped = self._windows > 1 and seed is not None
        self._stripe = _STRIPE_DOCUMENTS if is_striped else max(-(-count // self._windows), 1)
        self._stripes = max(-(-count // (self._stripe * self._windows)), 1)  # in a window

        # The seed's value decides no window's documents, and so none of its counts.
        part = [self._documents.start, self._documents.stop, self._stripe, self._stripes]
        work = CountingPass(
            "the packed rows",
            {"part": part, "block_size": block_size, "targets": require_targets, "spare": _SPARE},
            documents=count,
            mask_tokens=tokens * (require_targets and runs_of(cache).has_mask),
            windows=self._windows,
            numbers=3,
            detail_bytes=0,
        )
        sizes, cut, skips = RowCounts(cache, work, self._counted).numbers.T
        self._sizes, self.rows = sizes.copy(), int(sizes.sum())
        self.cut_documents, self.skips = int(cut.sum()), bool(skips.any())
        # The latest of each, beside what it is for.
        self._epoch: tuple[int, Int64s, Int64s] | None = None
        self._window: tuple[tuple[int, int], _Window] | None = None
        self._page: tuple[tuple[int, int, int], Int64s] | None = None

    def parts_of(self, row: int) -> list[tuple[int, int]]:
        """Each document in a row, and which of its whole rows that is, or -1 for what is left."""
        epoch, row = divmod(row, self.rows)
        epoch *= self._seed is not None
        windows, bounds = self._order_in(epoch)
        turn = int(bounds.searchsorted(row, "right")) - 1
        number, row = int(windows[turn]), row - int(bounds[turn])
        if (latest := self._window) is None or latest[0] != (epoch, number):
            latest = self._window = (epoch, number), self._packed(epoch, number)
        window = latest[1]
        if self._seed is not None:
            row = self._shuffled(row, epoch, number)
        if (packed := row - int(window.whole_bounds[-1]) + len(window.skipped)) >= 0:
            first, stop = window.packed_bounds[packed : packed + 2]
            parts = [(slot, -1) for slot in window.packed_slots[first:stop].tolist()]
        else:
            row = window.skipped.one_among_all(row)
            long = window.whole_bounds.searchsorted(row, "right") - 1
            parts = [(int(window.long_slots[long]), row - int(window.whole_bounds[long]))]
        stripe, first = self._stripe, self._documents.start + number * self._stripe
        return [
            (first + slot // stripe * stripe * self._windows + slot % stripe, part)
            for slot, part in parts
        ]

    def _order_in(self, epoch: int) -> tuple[Int64s, Int64s]:
        """The windows in an epoch's order, and the bounds of their rows."""
        if (latest := self._epoch) is None or latest[0] != epoch:
            windows = np.arange(self._windows)
            if self._seed is not None:
                windows = random_keys(self._windows, self._seed, self._key, epoch).argsort(
                    kind="stable"
                )
            latest = self._epoch = epoch, windows, bounds_of(self._sizes[windows], np.int64)
        return latest[1:]

    def _shuffled(self, row: int, epoch: int, number: int) -> int:
        page, within = divmod(row, _ROWS_SHUFFLED_AT_ONCE)
        if (latest := self._page) is None or latest[0] != (epoch, number, page):
            rows, first = int(self._sizes[number]), row - within
            places = np.arange(first, min(first + _ROWS_SHUFFLED_AT_ONCE, rows))
            seed = int(random_keys(1, self._seed or 0, self._key, epoch, number)[0])
            latest = self._page = (epoch, number, page), shuffled(places, rows, seed, 0)
        return int(latest[1][within])

    def _packed(self, epoch: int, number: int) -> _Window:
        whole, skipped, rests = self._cut(*self._spans(number, number + 1)[0])
        long_slots, slots = np.flatnonzero(whole), np.flatnonzero(rests)
        rows = int(self._sizes[number] - whole.sum()) + len(skipped)
        keys = (self._seed or 0, self._key, epoch, number)
        order, bounds = _packed_into(rows, rests[slots], self._block_size, keys)
        if self._seed is None:
            order, bounds = _by_first_document(order, bounds)
        whole_bounds = bounds_of(whole[long_slots], np.int64)
        return _Window(
            long_slots.astype(np.int32),
            whole_bounds,
            skipped,
            slots[order].astype(np.int32),
            bounds.astype(np.int32),
        )

    def _cut(self, starts: Int64s, lengths: Int64s) -> tuple[Int64s, SkippedRows, Int64s]:
        """By slot, the whole rows; those of them with no target; and by slot, what is packed."""
        runs, size, skipped = runs_of(self._cache), self._block_size, SkippedRows()
        whole, rests = np.divmod(lengths, size)
        if not self._require_targets:
            return whole, skipped, rests
        rests[rests == 1] = 0  # a part's first token is no target of that part
        if runs.has_mask or size == 1:
            ends, slots = starts + lengths, np.flatnonzero(rests)
            rests[slots] *= have_targets(runs, ends[slots] - rests[slots] + 1, ends[slots])
            firsts = (starts + 1 - (whole.cumsum() - whole) * size).repeat(whole)
            firsts += np.arange(len(firsts)) * size
            stops = np.minimum(firsts + size, ends.repeat(whole))
            skipped = SkippedRows(np.flatnonzero(~have_targets(runs, firsts, stops)))
        return whole, skipped, rests

    def _counted(self, window: int) -> Iterator[tuple[tuple[int, int, bool], bytes]]:
        """From this window on: its rows, its cut documents, and whether it leaves anything out."""
        size = self._block_size
        at_once = max(_DOCUMENTS_COUNTED_AT_ONCE // (self._stripe * self._stripes), 1)
        for first in range(window, self._windows, at_once):
            for starts, lengths in self._spans(first, min(first + at_once, self._windows)):
                whole, skipped, rests = self._cut(starts, lengths)
                rows = int(whole.sum()) - len(skipped)
                skips = bool(rows * size + rests.sum() < lengths.sum())
                rows += _rows_for(rests[rests > 0], size)
                yield (rows, int(np.count_nonzero(lengths > size)), skips), b""

    def _spans(self, first: int, stop: int) -> Int64s:
        """By window from `first` up to `stop`: its slots' starts, and their lengths. A slot with
        no document has a length of 0."""
        runs, width = runs_of(self._cache), (stop - first) * self._stripe
        reads = self._stripes
        if stop - first == self._windows:  # the stripes follow each other
            reads, width = 1, width * self._stripes
        spans = np.zeros((2, reads, width), np.int64)

        def fill(stripe: int) -> None:
            starts, lengths = spans[0, stripe], spans[1, stripe]
            start = (stripe * self._windows + first) * self._stripe
            if documents := self._documents[start : start + width]:
                bounds = runs.document_bounds(documents.start, documents.stop)
                starts[: len(documents)] = bounds[:-1]
                lengths[: len(documents)] = bounds[1:] - bounds[:-1]

        deque(runs.map(fill, range(reads)), maxlen=0)
        by_window = spans.reshape(2, self._stripes, stop - first, self._stripe)
        return by_window.transpose(2, 0, 1, 3).reshape(stop - first, 2, -1)


def _rows_for(lengths: Int64s, capacity: int) -> int:
    """As many as the packing of key 0 takes, which every epoch can fall back on."""
    least = -(-int(lengths.sum()) * _SPARE // ((_SPARE - 1) * capacity))
    return max(len(pack(lengths.astype(np.int32), capacity, 0)[1]), min(least, len(lengths)))


def _packed_into(
    rows: int, lengths: Int64s, capacity: int, keys: Sequence[int]
) -> tuple[Int64s, Int64s]:
    """The places in `lengths` row after row, and the bounds of exactly `rows` rows."""
    for key in [*(random_keys(_ATTEMPTS, *keys, 0) >> 32).tolist(), 0]:
        taken, ends = (
            view(part, np.int32) for part in pack(lengths.astype(np.int32), capacity, key)
        )
        if len(ends) <= rows:
            break
    random = random_keys(len(lengths), *keys, 1).argsort(kind="stable")
    order = np.empty(len(lengths), np.int64)  # equal lengths take their turns at random
    order[taken.argsort(kind="stable")] = random[lengths[random].argsort(kind="stable")]
    is_bound = np.zeros(len(lengths) + 1, bool)
    is_bound[0] = is_bound[ends] = True
    is_bound[random[~is_bound[random]][: rows - len(ends)]] = True  # spare rows halve others
    return order, np.flatnonzero(is_bound)


def _by_first_document(order: Int64s, bounds: Int64s) -> tuple[Int64s, Int64s]:
    """The same rows, as near to the order of the cache as they can be."""
    if not len(order):
        return order, bounds
    firsts, sizes = np.minimum.reduceat(order, bounds[:-1]), np.diff(bounds)
    in_order = order[np.lexsort((order, firsts.repeat(sizes)))]
    return in_order, bounds_of(sizes[firsts.argsort()], np.int64)
