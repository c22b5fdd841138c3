"""The one map that every job runs on, whether in this process, in workers or on a cluster."""

import logging
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from mmbpe.errors import Error
from mmbpe.runtime import budget
from mmbpe.runtime.budget import Needs, PastLimit, Shares, Shortfall, Unmet, raised_by
from mmbpe.runtime.profiling import profiles
from mmbpe.runtime.run_options import RunOptions

Task = TypeVar("Task")
Result = TypeVar("Result")

log = logging.getLogger(__name__)


class Pool(ABC):
    def __init__(self, options: RunOptions, needs: Needs) -> None:
        self._options, self._needs = options, needs
        self.shares = self._start(needs)

    @property
    def spare_in_driver(self) -> int:
        """What the driver may allocate beyond the least that the job needs there."""
        return self.shares.driver - self._needs.driver

    @property
    def has_results_waiting(self) -> bool:
        """Whether the running `map` is known to have another task finished."""
        return False

    def map(
        self, job: Callable[[Task], Result], tasks: Iterable[Task], *, ahead: bool = False
    ) -> Iterator[tuple[Task, Result]]:
        """Yield `(task, job(task))` for each task, in the order that they finish.

        `tasks` is drawn only as workers fall idle. With `ahead`, one more for each worker may be,
        so that none waits while the caller deals with a result.

        A worker keeps its copy of `job` between tasks, so a job may hold tables. A task must be
        safe to run again: that happens when it needs more memory, or when a cluster loses its
        worker. When a task or `tasks` raises, the tasks under way are still yielded before the
        error. When a task needs more than the budget, all tasks that fit are, so that the error can
        name a budget that does for the whole job.
        """
        feed = _Feed(iter(tasks))
        while True:
            yield from self._until_setback(job, feed, ahead)
            if not feed.setbacks:
                return
            needs = feed.take_shortfalls(self._needs)
            try:
                self.shares = self._start(needs)
            except Error:
                break
            self._needs = needs

        log.info("Too little memory %s. Reading on, to find the whole need.", needs.reason)
        self.shares = self._start(self._needs)
        too_large: list[Task] = []
        while feed.again:
            too_large += feed.again
            feed.again.clear()
            yield from self._until_setback(job, feed)
            needs = feed.take_shortfalls(needs)
        unmet = self._measure(job, too_large)
        try:
            self._start(raised_by(unmet, needs))
        except Error as refusal:
            raise Error(f"{refusal}{budget.UNREAD_NOTE * unmet.unread}") from None
        raise Error(f"Memory was short {needs.reason}, and is free now. Run the command again.")

    def _until_setback(
        self, job: Callable[[Task], Result], feed: "_Feed[Task]", ahead: bool = False
    ) -> Iterator[tuple[Task, Result]]:
        guarded = _Guarded(job, self.shares)
        measured = profiles.measuring(guarded, on_cluster=self._options.ray is not None)
        for task, reported in self._run(measured, feed, ahead):
            outcome = profiles.collected(reported)
            if isinstance(outcome, Exception):
                feed.setbacks.append(outcome)
                feed.again.append(task)
            else:
                yield task, outcome

    def _measure(self, job: Callable[[Task], Result], tasks: list[Task]) -> Unmet:
        """Run tasks that cannot succeed, with all the room there is, to see how much they need."""
        if self._options.ray is None:
            reserve = budget.largest_reserve(self._options, self._needs)
            with suppress(Error):  # with no --memory, the budget is what is free just now
                self.shares = self._start(replace(self._needs, reserve=reserve))
        feed, total = _Feed(iter(tasks)), Unmet()
        for _, unmet in self._until_setback(_Measuring(job), feed):
            total.add(unmet.size, unmet.reason, unread=unmet.unread)
        feed.take_shortfalls(self._needs)
        return total

    @abstractmethod
    def stop(self) -> None:
        """End the workers, busy or not."""

    @abstractmethod
    def _start(self, needs: Needs) -> Shares:
        """Replace any workers with as many as `needs` allows, or refuse the budget."""

    @abstractmethod
    def _run(
        self, job: Callable[[Task], Result], tasks: Iterator[Task], ahead: bool
    ) -> Iterator[tuple[Task, Result | Exception]]:
        """Run every task that `tasks` gives. A lost worker is an exception among the outcomes."""


class _Feed(Iterator[Task]):
    """The tasks to run again, then the new ones. It runs dry while there is a setback to handle."""

    def __init__(self, fresh: Iterator[Task]) -> None:
        self._fresh = fresh
        self.again: list[Task] = []
        self.setbacks: list[Exception] = []

    def take_shortfalls(self, needs: Needs) -> Needs:
        """`needs`, raised to meet the setbacks. One that is no lack of memory is raised itself."""
        while self.setbacks:
            if not isinstance(setback := self.setbacks.pop(0), Shortfall):
                raise setback
            needs = raised_by(setback, needs)
        return needs

    def __next__(self) -> Task:
        if not self.setbacks:
            try:
                return self.again.pop(0) if self.again else next(self._fresh)
            except StopIteration:
                pass
            except Exception as error:
                self.setbacks.append(error)
        raise StopIteration


@dataclass
class _Measuring(Generic[Task, Result]):
    """A job that gives what it lacked, in place of its result."""

    job: Callable[[Task], Result]

    def __call__(self, task: Task) -> Unmet:
        with budget.measuring() as unmet:
            try:
                self.job(task)
            except Shortfall as shortfall:
                unmet.add(shortfall.size, shortfall.reason, unread=True)
            except Error as error:
                if isinstance(error, PastLimit) or not unmet.size:
                    raise
                unmet.unread = True  # it may come only from what was passed over
        return unmet


@dataclass
class _Guarded(Generic[Task, Result]):
    """A job as a worker runs it: within its share of memory, with a failure as a value."""

    job: Callable[[Task], Result]
    shares: Shares

    def __call__(self, task: Task) -> Result | Exception:
        try:
            with budget.within(self.shares):
                return self.job(task)
        except Shortfall as shortfall:
            return Shortfall(shortfall.size, shortfall.reason)  # without the frames and their data
        except (Error, OSError, MemoryError) as error:
            return error
        except Exception:  # a bug; as text, since not every exception survives pickling
            return RuntimeError(f"A task failed:\n{traceback.format_exc()}")
