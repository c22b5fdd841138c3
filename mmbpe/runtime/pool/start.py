"""Chooses and starts the pool for a job."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from mmbpe.runtime.budget import Needs
from mmbpe.runtime.pool.pool import Pool
from mmbpe.runtime.pool.processes import ProcessPool
from mmbpe.runtime.run_options import RunOptions


@contextmanager
def start_workers(options: RunOptions, needs: Needs) -> Iterator[Pool]:
    """A pool that fits the budget. No worker outlives the block."""
    with ExitStack() as stack:
        pool: Pool
        if options.ray is None:
            pool = ProcessPool(options, needs)
        else:
            from mmbpe.runtime.ray.session import connected

            stack.enter_context(connected(options.ray))
            from mmbpe.runtime.ray.cluster_pool import RayPool  # Ray is now known to be there

            pool = RayPool(options, needs)
        stack.callback(pool.stop)
        yield pool
