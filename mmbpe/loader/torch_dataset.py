"""A `Loader` as a dataset of PyTorch. This is the only module that imports torch."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from mmbpe.errors import Error, UsageError, require_at_least
from mmbpe.loader import distributed
from mmbpe.loader.cursor import OrderCursor
from mmbpe.loader.rows import NO_LOSS, learn_only_last
from mmbpe.runtime.arrays import Integers
from mmbpe.runtime.integrity import Json

_Arrays: TypeAlias = dict[str, Integers]


class _Rows(torch.Tensor):
    """Several of these stack into more rows, and not into a third dimension.

    transformers' `Trainer` cannot be told that an item is a whole batch: it always stacks items.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch.stack and args[1:] in ((), (0,)) and not (kwargs or {}).get("dim"):
                return torch.cat(args[0])
            return func(*args, **kwargs or {})

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()


class _Batch(dict[str, torch.Tensor]):
    def update(self, tensors: Any = (), /, **named: Any) -> None:
        """A `DataLoader` that stacks nothing hands a batch on through this, as plain tensors."""
        for name, value in dict(tensors, **named).items():
            self[name] = value.as_subclass(torch.Tensor) if isinstance(value, _Rows) else value


def shared_number(value: int) -> torch.Tensor:
    """One that a process and its DataLoader's workers both see, be they forked or spawned."""
    number: torch.Tensor = torch.tensor(value).share_memory_()  # type: ignore[no-untyped-call]
    return number


class EndlessBatches(IterableDataset[dict[str, torch.Tensor]]):
    def __init__(
        self, cursor: OrderCursor, boundaries: bool, needs_ranks: bool, read_from: torch.Tensor
    ) -> None:
        self._cursor, self._boundaries, self._needs_ranks = cursor, boundaries, needs_ranks
        self._read_from, self._epoch = read_from, shared_number(0)
        self._first_epoch: int | None = None
        self._parent_consumer: distributed.Consumer | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker has neither the call stack nor the process group of its parent."""
        return vars(self) | {"_parent_consumer": distributed.current_consumer()}

    def __iter__(self) -> "_Pass":
        consumer = (get_worker_info() and self._parent_consumer) or distributed.current_consumer()
        distributed.check_ranks(self._cursor, consumer, self._needs_ranks)
        self._read_from.fill_(self._cursor.position)
        epoch = 0 if consumer.is_evaluating or self._cursor.position else int(self._epoch)
        return _Pass(self._cursor, self._boundaries, consumer, epoch)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass the one of that number, which takes up the order after those before.

        accelerate calls this on every process before each pass, so all of them stop at a fault.
        """
        require_at_least(0, "epoch", epoch)
        cursor = self._cursor
        consumer, owner = distributed.current_consumer(), distributed.current_trainer()
        distributed.check_ranks(cursor, consumer, self._needs_ranks)
        if consumer.is_evaluating:
            distributed.check_evaluation(cursor, owner)
            return
        if owner is not None and consumer.shares_batches:
            rows = cursor.batch_size * owner.args.per_device_train_batch_size
            distributed.check_collation(cursor, owner, rows)
            distributed.check_resume(owner, epoch, cursor.end is None, self._first_epoch is None)
            self._check_coming_evaluations(owner, consumer)
        if self._first_epoch is None:
            self._first_epoch = epoch
        if (cursor.position or cursor.end is None) and epoch != self._first_epoch:
            raise UsageError(
                "This Loader is endless or began in mid-run, so a second pass would repeat the "
                "first. Give all epochs to the Loader and make one pass (num_train_epochs=1)."
            )
        self._epoch.fill_(epoch)

    @staticmethod
    def _check_coming_evaluations(owner: Any, consumer: distributed.Consumer) -> None:
        """Now, and not after hours of training."""
        given = owner.eval_dataset if owner.args.eval_strategy != "no" else None
        for dataset in given.values() if isinstance(given, dict) else [given]:
            if isinstance(dataset, EndlessBatches):
                distributed.check_ranks(dataset._cursor, consumer, False)
                distributed.check_evaluation(dataset._cursor, owner)


