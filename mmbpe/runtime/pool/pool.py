"""The one map that every job runs on, whether in this process, in workers or on a cluster."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

from mmbpe.errors import Error
from mmbpe.runtime import budget, profiling
from mmbpe.runtime.budget import Needs, RunOptions, Shares, Shortfall, raised_by

Task = TypeVar("Task")
Result = TypeVar("Result")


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
        error.
        """
        feed = _Feed(iter(tasks))
        while True:
            yield from self._until_failure(job, feed, ahead)
            if not feed.failures:
                return
            needs = feed.take_shortfalls(self._needs)
            try:
                self.shares = self._start(needs)
            except Error as refusal:
                raise Error(f"{refusal} {budget.SO_FAR}") from None
            self._needs = needs

    def _until_failure(
        self, job: Callable[[Task], Result], feed: "_Feed[Task]", ahead: bool
    ) -> Iterator[tuple[Task, Result]]:
        guarded = partial(_guarded, job, self.shares)
        measured = profiling.measuring(guarded, on_cluster=self._options.ray is not None)
        for task, reported in self._run(measured, feed, ahead):
            outcome = profiling.collected(reported)
            if isinstance(outcome, Exception):
                feed.failures.append(outcome)
                feed.again.append(task)
            else:
                yield task, outcome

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
    """The tasks to run again, then the new ones. It runs dry while there is a failure to handle."""

    def __init__(self, fresh: Iterator[Task]) -> None:
        self._fresh = fresh
        self.again: list[Task] = []
        self.failures: list[Exception] = []

    def take_shortfalls(self, needs: Needs) -> Needs:
        """`needs`, raised to meet the failures. One that is no lack of memory is raised itself."""
        while self.failures:
            if not isinstance(failure := self.failures.pop(0), Shortfall):
                raise failure
            needs = raised_by(failure, needs)
        return needs

    def __next__(self) -> Task:
        if not self.failures:
            try:
                return self.again.pop(0) if self.again else next(self._fresh)
            except StopIteration:
                pass
            except Exception as error:
                self.failures.append(error)
        raise StopIteration


def _guarded(job: Callable[[Task], Result], shares: Shares, task: Task) -> Result | Exception:
    """A job as a worker runs it: within its share of memory, with a failure as a value."""
    try:
        with budget.within(shares):
            return job(task)
    except Shortfall as shortfall:
        return Shortfall(shortfall.size, shortfall.reason)  # without the frames and their data
    except (Error, OSError, MemoryError) as error:
        return error
    except Exception:  # a bug; as text, since not every exception survives pickling
        return RuntimeError(f"A task failed:\n{traceback.format_exc()}")
