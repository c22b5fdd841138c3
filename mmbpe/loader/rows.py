"""How caches are cut into rows, and the plain way to do it: blocks that run across documents.

Rows with nothing to learn can be left out, since a batch of them has a mean loss of NaN.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mmbpe.cache.read.token_cache import TokenCache, as_cache, runs_of
from mmbpe.cache.read.tokens import IdReader, position_in
from mmbpe.cache.row_counts import CountingPass, RowCounts
from mmbpe.corpus.sources.remote.client import outlasting_outages
from mmbpe.errors import Error, require_at_least
from mmbpe.keywords import keywords_checked
from mmbpe.runtime.arrays import Int64s, Integers, bounds_of
from mmbpe.runtime.files import StrPath
from mmbpe.runtime.sizes import counted

NO_LOSS = -100  # the target that PyTorch's cross entropy ignores

_TOKENS_AT_ONCE = 1 << 22
_LARGEST_GAP_READ = 1 << 15
_WINDOW_BLOCKS = 1 << 12
# A cache's number, and the address of a row in it.
Sample: TypeAlias = tuple[int, int]


def have_targets(runs: IdReader, starts: Int64s, stops: Int64s) -> NDArray[np.bool_]:
    """Whether each stretch of tokens holds one that is learned. They ascend and do not overlap."""
    found = stops > starts
    if not runs.has_mask or not len(starts):
        return found
    is_far = starts[1:] - stops[:-1] > _LARGEST_GAP_READ
    breaks = np.flatnonzero(is_far | (np.diff(starts // _TOKENS_AT_ONCE) > 0)) + 1

    def learned(group: tuple[int, int]) -> NDArray[np.bool_]:
        low, high = group
        mask = np.append(runs.mask(int(starts[low]), int(stops[high - 1])), False)
        edges = np.column_stack([starts[low:high], stops[low:high]]).ravel() - starts[low]
        return np.logical_or.reduceat(mask, edges)[::2]

    groups = pairwise([0, *breaks.tolist(), len(starts)])
    is_bulk = int((stops - starts).sum()) > (len(breaks) + 1) * _LARGEST_GAP_READ * 8
    found &= np.concatenate([*runs.map(learned, groups, bulk=is_bulk)])
    return found


class KeptBlocks:
    """Numbers the blocks that have a target, of `count` blocks from the token `first` on.

    Memory holds how many each window keeps. Which ones is a bit for each block, read as needed.
    """

    def __init__(
        self, cache: TokenCache, first: int, count: int, size: int, require_targets: bool
    ) -> None:
        self._cache, self._first, self._count, self._size = cache, first, count, size
        self.kept = count
        if require_targets and count and runs_of(cache).has_mask:
            work = CountingPass(
                "the blocks with a target",
                {"first": first, "blocks": count, "block_size": size},
                documents=0,
                mask_tokens=count * size,
                windows=-(-count // _WINDOW_BLOCKS),
                numbers=1,
                detail_bytes=_WINDOW_BLOCKS // 8,
            )
            self._counts = RowCounts(cache, work, self._counted)
            self._bounds = bounds_of(self._counts.numbers[:, 0], np.int64)
            self.kept = int(self._bounds[-1])
        self.skips = self.kept < count

    def among_all(self, kept: Int64s) -> Int64s:
        windows = self._bounds.searchsorted(kept, "right") - 1
        places, order = kept - self._bounds[windows], windows.argsort()
        for some in np.split(order, np.flatnonzero(np.diff(windows[order])) + 1):
            if len(some):
                places[some] = self._kept_in(int(windows[some[0]]))[places[some]]
        return windows * _WINDOW_BLOCKS + places

    def one_among_all(self, kept: int) -> int:
        if not self.skips:
            return kept
        window = int(self._bounds.searchsorted(kept, "right")) - 1
        return window * _WINDOW_BLOCKS + int(self._kept_in(window)[kept - self._bounds[window]])

    def _kept_in(self, window: int) -> Int64s:
        if self._counts.numbers[window, 0] == _WINDOW_BLOCKS:
            return np.arange(_WINDOW_BLOCKS)
        bits = np.frombuffer(self._counts.detail(window, self._counted), np.uint8)
        return np.unpackbits(bits).view(bool).nonzero()[0]

    def _counted(self, window: int) -> Iterator[tuple[tuple[int], bytes]]:
        for done in range(window * _WINDOW_BLOCKS, self._count, _WINDOW_BLOCKS):
            blocks = np.arange(done, min(done + _WINDOW_BLOCKS, self._count))
            starts = self._first + 1 + blocks * self._size
            kept = have_targets(runs_of(self._cache), starts, starts + self._size)
            yield (int(kept.sum()),), np.packbits(kept).tobytes().ljust(_WINDOW_BLOCKS // 8, b"\0")


def learn_only_last(targets: Integers) -> NDArray[np.bool_]:
    """By row. A model that shifts its labels drops the last target, so such a row is given to it
    from one token later."""
    return np.asarray((targets != NO_LOSS).argmax(-1) == max(targets.shape[-1] - 1, 1))


def blocks_in(tokens: int, block_size: int) -> int:
    """A block's last target is the next block's first input, so one token is never an input."""
    return max(tokens - 1, 0) // block_size


class DataSplit(NamedTuple):
    name: str  # "train" or "val"
    val_fraction: float

    def documents(self, cache: TokenCache) -> range:
        """Validation takes the last documents of a cache: at least one, and never all."""
        held_out = math.ceil(round(len(cache) * self.val_fraction, 6))
        boundary = len(cache) - min(held_out, max(len(cache) - 1, 0))
        return range(boundary) if self.name == "train" else range(boundary, len(cache))

    def tokens(self, cache: TokenCache) -> range:
        documents, start_of = self.documents(cache), runs_of(cache).document_start
        return range(start_of(documents.start), start_of(documents.stop))


class Rows(ABC):
    sizes: list[int]  # by cache: its rows in an epoch
    skips: list[bool]  # by cache: whether anything is left out for having no target
    cut_documents: int | None = None

    def __init__(self, caches: Sequence[TokenCache], block_size: int, split: DataSplit) -> None:
        self._caches, self._block_size, self._split = caches, block_size, split
        self._runs = [runs_of(cache) for cache in caches]
        self.has_mask = any(runs.has_mask for runs in self._runs)
        self.is_remote = any(runs.is_remote for runs in self._runs)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker reads through the caches, which it opens anew."""
        return vars(self) | {"_runs": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _runs=[runs_of(cache) for cache in state["_caches"]])

    def addresses(self, caches: Int64s, rows: Int64s) -> Int64s:
        """What `read` finds rows by. Their numbers count on through the epochs."""
        return rows

    @abstractmethod
    def read(self, samples: list[Sample], count: int, boundaries: bool) -> tuple[Integers, ...]:
        """A batch of `count` rows. Those past the samples are padding."""

    def reader(self, sample: Sample, boundaries: bool) -> Callable[[], tuple[Integers, ...]]:
        """For one row. These are made in the order of the samples, and called in any."""
        return partial(self.read, [sample], 1, boundaries)

    @abstractmethod
    def documents(self, sample: Sample) -> list[int]:
        """Those that have a token in the row, in its order."""

    def no_rows(self, number: int) -> Error:
        if not self.skips[number]:
            return self._too_short(number)
        return Error(
            f"{self._caches[number].path} has no row with a target in the {self._split.name} "
            "split, so there is nothing to learn. Leave it out."
        )

    def _too_short(self, number: int) -> Error:
        cache, split = self._caches[number], self._split
        part = f"The {split.name} split of " if split.val_fraction else ""
        return Error(
            f"{part}{cache.path} has {counted(len(split.tokens(cache)), 'token')}, and one block "
            f"needs {self._block_size + 1:,}. Lower block_size{part and ' or change val_fraction'}."
        )

    def _padding(self, count: int) -> tuple[Int64s, Int64s]:
        shape, id_ = (count, self._block_size), self._caches[0].eos_id or 0
        return np.full(shape, id_, np.int64), np.full(shape, NO_LOSS, np.int64)

    def _layout(self, count: int, starts: list[Sequence[int] | Int64s]) -> tuple[Int64s, Integers]:
        """Each input's position in its sequence, and the sequences' bounds in the flat batch.

        `starts` has, by row, where sequences begin besides the first.
        """
        begins = np.zeros((count, self._block_size), bool)
        begins[:, 0] = True
        for row, places in zip(begins, starts, strict=False):
            row[places] = True
        bounds = np.append(np.flatnonzero(begins), begins.size)
        positions = np.arange(begins.size, dtype=np.int64) - bounds[:-1].repeat(np.diff(bounds))
        return positions.reshape(begins.shape), bounds.astype(np.int32)


