"""Chooses and starts the pool for a job."""

from collections.abc import Iterator
from contextlib import contextmanager

from mmbpe.runtime.budget import Needs
from mmbpe.runtime.options import RunOptions
from mmbpe.runtime.pool import Pool
from mmbpe.runtime.processes import ProcessPool


@contextmanager
def start_workers(options: RunOptions, needs: Needs) -> Iterator[Pool]:
    """A pool that fits the budget. No worker outlives the block."""
    pool = ProcessPool(options, needs)
    try:
        yield pool
    finally:
        pool.stop()
