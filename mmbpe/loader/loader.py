"""Batches for a training loop, in an order that can be resumed and shared among ranks."""

import copy
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mmbpe.cache.read.token_cache import TokenCache
from mmbpe.errors import Error, UsageError, require_at_least, warn
from mmbpe.keywords import keywords_checked
from mmbpe.loader import distributed
from mmbpe.loader.cursor import OrderCursor
from mmbpe.loader.mixture import Entries, Mixture, OpenCaches, stages_of
from mmbpe.loader.plan import OrderPlan
from mmbpe.loader.rows import DataSplit
from mmbpe.runtime.arrays import Integers
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.sizes import counted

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
    A row with no other target is left out, unless `require_targets=False`.
    The loader is endless unless `epochs` is given; then its last batch is filled up with padding.

    A cache may be the address of an export, opened with `storage_options`. The rank's coming rows
    are then fetched ahead in threads. After an error, the next call asks for the same batch.

    `schedule` changes the mix at counts of the tokens of all ranks, from the first row that begins
    at or after each. Every cache goes on where it was. A mix is given as `caches` is, or as a list
    of weights for those.

    >>> schedule = {16_384: {web: 0.25, code: 0.75}}
    >>> staged = mmbpe.Loader([web], schedule=schedule, batch_size=8, block_size=1024)
    >>> [sum(row[0][0] is code for row in staged.explain(step)) for step in range(4)]
    [0, 0, 6, 6]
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
        world_size: int | None = None,
        weights: Iterable[float] | None = None,
        schedule: Mapping[Any, Entries | Iterable[float]] | None = None,
        split: str | None = None,
        val_fraction: float | None = None,
        shuffle: bool = True,
        boundaries: bool = False,
        allow_missing_shards: bool = False,
        packing: str | None = None,
        epochs: int | None = None,
        require_targets: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        require_at_least(1, "batch_size", batch_size)
        require_at_least(1, "block_size", block_size)
        require_at_least(0, "seed", seed)
        require_at_least(1, "world_size", world_size)
        require_at_least(0, "rank", rank)
        require_at_least(1, "epochs", epochs)
        # Every rank may well validate on all rows, but none means to train on the others'.
        self._needs_ranks = world_size is None and split != "val"
        world_size = int(world_size or 1)
        if rank >= world_size:
            raise UsageError(f"rank must be below world_size, {world_size}, not {rank}.")
        if packing not in (None, "documents"):
            raise UsageError(f'packing must be "documents" or None, not {packing!r}.')
        part = _checked_split(split, val_fraction)
        first = Mixture(caches, weights, OpenCaches(storage_options))
        stages = stages_of(first, schedule, int(block_size), allow_missing_shards)
        required = {name: bool(require_targets) for stage in stages for name in stage.mixture.names}
        plan = OrderPlan(
            stages, int(block_size), part, int(seed) if shuffle else None, packing, required
        )
        self._cursor = OrderCursor(
            plan, int(batch_size), int(rank), world_size, epochs and int(epochs)
        )
        distributed.refuse_different_orders(self._cursor)
        self._boundaries, self._made_in, self._checked_in = boundaries, os.getpid(), 0
        self._pass_start: int | None = None  # the position at the latest `iter`
        self._is_spent = False  # one loop has taken all batches
        self._dataset_start: Any = None  # where a dataset was last read from; shared with workers
        if cut := self.cut_documents:
            warn(
                f"{counted(cut, 'document')} did not fit in a row of {block_size:,} tokens and "
                "will be cut into several. No target is lost. A larger block_size keeps more whole."
            )

    @property
    def blocks_per_epoch(self) -> int:
        """The rows of the present mix's caches. A step takes `batch_size * world_size` of them."""
        return self._cursor.rows_per_epoch

    @property
    def cut_documents(self) -> int | None:
        """How many documents are longer than a packed row. None without `packing`."""
        return self._cursor.plan.rows.cut_documents

    def __len__(self) -> int:
        """The batches of the whole run for this rank, those already taken too."""
        cursor = self._cursor
        if cursor.end is None:
            raise TypeError("An endless Loader has no length. Give it epochs=.")
        return cursor.first_step + cursor.steps_from(cursor.loaded_at)

    def __copy__(self) -> "Loader":
        """The copy moves by itself."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), _cursor=copy.copy(self._cursor), _dataset_start=None)
        other._cursor.seek(self._cursor.position)
        return other

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> "Loader":
        if self._is_spent:
            raise UsageError(
                "An earlier loop took all of this Loader's batches, so this one would get none. "
                "Load the state of its start, make a new Loader, or give it more epochs=."
            )
        self._pass_start = self._cursor.position
        return self

    def __next__(self) -> tuple[Integers, ...]:
        cursor = self._cursor
        if self._checked_in != os.getpid():
            distributed.refuse_copies_in_workers(cursor.world_size, self._made_in)
            distributed.check_ranks(cursor, distributed.current_consumer(), self._needs_ranks)
            self._checked_in = os.getpid()
        if cursor.is_at_end:
            self._is_spent = self._pass_start == cursor.loaded_at < cursor.position
            raise StopIteration
        return cursor.read(self._boundaries)

    @keywords_checked
    def state_dict(self, *, step: int | None = None) -> Json:
        """A small dict that JSON can hold. It is the same on every rank.

        `step` gives the state just before that step, for a run that read through `as_torch`.

        >>> loader.state_dict()["position"], loader.state_dict(step=100)["position"]
        (8, 800)
        """
        cursor = self._cursor
        if step is None:
            if self._dataset_start is not None and int(self._dataset_start) == cursor.position:
                raise UsageError(
                    "Batches were read through as_torch(), which does not move the Loader. Say "
                    "how many this rank has trained on: loader.state_dict(step=steps_done)."
                )
            return cursor.state(cursor.position)
        position = self._position_of(step, past_last=True)
        if position < cursor.loaded_schedule.phases[-1].start:
            raise UsageError(f"Step {step} lies before the loaded state's last change of the mix.")
        return cursor.state(position)

    @keywords_checked
    def load_state_dict(self, state: Mapping[str, Any], *, new_mix: bool = False) -> None:
        """Go on where `state` was taken, with no replay.

        The order of samples goes on whatever the batch size and the world size. With the same
        product of the two, each step also holds the same samples. With `new_mix`, the weights and
        the caches may differ from the state's, and each cache goes on where it was. A `schedule`
        needs `new_mix` only if it differs before the state's position.

        >>> resumed = mmbpe.Loader({web: 0.8, code: 0.2}, batch_size=8, block_size=1024)
        >>> resumed.load_state_dict(loader.state_dict())
        >>> next(resumed)[0].tolist() == next(loader)[0].tolist()
        True
        """
        self._cursor.load(state, new_mix)
        self._pass_start, self._is_spent = None, False
        if self._dataset_start is not None:
            self._dataset_start.fill_(-1)

    def explain(self, step: int) -> list[list[tuple[TokenCache, int]]]:
        """For each of this rank's rows at a step, counted from 0, the documents in it.

        >>> rows = mmbpe.Loader([web], batch_size=8, block_size=1024, shuffle=False).explain(0)
        >>> cache, document = rows[0][1]
        >>> len(rows), cache.source(document)
        (8, DocumentSource(name='data/web.jsonl', record=1))
        """
        cursor, position = self._cursor, self._position_of(step, past_last=False)
        if position < cursor.loaded_schedule.phases[0].start:
            raise _other_mix(step)
        (samples,) = cursor.samples(np.array([position]))
        if any(cache < 0 for cache, _ in samples):
            raise _other_mix(step)
        caches, rows = cursor.plan.caches, cursor.plan.rows
        found = [[(caches[sample[0]], k) for k in rows.documents(sample)] for sample in samples]
        return found + [[] for _ in range(cursor.batch_size - len(samples))]

    def as_torch(self) -> Any:
        """An `IterableDataset` of the batches from here on, as dicts for a transformers model.

        >>> from torch.utils.data import DataLoader
        >>> batches = DataLoader(loader.as_torch(), batch_size=None)
        >>> list(next(iter(batches)))
        ['input_ids', 'labels']

        The order is the loader's own for any number of workers. The loader itself does not move,
        so `state_dict` then needs `step`. `set_epoch(n)` makes a pass follow the `n` before it.
        """
        try:
            from mmbpe.loader.torch_dataset import EndlessBatches, FiniteBatches, shared_number
        except ModuleNotFoundError as error:
            raise Error(f"as_torch needs PyTorch ({error}). Run `pip install torch`.") from error
        if self._dataset_start is None:
            self._dataset_start = shared_number(-1)
        dataset = EndlessBatches if self._cursor.end is None else FiniteBatches
        return dataset(self._cursor, self._boundaries, self._needs_ranks, self._dataset_start)

    def _position_of(self, step: int, past_last: bool) -> int:
        require_at_least(0, "step", step)
        if self._cursor.end is not None and step >= len(self) + past_last:
            raise UsageError(f"There is no step {step} among {len(self):,}.")
        return self._cursor.position_of(int(step))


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
