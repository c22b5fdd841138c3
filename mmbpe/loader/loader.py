"""Batches for a training loop, in an order that can be resumed and shared among ranks."""

import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mmbpe.cache.read.token_cache import TokenCache
from mmbpe.errors import Error, UsageError, require_at_least, warn
from mmbpe.keywords import keywords_checked
from mmbpe.loader.mixture import Entries, Mixture, check_shards
from mmbpe.loader.plan import OrderPlan
from mmbpe.loader.rows import DataSplit, Sample
from mmbpe.loader.schedule import Schedule
from mmbpe.runtime.arrays import Int64s, Integers
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.sizes import counted

_SAMPLES_PLANNED_AT_ONCE = 8192
_DEFAULT_VAL_FRACTION = 0.01


class Loader:
    """An iterator of `(inputs, targets)`: int64 arrays of `batch_size` by `block_size`.

    >>> web, code = mmbpe.encode("data/web.jsonl", gpt2), mmbpe.encode("data/code.jsonl", gpt2)
    >>> loader = mmbpe.Loader([web, code], weights=[0.8, 0.2], batch_size=8, block_size=1024)
    >>> inputs, targets = next(loader)
    >>> inputs.shape, targets.shape
    ((8, 1024), (8, 1024))

    The blocks are those of `BlockDataset`, each once an epoch, shuffled by `seed`. All ranks share
    one order, and at each step a rank takes the next `batch_size` after the rank before it.

    `weights` gives each entry of `caches` its share of the samples; an entry may be a list, such
    as the shards of one corpus. `split="val"` is the last `val_fraction` (by default 0.01) of each
    cache's documents and `split="train"` the others. `boundaries=True` adds two arrays for packed
    attention: `(inputs, targets, position_ids, cu_seqlens)`.

    `packing="documents"` fills rows with whole documents. A target is -100 where there is no loss.
    The loader is endless unless `epochs` is given; then its last batch is filled up with padding.
    """

    @keywords_checked
    def __init__(
        self,
        caches: Entries,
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
        packing: str | None = None,
        epochs: int | None = None,
    ) -> None:
        require_at_least(1, "batch_size", batch_size)
        require_at_least(1, "block_size", block_size)
        require_at_least(0, "seed", seed)
        require_at_least(1, "world_size", world_size)
        require_at_least(0, "rank", rank)
        require_at_least(1, "epochs", epochs)
        if rank >= world_size:
            raise UsageError(f"rank must be below world_size, {world_size}, not {rank}.")
        if packing not in (None, "documents"):
            raise UsageError(f'packing must be "documents" or None, not {packing!r}.')
        self._batch_size, self._world_size = int(batch_size), int(world_size)
        self._rank, self._global_batch = int(rank), int(batch_size) * int(world_size)
        self._stride = self._global_batch  # a DataLoader's worker passes over the others' steps
        self._boundaries, self._epochs = boundaries, epochs and int(epochs)
        part = _checked_split(split, val_fraction)
        mixture = Mixture(caches, weights)
        self._plan = OrderPlan(
            mixture, int(block_size), part, int(seed) if shuffle else None, packing
        )
        check_shards(mixture.caches, allow_missing_shards)
        self._home: int | None = os.getpid()
        self._go_to(self._plan.first_schedule, 0)
        if cut := self.cut_documents:
            warn(
                f"{counted(cut, 'document')} did not fit in a row of {block_size:,} tokens and "
                "will be cut into several. No token is lost. A larger block_size keeps more whole."
            )

    @property
    def blocks_per_epoch(self) -> int:
        """The rows of all caches. A step takes `batch_size * world_size` of them."""
        return self._plan.rows_per_epoch

    @property
    def cut_documents(self) -> int | None:
        """How many documents are longer than a packed row. None without `packing`."""
        return self._plan.rows.cut_documents

    def __len__(self) -> int:
        """The batches of the whole run for this rank, those already taken too."""
        if self._end is None:
            raise TypeError("An endless Loader has no length. Give it epochs=.")
        return self._first_step + self._steps_from(self._loaded_at)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> "Loader":
        return self

    def __next__(self) -> tuple[Integers, ...]:
        if not self._planned:
            self._plan_ahead()
        batch = self._plan.rows.read(self._planned[-1], self._batch_size, self._boundaries)
        self._planned.pop()
        self._position += self._stride
        return batch

    @keywords_checked
    def state_dict(self, *, step: int | None = None) -> Json:
        """A small dict that JSON can hold. It is the same on every rank.

        `step` gives the state just before that step, for a run that read through `as_torch`.

        >>> loader.state_dict()["position"], loader.state_dict(step=100)["position"]
        (8, 800)
        """
        position = self._position if step is None else self._position_of(step)
        if position < self._schedule.phases[-1].start:
            raise UsageError(f"Step {step} lies before the last change of the mix.")
        if self._end is not None:  # padding takes no place in the order
            position = min(position, max(self._end, self._loaded_at))
        return self._plan.state(self._schedule, position)

    @keywords_checked
    def load_state_dict(self, state: Mapping[str, Any], *, new_mix: bool = False) -> None:
        """Go on where `state` was taken, with no replay.

        The order of samples goes on whatever the batch size and the world size. With the same
        product of the two, each step also holds the same samples. With `new_mix`, the weights and
        the caches may differ from the state's, and each cache goes on where it was.

        >>> resumed = mmbpe.Loader({web: 0.8, code: 0.2}, batch_size=8, block_size=1024)
        >>> resumed.load_state_dict(loader.state_dict())
        >>> next(resumed)[0].tolist() == next(loader)[0].tolist()
        True
        """
        self._go_to(*self._plan.resumed(state, new_mix, self._epochs))

    def explain(self, step: int) -> list[list[tuple[TokenCache, int]]]:
        """For each of this rank's rows at a step, counted from 0, the documents in it.

        >>> rows = mmbpe.Loader([web], batch_size=8, block_size=1024, shuffle=False).explain(0)
        >>> cache, document = rows[0][1]
        >>> len(rows), cache.source(document)
        (8, DocumentSource(name='data/web.jsonl', record=1))
        """
        if self._end is not None and step >= len(self):
            raise UsageError(f"There is no step {step} among {len(self):,}.")
        position = self._position_of(step)
        if position < self._schedule.phases[0].start:
            raise _other_mix(step)
        (samples,) = self._samples(np.array([position]))
        if any(cache < 0 for cache, _ in samples):
            raise _other_mix(step)
        caches, rows = self._plan.mixture.caches, self._plan.rows
        found = [[(caches[sample[0]], k) for k in rows.documents(sample)] for sample in samples]
        return found + [[] for _ in range(self._batch_size - len(samples))]

    def as_torch(self) -> Any:
        """An `IterableDataset` of the batches from here on, as dicts for a transformers model.

        >>> from torch.utils.data import DataLoader
        >>> batches = DataLoader(loader.as_torch(), batch_size=None)
        >>> list(next(iter(batches)))
        ['input_ids', 'labels']

        The order is the loader's own for any number of workers. The loader itself does not move.
        """
        try:
            from mmbpe.loader.torch_dataset import EndlessBatches, FiniteBatches
        except ModuleNotFoundError as error:
            raise Error(f"as_torch needs PyTorch ({error}). Run `pip install torch`.") from error
        return (EndlessBatches if self._end is None else FiniteBatches)(self)

    @property
    def _first_step(self) -> int:
        return -(-self._loaded_at // self._global_batch)

    def _steps_from(self, position: int) -> int:
        assert self._end is not None
        return max(-((position - self._end) // self._global_batch), 0)

    def _position_of(self, step: int) -> int:
        require_at_least(0, "step", step)
        if step < self._first_step:
            return int(step) * self._global_batch
        return self._loaded_at + (int(step) - self._first_step) * self._global_batch

    def _go_to(self, schedule: Schedule, position: int) -> None:
        self._end = None if self._epochs is None else schedule.phases[-1].end(self._epochs)
        self._schedule, self._position, self._loaded_at = schedule, position, position
        numbers = {name: number for number, name in enumerate(self._plan.mixture.names)}
        self._numbers = np.array([numbers.get(name, -1) for name, _ in schedule.caches])
        self._planned: list[list[Sample]] = []  # the coming batches, the next one last

    def _plan_ahead(self) -> None:
        self._warn_if_in_each_worker()
        steps = np.arange(max(_SAMPLES_PLANNED_AT_ONCE // self._batch_size, 1), dtype=np.int64)
        positions = self._position + steps * self._stride
        if self._end is not None and not len(positions := positions[positions < self._end]):
            raise StopIteration
        self._planned = self._samples(positions)[::-1]

    def _samples(self, steps: Int64s) -> list[list[Sample]]:
        """This rank's, for the steps that begin at these positions. The last may be short."""
        size = self._batch_size
        positions = np.add.outer(steps + self._rank * size, np.arange(size)).ravel()
        if self._end is not None:
            positions = positions[positions < self._end]
        caches, rows = self._schedule.locate(positions)
        caches = self._numbers[caches]
        addresses = self._plan.rows.addresses(caches, rows)
        samples = list(zip(caches.tolist(), addresses.tolist(), strict=True))
        return [samples[first : first + size] for first in range(0, len(steps) * size, size)]

    def _warn_if_in_each_worker(self) -> None:
        data = sys.modules.get("torch.utils.data")
        worker = data.get_worker_info() if data and self._home is not None else None
        if worker and worker.num_workers > 1:
            if self._home != os.getpid() or self._world_size % worker.num_workers:
                warn(
                    f"Each of the DataLoader's {worker.num_workers} workers reads a Loader of its "
                    "own, and equal ones repeat every batch. Give the DataLoader loader.as_torch()."
                )
            self._home = None


def _other_mix(step: int) -> Error:
    return Error(
        f"Step {step} was drawn from an earlier mix, which this Loader cannot tell. "
        "Load a state of that time into a Loader with the caches of that time."
    )


def _checked_split(split: str | None, val_fraction: float | None) -> DataSplit:
    if split not in (None, "train", "val"):
        raise UsageError(f'split must be "train" or "val", not {split!r}.')
    if val_fraction is None:
        val_fraction = 0 if split is None else _DEFAULT_VAL_FRACTION
    if not 0 <= val_fraction < 1 or (split == "val" and not val_fraction):
        raise UsageError(f"val_fraction must lie between 0 and 1, not {val_fraction!r}.")
    return DataSplit(split or "train", float(val_fraction))
