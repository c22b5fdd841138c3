"""A pool of Ray tasks. Jobs, tasks and results go through Ray; the data is on a shared disk."""

import io
import logging
import os
import pickle
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import ray
from ray.cloudpickle import CloudPickler
from ray.exceptions import RayError, RayTaskError

from mmbpe.errors import DataWarning, Error
from mmbpe.runtime import profiling, progress
from mmbpe.runtime.budget import PROCESS_BYTES, Needs, RunOptions, Shares, budget_of, too_small
from mmbpe.runtime.pool.pool import Pool, Result, Task
from mmbpe.runtime.sizes import MIB, format_size
from mmbpe.version import VERSION

RAY_PROCESS_BYTES = PROCESS_BYTES + 88 * MIB  # with Ray's own modules and threads
_MOST_ATTEMPTS = 4
_SECONDS_BETWEEN_LOOKS = 1.0
_SECONDS_TO_WAIT_FOR_A_NODE = 600.0
_SECONDS_TO_CANCEL = 10.0
# Ray counts a task's memory as free once it ends, and tells no worker that a map is over.
_SECONDS_TO_KEEP_A_JOB = 10.0

log = logging.getLogger(__name__)


class Node(NamedTuple):
    cpus: int
    memory: int

    def slots(self, task_memory: int) -> int:
        return min(self.cpus, self.memory // task_memory)


def share_cluster(options: RunOptions, needs: Needs, nodes: list[Node]) -> tuple[Shares, int]:
    """The shares, and the memory to reserve for each task. `nodes` are those that have CPUs.

    On a cluster, the budget bounds each process by itself.
    """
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


class Pickled(NamedTuple):
    data: bytes
    paths: list[str]  # all that it names


class Reply(NamedTuple):
    outcome: Any
    progress: int
    unseen: list[str]  # after a failure, the paths of the job and the task that are not here


class _Submission(NamedTuple):
    task: Any
    request: bytes
    number: int = 1


class RayPool(Pool):
    """Ray must be initialised. Its own retries are off: this pool counts and reports them."""

    def __init__(self, options: RunOptions, needs: Needs) -> None:
        self._running: dict[ray.ObjectRef[Any], _Submission] = {}
        self._task_memory = 0
        self._entry = ray.remote(max_retries=0, num_cpus=1)(_entry_point(VERSION))
        super().__init__(options, needs)

    def stop(self) -> None:
        running, self._running = list(self._running), {}
        for reference in running:
            with suppress(RayError):
                ray.cancel(reference, force=True)
        if running:  # so that none writes into a scratch folder that is being removed
            ray.wait(running, num_returns=len(running), timeout=_SECONDS_TO_CANCEL)

    def _start(self, needs: Needs) -> Shares:
        shares, self._task_memory = share_cluster(self._options, needs, _nodes())
        return shares

    def _run(
        self, job: Callable[[Task], Result], tasks: Iterator[Task], ahead: bool
    ) -> Iterator[tuple[Task, Result | Exception]]:
        """Nothing is drawn `ahead`: Ray would run it at once, on more workers than allowed."""
        self.stop()  # what a map left that was not read to its end
        stored = ray.put(_pickled(job))
        entry = self._entry.options(memory=self._task_memory)

        def submit(attempt: _Submission) -> None:
            self._running[entry.remote(attempt.request, [stored])] = attempt

        def fill() -> None:
            for task in islice(tasks, self.shares.workers - len(self._running)):
                submit(_Submission(task, pickle.dumps(_pickled(task))))

        fill()
        while self._running:
            reference = self._next_finished()
            attempt = self._running.pop(reference)
            try:
                outcome = _outcome(*ray.get(reference))
            except RayError as error:
                if isinstance(error, RayTaskError) and not isinstance(error.cause, RayError):
                    outcome = RuntimeError(f"A task failed:\n{error}")
                elif attempt.number < _MOST_ATTEMPTS:
                    log.info("A Ray worker was lost. Its task is run again.")
                    submit(attempt._replace(number=attempt.number + 1))
                    continue
                else:
                    outcome = _lost_again(error)
            if not profiling.failed(outcome):
                fill()  # before the driver turns to the result
            yield attempt.task, outcome

    def _next_finished(self) -> "ray.ObjectRef[Any]":
        """Ray itself waits forever for a node that can take a task."""
        deadline = None
        while not (done := ray.wait(list(self._running), timeout=_SECONDS_BETWEEN_LOOKS)[0]):
            progress.keep_alive()
            wanted = f"a CPU and {format_size(self._task_memory)} of memory"
            if any(node.slots(self._task_memory) for node in _nodes()):
                deadline = None
            elif deadline is None:
                log.info("Waiting for a Ray node with %s.", wanted)
                deadline = time.monotonic() + _SECONDS_TO_WAIT_FOR_A_NODE
            elif time.monotonic() > deadline:
                raise Error(
                    f"The Ray cluster has no node with {wanted}. Start one, and run the same "
                    "command again to go on from here."
                )
        finished: ray.ObjectRef[Any] = done[0]
        return finished


def _entry_point(version: str) -> Callable[..., tuple[str, str | None, bytes]]:
    """A local function travels as code, so it runs even where mmbpe differs or is missing."""

    def mmbpe_task(request: bytes, job: Any) -> tuple[str, str | None, bytes]:
        import pickle
        import socket

        try:
            from mmbpe.version import VERSION as found
        except ImportError:
            return socket.gethostname(), None, b""
        if found != version:
            return socket.gethostname(), found, b""
        from mmbpe.runtime.ray.cluster_pool import run_task

        return socket.gethostname(), found, pickle.dumps(run_task(request, job))

    return mmbpe_task


def _outcome(host: str, version: str | None, answer: bytes) -> Any:
    if version != VERSION:
        has = f"has mmbpe {version}" if version else "cannot import mmbpe"
        return Error(
            f"The Ray worker on {host} {has}, and this is mmbpe {VERSION}. Install the same "
            "version on every node."
        )
    reply: Reply = pickle.loads(answer)
    if unseen := next(filter(os.path.exists, reply.unseen), None):
        return Error(
            f"The Ray worker on {host} cannot see {unseen}. Inputs, stores, caches and --work-dir "
            "must be on a file system that every node mounts at the same path."
        )
    progress.advance(reply.progress)
    return reply.outcome


def _lost_again(error: RayError) -> Error:
    return Error(
        f"A task lost its Ray worker {_MOST_ATTEMPTS} times ({type(error).__name__}), perhaps for "
        "lack of memory. Run the same command again to go on from here, with a lower --memory or "
        "fewer --workers if it recurs."
    )


def _nodes() -> list[Node]:
    resources = (node["Resources"] for node in ray.nodes() if node["Alive"])
    nodes = (Node(int(has.get("CPU", 0)), int(has.get("memory", 0))) for has in resources)
    return [node for node in nodes if node.cpus]


def _pickled(value: object) -> Pickled:
    """As bytes, since the arrays that Ray itself unpacks are read-only."""
    paths: dict[str, None] = {}

    class NotingPaths(CloudPickler):  # type: ignore[misc]
        def reducer_override(self, part: object) -> Any:
            if isinstance(part, os.PathLike):
                paths[os.fspath(part)] = None
            return super().reducer_override(part)

    data = io.BytesIO()
    NotingPaths(data).dump(value)
    return Pickled(data.getvalue(), list(paths))


_kept: dict[str, tuple[Callable[[Any], Any], list[str]]] = {}  # one job at most, by its reference
_expiry = threading.Timer(_SECONDS_TO_KEEP_A_JOB, _kept.clear)


def run_task(request: bytes, references: "list[ray.ObjectRef[Pickled]]") -> Reply:
    """In a worker. The job's reference is in a list, so that Ray does not fetch it every time."""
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
    if profiling.failed(outcome):
        return Reply(outcome, 0, [path for path in paths + task.paths if not os.path.exists(path)])
    return Reply(outcome, done, [])


def _job(reference: "ray.ObjectRef[Pickled]") -> tuple[Callable[[Any], Any], list[str]]:
    if (kept := _kept.get(reference.hex())) is None:
        _kept.clear()  # the old tables go before the new ones come
        job = ray.get(reference)
        kept = _kept[reference.hex()] = pickle.loads(job.data), job.paths
    return kept
