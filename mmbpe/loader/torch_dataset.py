"""A `Loader` as a dataset of PyTorch. This is the only module that imports torch."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from mmbpe.errors import Error
from mmbpe.loader.loader import Loader
from mmbpe.loader.rows import NO_LOSS
from mmbpe.runtime.integrity import Json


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


class EndlessBatches(IterableDataset[dict[str, torch.Tensor]]):
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __iter__(self) -> "_WorkerBatches":
        return _WorkerBatches(self._loader)


class FiniteBatches(EndlessBatches):
    def __len__(self) -> int:
        return self._loader._steps_from(self._loader._position)


class _WorkerBatches:
    """A `DataLoader` asks its workers in turn, so of n workers each takes every n-th step."""

    def __init__(self, loader: Loader) -> None:
        worker = get_worker_info()
        number, self._workers = (worker.id, worker.num_workers) if worker else (0, 1)
        self._loader = own = copy.copy(loader)
        own._position += number * own._global_batch
        own._stride, own._planned, own._home = self._workers * own._global_batch, [], None
        own._boundaries = own._boundaries or own._plan.is_packed
        self._learns_all = not (own._plan.is_packed or own._plan.rows.has_mask)

    def __iter__(self) -> "_WorkerBatches":
        return self

    def __next__(self) -> _Batch:
        inputs, targets, *layout = next(self._loader)
        labels = np.full_like(inputs, NO_LOSS)  # a model shifts them itself
        labels[:, 1:] = targets[:, :-1]
        if self._learns_all:
            labels[:, 0] = np.where(targets[:, 0] == NO_LOSS, NO_LOSS, inputs[:, 0])
        arrays = zip(
            ("input_ids", "labels", "position_ids"), (inputs, labels, *layout), strict=False
        )
        return _Batch({name: torch.from_numpy(rows).as_subclass(_Rows) for name, rows in arrays})

    def state_dict(self) -> Json:
        """For torchdata's `StatefulDataLoader`."""
        return {"loader": self._loader.state_dict(), "stride": self._loader._stride}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._workers > 1 and state["stride"] != self._loader._stride:
            raise Error(
                "The workers' states are for another batch_size * world_size. To change that, "
                "save loader.state_dict(step=...) and load it before calling as_torch()."
            )
        self._loader.load_state_dict(state["loader"])
