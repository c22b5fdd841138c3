"""Stops ranks and workers that would read some rows twice and others never.

Nothing here imports torch: a program that has not imported it has no ranks or workers.
"""

import json
import os
import sys
from collections import defaultdict
from typing import Any

from mmbpe.errors import UsageError
from mmbpe.loader.cursor import OrderCursor
from mmbpe.runtime.integrity import json_checksum

# By what is read: the orders that this process has made of it, such as one for each seed.
_ORDERS: defaultdict[str, list[str]] = defaultdict(list)


def process_count() -> int:
    """The ranks of `torch.distributed`, or 1."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_world_size())
    return 1


def _worker() -> Any:
    data = sys.modules.get("torch.utils.data")
    return data and data.get_worker_info()


def refuse_copies_in_workers(world_size: int, made_in: int) -> None:
    """A Loader that a worker made for itself, as one of several ranks, is no copy."""
    workers = worker.num_workers if (worker := _worker()) else 1
    if workers > 1 and (made_in != os.getpid() or world_size % workers):
        raise UsageError(
            f"Each of the DataLoader's {workers} workers reads a Loader of its own, and equal ones "
            "repeat every batch. Give the DataLoader loader.as_torch(). Or make a Loader in each "
            "worker, with a rank of its own and a world_size that counts all workers."
        )


def refuse_different_orders(cursor: OrderCursor) -> None:
    """The first rank leaves its order in the job's store, so no rank waits for another."""
    if not 1 < cursor.world_size == process_count() or _worker():
        return
    distributed, plan = sys.modules["torch.distributed"], cursor.plan
    if cursor.rank != distributed.get_rank():
        return
    settings = plan.state(plan.first_schedule, 0)
    own = {name: settings[name] for name in ("shuffle", "seed", "caches", "weights")}
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # the store may outlive one
    subject = json_checksum([sorted(plan.names), settings["split"], restart])
    orders, order = _ORDERS[subject], json.dumps(own)
    if order not in orders:
        orders.append(order)
    key = f"mmbpe/{subject}/{orders.index(order)}"
    first = json.loads(distributed.group.WORLD.get_group_store().compare_set(key, "", order))
    if name := next((name for name in own if own[name] != first[name]), None):
        raise UsageError(
            f"The ranks' Loaders differ in {'the order of caches' if name == 'caches' else name}, "
            "so some rows would come twice and others never. Make them alike but for rank=."
        )
