"""Starts the pool for a job: by default, one of worker processes on this machine.

Workers speak pickle over pipes. The command forks them where that is safe. Otherwise they are fresh
interpreters that import nobody's `__main__`, so the library works from any script or notebook.
"""

import logging
import pickle
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

from mmbpe.errors import Error
from mmbpe.runtime import profiling, progress
from mmbpe.runtime.budget import Needs, RunOptions, Shares, share_machine, why_fewer_workers
from mmbpe.runtime.interrupts import next_from
from mmbpe.runtime.pool.pool import Pool, Result, Task
from mmbpe.runtime.pool.worker import Fork, Message, can_fork, new_worker, pickled_job, send_pickled

Worker = TypeVar("Worker")

log = logging.getLogger(__name__)


class Dispatcher(Generic[Worker, Task]):
    """Gives each task to the first worker that is idle, even while the driver's main thread is not.

    The main thread offers tasks, and a worker's listening thread says when it is idle.
    """

    def __init__(self, begin: Callable[[Worker, Task], None]) -> None:
        self._begin = begin
        self._lock = threading.Lock()
        self._idle: deque[Worker] = deque()
        self._waiting: deque[Task] = deque()
        self._running: dict[Worker, Task] = {}

    def offer(self, task: Task) -> None:
        with self._lock:
            self._waiting.append(task)
        self._match()

    def free(self, worker: Worker) -> Task | None:
        """Returns the task that it had."""
        with self._lock:
            task = self._running.pop(worker, None)
            self._idle.append(worker)
        self._match()
        return task

    def lose(self, worker: Worker) -> Task | None:
        """Returns the task that it had."""
        with self._lock:
            if worker in self._idle:
                self._idle.remove(worker)
            return self._running.pop(worker, None)

    def withdraw(self) -> int:
        """Drop the tasks that have not begun, and return how many they were."""
        with self._lock:
            count = len(self._waiting)
            self._waiting.clear()
            return count

    def _match(self) -> None:
        with self._lock:
            if not (self._idle and self._waiting):
                return
            worker, task = self._idle.popleft(), self._waiting.popleft()
            self._running[worker] = task
        self._begin(worker, task)


class _Request(NamedTuple):
    task: Any
    pickled: bytes


class _Reply(NamedTuple):
    request: _Request | None  # None for progress, and for the death of an idle worker
    body: Any
    is_death: bool = False


class _Worker:
    def __init__(
        self,
        dispatcher: Dispatcher["_Worker", _Request],
        inbox: "queue.SimpleQueue[_Reply]",
        workers: int,
        needs: Needs,
    ) -> None:
        self.process = new_worker(workers, needs.inherited)
        assert self.process.stdin and self.process.stdout
        self._requests, self._replies = self.process.stdin, self.process.stdout
        self._dispatcher, self._inbox = dispatcher, inbox
        dispatcher.free(self)

    def listen(self) -> None:
        threading.Thread(target=self._forward_replies, daemon=True).start()

    def begin(self, request: _Request) -> None:
        self.send_pickled(Message.TASK, request.pickled)

    def send_pickled(self, kind: Message, body: bytes) -> None:
        with suppress(OSError, ValueError):  # it is dead, or stopped
            send_pickled(self._requests, kind, body)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        with suppress(OSError):
            self._requests.close()

    def _forward_replies(self) -> None:
        try:
            with suppress(EOFError, pickle.UnpicklingError), self._replies:
                while True:
                    kind, body = pickle.load(self._replies)
                    body = pickle.loads(body)
                    done = self._dispatcher.free(self) if kind is Message.OUTCOME else None
                    self._inbox.put(_Reply(done, body))
        finally:
            self._inbox.put(_Reply(self._dispatcher.lose(self), self._death(), is_death=True))

    def _death(self) -> Error:
        self.process.kill()
        status = self.process.wait()
        how = f"was killed by signal {-status}" if status < 0 else f"died with status {status}"
        return Error(
            f"A worker process {how}, perhaps for lack of memory. Run the same command again to "
            "go on from here, with a lower --memory if it recurs."
        )


class ProcessPool(Pool):
    """Worker processes, or the driver itself where the budget or the job allows only one worker."""

    def __init__(self, options: RunOptions, needs: Needs) -> None:
        self._started: list[_Worker] = []
        self._workers_before = 0
        super().__init__(options, needs)

    @property
    def has_results_waiting(self) -> bool:
        while not self._inbox.empty():
            self._take(self._inbox.get())
        return bool(self._finished)

    def stop(self) -> None:
        for worker in self._started:
            worker.process.kill()
        while self._started:
            self._started.pop().stop()

    def _start(self, needs: Needs) -> Shares:
        self.stop()
        self._inbox: queue.SimpleQueue[_Reply] = queue.SimpleQueue()
        self._dispatcher = Dispatcher(_Worker.begin)
        self._finished: deque[_Reply] = deque()
        shares = share_machine(self._options, needs)
        if shares.workers != self._workers_before:
            self._workers_before = shares.workers
            if why := why_fewer_workers(self._options, needs, shares.workers):
                log.info(why)
        if shares.workers > 1 and can_fork():
            for module in needs.imports:
                import_module(module)
        while shares.workers > 1 and len(self._started) < shares.workers:
            self._started.append(_Worker(self._dispatcher, self._inbox, shares.workers, needs))
        for worker in self._started:  # only now, since a process with threads is not forked
            worker.listen()
        return shares

    def _run(
        self, job: Callable[[Task], Result], tasks: Iterator[Task], ahead: bool
    ) -> Iterator[tuple[Task, Result | Exception]]:
        if not self._started:
            yield from ((task, job(task)) for task in tasks)
            return
        most, under_way = len(self._started) * (2 if ahead else 1), 0

        def fill() -> None:
            nonlocal under_way
            for task in islice(tasks, most - under_way):
                self._dispatcher.offer(_Request(task, pickle.dumps(task, pickle.HIGHEST_PROTOCOL)))
                under_way += 1

        self._send_job(job)
        fill()  # they load the job while the first tasks are planned
        while under_way:
            while not self.has_results_waiting:
                self._take(next_from(self._inbox))
            request, outcome, is_death = self._finished.popleft()
            if request is None:  # it died while idle
                raise outcome
            under_way -= 1 + (self._dispatcher.withdraw() if is_death else 0)
            if not profiling.failed(outcome):
                fill()  # before the driver turns to the result
            yield request.task, outcome
        self._send_job(None)  # frees what the job holds

    def _send_job(self, job: object) -> None:
        are_forks = all(isinstance(worker.process, Fork) for worker in self._started)
        # Once, since it may hold a vocabulary.
        pickled = pickled_job(job, self._needs.inherited if are_forks else ())
        for worker in self._started:
            worker.send_pickled(Message.JOB, pickled)

    def _take(self, reply: _Reply) -> None:
        if reply.request or reply.is_death:
            self._finished.append(reply)
        else:
            progress.advance(reply.body)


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
