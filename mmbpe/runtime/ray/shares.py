"""Shares out memory on a Ray cluster, where the budget bounds each process by itself."""

from typing import NamedTuple

from mmbpe.errors import Error
from mmbpe.runtime.budget import PROCESS_BYTES, Needs, Shares, budget_of, too_small
from mmbpe.runtime.run_options import RunOptions
from mmbpe.runtime.sizes import MIB, format_size

RAY_PROCESS_BYTES = PROCESS_BYTES + 88 * MIB  # with Ray's own modules and threads


class Node(NamedTuple):
    cpus: int
    memory: int

    def slots(self, task_memory: int) -> int:
        return min(self.cpus, self.memory // task_memory)


def share_cluster(options: RunOptions, needs: Needs, nodes: list[Node]) -> tuple[Shares, int]:
    """The shares, and the memory to reserve for each task. `nodes` are those that have CPUs."""
    work = needs.tables + needs.reserve
    least_worker, least_driver = RAY_PROCESS_BYTES + work, RAY_PROCESS_BYTES + needs.driver
    worker = driver = budget_of(options)
    if driver < (least_driver if options.memory is None else max(least_worker, least_driver)):
        # The job also checks `needs.total` before it starts, so the least must cover that too.
        least = max(least_worker - PROCESS_BYTES, least_driver - PROCESS_BYTES, needs.total)
        raise too_small(options, Needs(driver=least, tables=0, reason=needs.reason))
    if options.memory is None:  # halves, since the driver shares its node with workers
        driver = max(driver // 2, least_driver)
        worker = max(min((n.memory // n.cpus for n in nodes), default=0) // 2, least_worker)
    if nodes:
        worker = min(worker, max(node.memory for node in nodes))
    elif options.workers is None:
        raise Error(
            "The Ray cluster has no CPUs. Start a node, or give --workers if the cluster grows "
            "on demand."
        )
    if worker < least_worker:
        raise Error(
            f"A task needs {format_size(least_worker)}{needs.reason and ' '}{needs.reason}, and "
            f"the Ray cluster's largest node offers {format_size(worker)}. Add a larger node."
        )
    wanted = options.workers or sum(node.slots(worker) for node in nodes)
    room = worker - RAY_PROCESS_BYTES
    shares = Shares(
        workers=min(wanted, needs.most_workers or wanted),
        driver=driver - RAY_PROCESS_BYTES,
        tables=needs.tables * room // work,
        reserve=needs.reserve * room // work,
    )
    return shares, worker