class BlockRows(Rows):
    def __init__(
        self,
        caches: Sequence[TokenCache],
        block_size: int,
        split: DataSplit,
        require_targets: Sequence[bool],
    ) -> None:
        super().__init__(caches, block_size, split)
        ranges = [split.tokens(cache) for cache in caches]
        self._first_tokens = np.array([tokens.start for tokens in ranges], np.int64)
        self._blocks = [
            KeptBlocks(cache, part.start, blocks_in(len(part), block_size), block_size, required)
            for cache, part, required in zip(caches, ranges, require_targets, strict=True)
        ]
        self.sizes = [blocks.kept for blocks in self._blocks]
        self.skips = [blocks.skips for blocks in self._blocks]

    def addresses(self, caches: Int64s, rows: Int64s) -> Int64s:
        """Each block's first token."""
        blocks = rows % np.maximum(self.sizes, 1)[caches]
        for cache in np.flatnonzero(self.skips).tolist():
            blocks[caches == cache] = self._blocks[cache].among_all(blocks[caches == cache])
        return self._first_tokens[caches] + blocks * self._block_size

    def read(self, samples: list[Sample], count: int, boundaries: bool) -> tuple[Integers, ...]:
        runs, width = self._runs, self._block_size + 1
        data = b"".join([runs[cache].raw_ids(start, width) for cache, start in samples])
        rows = np.ndarray((len(samples), width), runs[0].dtype, data)
        batch: tuple[Integers, ...] = rows[:, :-1].astype(np.int64), rows[:, 1:].astype(np.int64)
        if self.has_mask:
            for targets, (cache, start) in zip(batch[1], samples, strict=True):
                targets[~runs[cache].mask(start + 1, start + width)] = NO_LOSS
        if len(samples) < count:
            padding = self._padding(count - len(samples))
            batch = tuple(map(np.concatenate, zip(batch, padding, strict=True)))
        if boundaries:
            batch += self._layout(count, [self._document_starts(sample) for sample in samples])
        return batch

    def documents(self, sample: Sample) -> list[int]:
        runs, start = self._runs[sample[0]], sample[1]
        first, last = runs.document_at(start), runs.document_at(start + self._block_size - 1)
        return list(
            map(int, first + np.flatnonzero(np.diff(runs.document_bounds(first, last + 1))))
        )

    def _document_starts(self, sample: Sample) -> Int64s:
        runs, start = self._runs[sample[0]], sample[1]
        return runs.document_starts_within(start, start + self._block_size) - start


