"""Stops ranks, workers and transformers' `Trainer` from reading some rows twice and others never.

Nothing here imports torch: a program that has not imported it has no ranks or workers.

Neither the `Trainer` nor accelerate tells a dataset that it shares the batches among processes,
evaluates or resumes. So their objects are looked up on the call stack.
"""

import json
import os
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from mmbpe.errors import UsageError
from mmbpe.loader.cursor import OrderCursor
from mmbpe.loader.plan import Place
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
    settings = plan.state(Place(plan.first_schedule, 0, 0))
    own = {name: settings[name] for name in ("shuffle", "seed", "caches", "weights")}
    own["schedule"] = plan.past(len(plan.stages) - 1)
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # the store may outlive one
    subject = json_checksum([sorted(plan.stages[0].mixture.names), settings["split"], restart])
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


class Consumer(NamedTuple):
    """What a pass over the batches must know of the loop that takes them."""

    processes: int
    shares_batches: bool = False  # among the processes
    is_evaluating: bool = False
    # accelerate fills a last step with the first rows again, unless it has a multiple of these.
    row_multiple: int = 1
    batch_multiple: int = 1


def current_consumer() -> Consumer:
    if (dataloader := _prepared_dataloader()) is None:
        return Consumer(process_count())
    consumer, shard = Consumer(process_count(), True, is_evaluating()), dataloader.dataset
    if not hasattr(shard, "num_processes"):  # one process reads, and cuts each step's rows
        return consumer._replace(row_multiple=consumer.processes)
    batches = shard.batch_size * (1 if shard.split_batches else shard.num_processes)
    return consumer._replace(batch_multiple=batches)


def is_evaluating() -> bool:
    return "evaluation_loop" in (frame.f_code.co_name for frame in _frames("transformers.trainer"))


def current_trainer() -> Any:
    """None if there is none."""
    return next((frame.f_locals.get("self") for frame in _frames("transformers.trainer")), None)


def check_ranks(cursor: OrderCursor, consumer: Consumer, needs_ranks: bool) -> None:
    """Either the Loader or its consumer shares the rows among the processes, and not both."""
    if consumer.shares_batches and cursor.world_size > 1:
        raise UsageError(
            "The Trainer and accelerate share the batches among their processes, so with "
            f"world_size={cursor.world_size} only 1 row in {cursor.world_size} would be read. "
            "Make the Loader without rank= and world_size=."
        )
    if needs_ranks and consumer.processes > 1 and not consumer.shares_batches:
        raise UsageError(
            f"This job has {consumer.processes} ranks, and each would read the same rows. Give the "
            "Loader rank= and world_size=, or world_size=1 if this rank is meant to read all rows."
        )


def check_evaluation(cursor: OrderCursor, trainer: Any) -> None:
    """The Trainer weighs a step's loss by the rows that it expects on each process."""
    if cursor.end is None:
        raise UsageError("An evaluation on an endless Loader would never end. Give it epochs=1.")
    arguments, processes = trainer.args, process_count()
    config = arguments.accelerator_config
    rows, size = cursor.rows_from(cursor.position), arguments.per_device_eval_batch_size
    check_collation(cursor, trainer, size)
    if processes == 1 or not rows % (size if config.split_batches else size * processes):
        return
    if rows < processes:
        remedy = "Evaluate on more rows."
    elif config.split_batches or config.dispatch_batches is False:
        remedy = "Pass per_device_eval_batch_size=1, and no dispatch_batches or split_batches."
    elif size > 1:
        remedy = "Pass per_device_eval_batch_size=1."
    else:
        return
    raise UsageError(
        f"The Trainer's eval_loss would be wrong: {rows:,} rows do not fill the last step of "
        f"{processes} processes with per_device_eval_batch_size={size}. {remedy}"
    )


def check_collation(cursor: OrderCursor, trainer: Any, rows: int) -> None:
    """`rows` is what one process takes at a step."""
    collator = getattr(trainer.data_collator, "__name__", type(trainer.data_collator).__name__)
    if collator == "DataCollatorWithPadding":
        raise UsageError(
            "With processing_class=, the Trainer takes a collator that cannot join whole batches. "
            "Also pass data_collator=transformers.default_data_collator."
        )
    attention = getattr(getattr(trainer.model, "config", None), "_attn_implementation", None)
    is_flash = "flash" in str(attention) and collator == "default_data_collator"
    if is_flash and cursor.plan.is_packed and rows > 1:
        raise UsageError(
            f"With {attention}, packed documents see each other in a batch of {rows} rows. Set the "
            "Loader's batch_size and the Trainer's per-device batch sizes to 1, and raise "
            'gradient_accumulation_steps. Or load the model with attn_implementation="sdpa".'
        )


def check_resume(trainer: Any, epoch: int, is_endless: bool, is_first_pass: bool) -> None:
    """The Trainer skips the checkpoint's steps at today's size, whatever theirs was."""
    dataloader, state, arguments = _prepared_dataloader(), trainer.state, trainer.args
    if not state.global_step or arguments.ignore_data_skip:
        return
    if not (dataloader.skip_batches or is_first_pass):
        return
    if is_endless:
        fits = (
            arguments.auto_find_batch_size or state.train_batch_size == arguments.train_batch_size
        )
    else:
        fits = abs((state.epoch - epoch) * len(dataloader) - dataloader.skip_batches) < 0.01
    if not fits:
        raise UsageError(
            f"The checkpoint of step {state.global_step:,} comes from a run with other data, batch "
            "sizes or processes, so the Trainer would skip the wrong rows. Resume as that run was. "
            "Or load its Loader's state_dict(step=...), and pass ignore_data_skip=True."
        )


def _prepared_dataloader() -> Any:
    owners = (frame.f_locals.get("self") for frame in _frames("accelerate.data_loader"))
    return next((owner for owner in owners if hasattr(owner, "base_dataloader")), None)


def _frames(module: str) -> Iterator[FrameType]:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == module:
            yield frame
