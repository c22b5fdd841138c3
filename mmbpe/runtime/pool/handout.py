"""Gives each task to the first worker that is idle, even while the driver's main thread is not."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

Worker = TypeVar("Worker")
Task = TypeVar("Task")


class Handout(Generic[Worker, Task]):
    """The main thread offers tasks, and a worker's listening thread says when it is idle."""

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
