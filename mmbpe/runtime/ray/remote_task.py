"""What runs in a Ray worker: one task, with the job that the worker keeps between tasks."""

import os
import pickle
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import ray

from mmbpe.errors import DataWarning
from mmbpe.runtime import progress
from mmbpe.runtime.profiling import profiles

# Ray counts a task's memory as free once it ends, and tells no worker that a map is over.
_SECONDS_TO_KEEP_A_JOB = 10.0


class Pickled(NamedTuple):
    data: bytes
    paths: list[str]  # all that it names


class Reply(NamedTuple):
    outcome: Any
    progress: int
    unseen: list[str]  # after a failure, the paths of the job and the task that are not here


_kept: dict[str, tuple[Callable[[Any], Any], list[str]]] = {}  # one job at most, by its reference
_expiry = threading.Timer(_SECONDS_TO_KEEP_A_JOB, _kept.clear)


def run_task(request: bytes, references: "list[ray.ObjectRef[Pickled]]") -> Reply:
    """The job's reference comes in a list, so that Ray does not fetch it for every task."""
    global _expiry
    _expiry.cancel()
    task: Pickled = pickle.loads(request)
    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        done += amount

    try:
        with warnings.catch_warnings(), progress.listening(advance):
            warnings.simplefilter("ignore", DataWarning)  # the driver gives each warning once
            job, paths = _job(references[0])
            outcome = job(pickle.loads(task.data))
    finally:
        _expiry = threading.Timer(_SECONDS_TO_KEEP_A_JOB, _kept.clear)
        _expiry.daemon = True
        _expiry.start()
    if profiles.failed(outcome):
        return Reply(outcome, 0, [path for path in paths + task.paths if not os.path.exists(path)])
    return Reply(outcome, done, [])


def _job(reference: "ray.ObjectRef[Pickled]") -> tuple[Callable[[Any], Any], list[str]]:
    if (kept := _kept.get(reference.hex())) is None:
        _kept.clear()  # the old tables go before the new ones come
        job = ray.get(reference)
        kept = _kept[reference.hex()] = pickle.loads(job.data), job.paths
    return kept