class FiniteBatches(EndlessBatches):
    def __len__(self) -> int:
        cursor = self._cursor
        count = cursor.rows_from if distributed.is_evaluating() else cursor.steps_from
        return count(cursor.position)


class _Pass:
    """Only a DataLoader's first worker reads.

    A DataLoader joins the items of each worker by themselves, and does not say how many at a time.
    If workers took turns, their number would change the order, and each would end on a short batch.
    """

    def __init__(
        self, cursor: OrderCursor, boundaries: bool, consumer: distributed.Consumer, epoch: int
    ) -> None:
        worker = get_worker_info()
        self._workers, self._is_idle = (worker.num_workers, worker.id > 0) if worker else (1, False)
        self._cursor = cursor = copy.copy(cursor)
        self._consumer, self._boundaries = consumer, boundaries or cursor.plan.is_packed
        self._start, self._is_later = cursor.position, bool(epoch and cursor.end)
        if cursor.end is not None:
            self._start += epoch * cursor.end
            cursor.end += epoch * cursor.end
        cursor.seek(self._start)
        self._items = self._read()

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> _Batch:
        arrays = next(self._items)
        return _Batch(
            {key: torch.from_numpy(rows).as_subclass(_Rows) for key, rows in arrays.items()}
        )

    def state_dict(self) -> Json:
        """For torchdata's `StatefulDataLoader`."""
        cursor = self._cursor
        state: Json = {"loader": cursor.state(cursor.position)}
        if cursor.stride != cursor.global_batch:
            state["stride"] = cursor.stride
        if self._is_later:
            state["end"] = cursor.end
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        cursor = self._cursor
        if "stride" in state and self._workers > 1:  # in 0.2.0, the workers took turns
            if state["stride"] != self._workers * cursor.global_batch:
                raise Error(
                    "The workers' states are for another batch_size * world_size. To change that, "
                    "save loader.state_dict(step=...) and load it before calling as_torch()."
                )
            cursor.stride, self._is_idle = state["stride"], False
        cursor.load(state["loader"])
        cursor.end, self._is_later = state.get("end", cursor.end), "end" in state

    def _read(self) -> Iterator[_Arrays]:
        cursor, consumer = self._cursor, self._consumer
        while not (self._is_idle or cursor.is_at_end):
            position = cursor.position
            batch = self._for_model(*cursor.read(self._boundaries))
            if consumer.is_evaluating:  # the Trainer weighs all items alike, so each is one row
                for row in range(min(cursor.batch_size, cursor.rows_from(position))):
                    yield {key: rows[row : row + 1] for key, rows in batch.items()}
            elif cursor.is_at_end:
                batches = cursor.steps_from(self._start)
                yield _padded(batch, -batches * cursor.batch_size % consumer.row_multiple)
                for _ in range(-batches % consumer.batch_multiple):
                    yield batch | {"labels": np.full_like(batch["labels"], NO_LOSS)}
            else:
                yield batch

    def _for_model(self, inputs: Integers, targets: Integers, *layout: Integers) -> _Arrays:
        plan = self._cursor.plan
        labels = np.full_like(inputs, NO_LOSS)  # a model shifts them itself
        labels[:, 1:] = targets[:, :-1]
        if not (plan.is_packed or plan.rows.has_mask):
            labels[:, 0] = np.where(targets[:, 0] == NO_LOSS, NO_LOSS, inputs[:, 0])
        for row in np.flatnonzero(learn_only_last(targets)) if plan.rows.has_mask else ():
            inputs[row], labels[row] = np.append(inputs[row, 1:], targets[row, -1]), targets[row]
            for positions in layout[:1]:
                later = np.append(positions[row, 1:], positions[row, -1] + 1)
                positions[row] = np.minimum(later, np.arange(len(later)))
        keys = ("input_ids", "labels", "position_ids")
        return dict(zip(keys, (inputs, labels, *layout), strict=False))


def _padded(batch: _Arrays, count: int) -> _Arrays:
    """With `count` more rows, which have no loss."""
    more = {key: rows[-1:].repeat(count, 0) for key, rows in batch.items()}
    more["labels"][:] = NO_LOSS
    return {key: np.concatenate([rows, more[key]]) for key, rows in batch.items()}
