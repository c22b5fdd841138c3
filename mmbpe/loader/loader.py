"""Batches for a training loop, in an order that can be resumed and shared among ranks."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mmbpe.cache.read.token_cache import runs_of
from mmbpe.errors import Error, UsageError, require_at_least
from mmbpe.loader.mixture import Caches, DataSplit, Mixture, check_shards
from mmbpe.loader.order import ORDER_VERSION
from mmbpe.runtime.arrays import Int64s, Integers
from mmbpe.runtime.integrity import Json, json_checksum

_SAMPLES_PLANNED_AT_ONCE = 8192
_DEFAULT_VAL_FRACTION = 0.01
_LAST_POSITION = 1 << 62


class Loader:
    """An endless iterator of `(inputs, targets)`: int64 arrays of `batch_size` by `block_size`.

    >>> loader = Loader([web, code], weights=[0.8, 0.2], batch_size=8, block_size=1024)
    >>> inputs, targets = next(loader)
    >>> inputs.shape, loader.state_dict()["position"]
    ((8, 1024), 8)

    The blocks are those of `BlockDataset`, each once an epoch, shuffled by `seed`. All ranks share
    one order, and at each step a rank takes the next `batch_size` after the rank before it.

    `weights` gives each entry of `caches` its share of the samples; an entry may be a list, such
    as the shards of one corpus. `split="val"` is the last `val_fraction` (by default 0.01) of each
    cache's documents and `split="train"` the others. `boundaries=True` adds two arrays for packed
    attention: `(inputs, targets, position_ids, cu_seqlens)`.
    """

    def __init__(
        self,
        caches: Caches | Iterable[Caches],
        *,
        batch_size: int,
        block_size: int,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        weights: Iterable[float] | None = None,
        split: str | None = None,
        val_fraction: float | None = None,
        shuffle: bool = True,
        boundaries: bool = False,
        allow_missing_shards: bool = False,
    ) -> None:
        require_at_least(1, "batch_size", batch_size)
        require_at_least(1, "block_size", block_size)
        require_at_least(0, "seed", seed)
        require_at_least(1, "world_size", world_size)
        require_at_least(0, "rank", rank)
        if rank >= world_size:
            raise UsageError(f"rank must be below world_size, {world_size}, not {rank}.")
        self._batch_size, self._block_size = int(batch_size), int(block_size)
        self._rank, self._global_batch = int(rank), int(batch_size) * int(world_size)
        self._seed = int(seed) if shuffle else None
        self._boundaries = boundaries
        self._split = _checked_split(split, val_fraction)
        self._mixture = Mixture(caches, weights, self._block_size, self._split)
        check_shards(self._mixture.caches, allow_missing_shards)
        self._position = 0
        # The cache and the first token of each sample of the coming batches, the next one last.
        self._planned: list[list[tuple[int, int]]] = []

    @property
    def blocks_per_epoch(self) -> int:
        """The blocks of all caches. A step takes `batch_size * world_size` of them."""
        return self._mixture.blocks

    def __iter__(self) -> "Loader":
        return self

    def __next__(self) -> tuple[Integers, ...]:
        if not self._planned:
            self._plan()
        samples, caches, width = self._planned[-1], self._mixture.caches, self._block_size + 1
        data = b"".join([runs_of(caches[cache]).raw_ids(start, width) for cache, start in samples])
        rows = np.ndarray((self._batch_size, width), runs_of(caches[0]).dtype, data)
        batch: tuple[Integers, ...] = rows[:, :-1].astype(np.int64), rows[:, 1:].astype(np.int64)
        if self._boundaries:
            batch += self._document_layout(samples)
        self._planned.pop()
        self._position += self._global_batch
        return batch

    def state_dict(self) -> Json:
        """A small dict that JSON can hold. It is the same on every rank."""
        return {"version": ORDER_VERSION, "position": self._position, **self._settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on where `state` was taken, in constant time.

        The order of samples goes on whatever the batch size and the world size. With the same
        product of the two, each step also holds the same samples.
        """
        if not isinstance(state, Mapping) or not {"version", "position"} <= state.keys():
            raise UsageError("That is not a Loader's state. Give what state_dict() returned.")
        if state["version"] != ORDER_VERSION:
            raise Error(
                f"The state has version {state['version']}, and this mmbpe reads version "
                f"{ORDER_VERSION}. Upgrade mmbpe."
            )
        for name, value in self._settings().items():
            if state.get(name) != value:
                raise Error(
                    f"The state comes from a Loader that differs in {name}: {state.get(name)!r} "
                    f"there, {value!r} here. Make the Loader as it was, or start without the state."
                )
        position = state["position"]
        if not isinstance(position, int) or not 0 <= position < _LAST_POSITION:
            raise UsageError(f"The state's position, {position!r}, is not a count of samples.")
        self._position, self._planned = position, []

    def _settings(self) -> Json:
        """All that decides the global order."""
        return {
            "caches": json_checksum(self._mixture.identities),
            "weights": list(self._mixture.weights),
            "block_size": self._block_size,
            "shuffle": self._seed is not None,
            "seed": self._seed,
            "split": self._split.name,
            "val_fraction": self._split.val_fraction,
        }

    def _plan(self) -> None:
        size = self._batch_size
        steps = np.arange(max(_SAMPLES_PLANNED_AT_ONCE // size, 1), dtype=np.int64)[::-1]
        firsts = self._position + steps * self._global_batch + self._rank * size
        positions = np.add.outer(firsts, np.arange(size)).ravel()
        caches, starts = self._mixture.locate(positions, self._seed)
        samples = list(zip(caches.tolist(), starts.tolist(), strict=True))
        self._planned = [samples[first : first + size] for first in range(0, len(samples), size)]

    def _document_layout(self, samples: list[tuple[int, int]]) -> tuple[Int64s, Integers]:
        """Each input's position in its sequence, and the sequences' bounds in the flat batch.

        A sequence is the part of one document that lies in one row.
        """
        begins = np.zeros((self._batch_size, self._block_size), bool)
        begins[:, 0] = True
        for row, (cache, start) in zip(begins, samples, strict=True):
            runs = runs_of(self._mixture.caches[cache])
            row[runs.document_starts_within(start, start + self._block_size) - start] = True
        bounds = np.append(np.flatnonzero(begins), begins.size)
        positions = np.arange(begins.size, dtype=np.int64) - bounds[:-1].repeat(np.diff(bounds))
        return positions.reshape(begins.shape), bounds.astype(np.int32)


def _checked_split(split: str | None, val_fraction: float | None) -> DataSplit:
    if split not in (None, "train", "val"):
        raise UsageError(f'split must be "train" or "val", not {split!r}.')
    if val_fraction is None:
        val_fraction = 0 if split is None else _DEFAULT_VAL_FRACTION
    if not 0 <= val_fraction < 1 or (split == "val" and not val_fraction):
        raise UsageError(f"val_fraction must lie between 0 and 1, not {val_fraction!r}.")
    return DataSplit(split or "train", float(val_fraction))