class BlockDataset:
    """A map-style dataset for PyTorch's `DataLoader`. Tokens that fill no last block are left out.

    >>> cache = mmbpe.encode(texts=["1 2 3 4 5"], tokenizer=gpt2)
    >>> cache.tokens[:].tolist()
    [16, 362, 513, 604, 642, 50256]
    >>> dataset = mmbpe.BlockDataset(cache, block_size=2)
    >>> len(dataset), dataset[1]
    (2, (array([513, 604]), array([604, 642])))

    A target that the cache's loss mask leaves out is -100, and a block with no other target is
    left out unless `require_targets=False`. `as_dict=True` gives `input_ids` and `labels` as
    transformers expects them: not shifted, since its models do that. `storage_options` are for a
    cache that is given by its address.
    """

    @keywords_checked
    def __init__(
        self,
        cache: TokenCache | StrPath,
        block_size: int,
        *,
        as_dict: bool = False,
        require_targets: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        require_at_least(1, "block_size", block_size)
        self._cache, self._block_size = as_cache(cache, storage_options), int(block_size)
        self._as_dict, count = as_dict, blocks_in(len(self._cache.tokens), self._block_size)
        self._blocks = KeptBlocks(self._cache, 0, count, self._block_size, require_targets)

    def __len__(self) -> int:
        return self._blocks.kept

    def __getitem__(self, index: SupportsIndex) -> Any:
        if not runs_of(self._cache).is_remote:
            return self._item(index)
        with outlasting_outages():
            return self._item(index)

    def __getitems__(self, indices: Sequence[SupportsIndex]) -> list[Any]:
        """A `DataLoader` asks for a batch through this, so remote blocks are fetched together."""
        return [*runs_of(self._cache).map(self.__getitem__, indices)]

    def _item(self, index: SupportsIndex) -> Any:
        block = self._blocks.one_among_all(position_in(len(self), index, "block"))
        start = block * self._block_size
        runs = runs_of(self._cache)
        learned = ids = np.frombuffer(runs.raw_ids(start, self._block_size + 1), runs.dtype)
        if runs.has_mask:
            learned = np.where(runs.mask(start, start + len(ids)), ids, np.int64(NO_LOSS))
        if self._as_dict:
            part = slice(1, None) if runs.has_mask and learn_only_last(learned[1:]) else slice(-1)
            ids, learned = ids[part].astype(np.int64), learned[part].astype(np.int64)
            return {"input_ids": ids, "labels": learned}
        return ids[:-1].astype(np.int64), learned[1:].astype(np.int64)
