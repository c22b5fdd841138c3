"""Calls that mostly wait, many at a time, with their results in order."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from contextvars import ContextVar, copy_context
from typing import Any, Generic, TypeVar

MOST_THREADS = 64

Item = TypeVar("Item")
Result = TypeVar("Result")

_working_for = ContextVar[tuple["_Queue", ...]]("working_for", default=())


def stop_if_cancelled() -> None:
    """For a call that is about to wait long, though nobody may want its result any more."""
    if any(queue.is_cancelled for queue in _working_for.get()):
        raise CancelledError


class Calls(Generic[Item, Result]):
    """`prepare` is given one item at a time, in order. What it returns is called among others.

    A thread lives only while there is work, and is a daemon: unlike those of an executor, none
    holds up the exit while it waits for a server.
    """

    def __init__(
        self, prepare: Callable[[Item], Callable[[], Result]], threads: int = MOST_THREADS
    ) -> None:
        self._queue, self._futures = _Queue(prepare, threads), deque[Future[Result]]()

    def __len__(self) -> int:
        return len(self._futures)

    def cancel(self) -> None:
        """Begin no further call."""
        self._queue.is_cancelled = True
        self._queue.waiting.clear()

    __del__ = cancel

    def add(self, items: Iterable[Item]) -> None:
        for item in items:
            self._futures.append(future := Future[Result]())
            self._queue.waiting.append((item, future))
        self._queue.add_thread()

    def take(self) -> Result:
        """Wait for the result of the oldest item."""
        return self._futures.popleft().result()

    def has_failed(self, count: int) -> bool:
        """Whether one of the oldest `count` has already."""
        oldest = zip(range(count), self._futures, strict=False)
        return any(future.done() and future.exception() for _, future in oldest)


class _Queue:
    """The threads' side, which does not keep its `Calls` alive."""

    def __init__(self, prepare: Callable[[Any], Callable[[], Any]], threads: int) -> None:
        self.waiting = deque[tuple[Any, Future[Any]]]()
        self._prepare, self._free, self._context = prepare, threads, copy_context()
        self._counting, self._preparing = threading.Lock(), threading.Lock()
        self.is_cancelled = False

    def add_thread(self) -> None:
        with self._counting:
            if not (self.waiting and self._free):
                return
            self._free -= 1
        run = self._context.copy().run
        threading.Thread(target=run, args=[self._work], name="mmbpe-call", daemon=True).start()

    def _work(self) -> None:
        _working_for.set((*_working_for.get(), self))
        while self._call_next():
            pass

    def _call_next(self) -> bool:
        future = None
        try:
            with self._preparing:
                with self._counting:
                    try:
                        item, future = self.waiting.popleft()
                    except IndexError:
                        self._free += 1
                        return False
                call = self._prepare(item)
            self.add_thread()
            future.set_result(call())
        except BaseException as error:
            assert future is not None
            future.set_exception(error)
        return True


def map_in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int = MOST_THREADS
) -> Iterator[Result]:
    """As `map`. It holds at most twice as many results as it has threads."""
    calls = Calls[Item, Result](lambda item: lambda: function(item), threads)
    try:
        for item in items:
            if len(calls) == 2 * threads:
                yield calls.take()
            calls.add([item])
        while calls:
            yield calls.take()
    finally:
        calls.cancel()
