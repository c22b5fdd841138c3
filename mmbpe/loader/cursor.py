"""One rank's place in the order that the ranks share."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from mmbpe.corpus.sources.remote.client import outlasting_outages
from mmbpe.errors import UsageError, require_at_least
from mmbpe.loader.plan import OrderPlan, Place
from mmbpe.loader.read_ahead import ReadAhead
from mmbpe.loader.rows import Sample
from mmbpe.loader.schedule import Schedule
from mmbpe.runtime.arrays import Int64s, Integers
from mmbpe.runtime.integrity import Json

_SAMPLES_PLANNED_AT_ONCE = 8192


class _Course:
    """The schedules of a run from a place on, each worked out when it is first needed."""

    def __init__(self, plan: OrderPlan, place: Place, epochs: int | None) -> None:
        self._plan, self._first, self._epochs = plan, place.stage, epochs
        self._schedules = {place.stage: place.schedule}

    def stages_at(self, positions: Int64s | int) -> Int64s:
        stages = np.searchsorted(self._plan.starts, positions, "right") - 1
        return np.asarray(np.maximum(stages, self._first))

    def schedule(self, stage: int) -> Schedule:
        plan, known = self._plan, self._schedules
        for later in range(self._first + len(known), stage + 1):
            known[later] = plan.changed(known[later - 1], later, plan.starts[later], self._epochs)
        return known[stage]

    def end(self) -> int | None:
        """Where the last mix has had its epochs. They may cut off none that is still to come."""
        if (epochs := self._epochs) is None:
            return None
        plan, first = self._plan, self.schedule(self._first)
        end, seen = first.end(epochs), {name for name, _ in first.caches}
        for stage in range(self._first + 1, len(plan.stages)):
            (tokens, start, _), caches = plan.stages[stage], plan.caches_of(stage)
            seen |= caches.keys()
            if end >= start:
                # With weights and no paused cache, the end does not depend on where each stands.
                is_plain = len(plan.mixes[stage]) > 1 and seen == caches.keys()
                end = (
                    epochs * sum(caches.values()) if is_plain else self.schedule(stage).end(epochs)
                )
                end = max(end, start)
            if end <= start:
                raise UsageError(
                    f"With epochs={epochs}, the run ends after {end * plan.block_size:,} tokens, "
                    f"so the schedule's mix at {tokens:,} would give no row. Raise epochs or "
                    "leave it out, or make that change earlier."
                )
        return end


class OrderCursor:
    """One rank's place. A position counts the samples of all ranks; an endless run has no `end`."""

    def __init__(
        self, plan: OrderPlan, batch_size: int, rank: int, world_size: int, epochs: int | None
    ) -> None:
        self.batch_size, self.rank, self.world_size = batch_size, rank, world_size
        self.global_batch = self.stride = batch_size * world_size
        self._first_plan, self._epochs = plan, epochs
        self._start(plan, Place(plan.first_schedule, 0, 0), 0)

    def load(self, state: Mapping[str, Any], new_mix: bool = False) -> None:
        plan, place = self._first_plan.resumed(state, new_mix, self._epochs)
        step = state.get("step", self._steps_in(place.position))  # 0.2.0 saved none
        require_at_least(0, "The state's step", step)
        self._start(plan, place, step)

    def state(self, position: int) -> Json:
        if self.end is not None:  # padding takes no place in the order
            position = min(position, max(self.end, self.loaded_at))
        step = self.first_step + self._steps_in(position - self.loaded_at)
        stage = int(self._course.stages_at(position - 1))  # a change at `position` is still to come
        schedule = self._course.schedule(stage)
        state = self.plan.state(Place(schedule, stage, position)) | {"step": step}
        marks = schedule.marks(position, has_end=self.end is not None)
        return state | {"marks": marks} if marks else state

    def seek(self, position: int) -> None:
        self.position = position
        self._planned = deque[list[Sample]]()  # the coming batches
        self._ahead: ReadAhead | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_ahead": None}

    def read(self, boundaries: bool) -> tuple[Integers, ...]:
        """The next batch. There must be one."""
        if self.plan.rows.is_remote:
            batch = self._fetched(boundaries)
        else:
            batch = self.plan.rows.read(self._coming(0) or [], self.batch_size, boundaries)
        self._planned.popleft()
        self.position += self.stride
        return batch

    def samples(self, steps: Int64s) -> list[list[Sample]]:
        """This rank's, for the steps that begin at these positions. The last may be short."""
        size = self.batch_size
        positions = np.add.outer(steps + self.rank * size, np.arange(size)).ravel()
        positions = self._before_end(positions)
        caches, rows = np.empty_like(positions), np.empty_like(positions)
        stages = self._course.stages_at(positions)
        for stage in np.unique(stages).tolist():
            schedule, here = self._course.schedule(stage), stages == stage
            known, rows[here] = schedule.locate(positions[here])
            numbers = np.array([self._numbers.get(name, -1) for name, _ in schedule.caches])
            caches[here] = numbers[known]
        addresses = self.plan.rows.addresses(caches, rows)
        samples = list(zip(caches.tolist(), addresses.tolist(), strict=True))
        return [samples[first : first + size] for first in range(0, len(steps) * size, size)]

    @property
    def rows_per_epoch(self) -> int:
        return sum(self.plan.caches_of(int(self._course.stages_at(self.position))).values())

    @property
    def is_at_end(self) -> bool:
        return self.end is not None and self.position >= self.end

    def rows_from(self, position: int) -> int:
        assert self.end is not None
        return max(self.end - position, 0)

    def steps_from(self, position: int) -> int:
        return self._steps_in(self.rows_from(position))

    def position_of(self, step: int) -> int:
        if step < self.first_step:
            if self._steps_in(self.loaded_at) != self.first_step:
                raise UsageError(
                    f"Step {step} lies before a change of batch_size or world_size. Make a Loader "
                    "with those of that time."
                )
            return step * self.global_batch
        return self.loaded_at + (step - self.first_step) * self.global_batch

    def _start(self, plan: OrderPlan, place: Place, step: int) -> None:
        course = _Course(plan, place, self._epochs)
        self.end = course.end()
        self.plan, self._course, self.loaded_schedule = plan, course, place.schedule
        self.loaded_at, self.first_step = place.position, step
        self._numbers = {name: number for number, name in enumerate(plan.names)}
        self.seek(place.position)

    def _fetched(self, boundaries: bool) -> tuple[Integers, ...]:
        ahead, self._ahead = self._ahead, None  # after an error, the next call begins afresh
        with outlasting_outages():
            if not (ahead and ahead.can_go_on()):
                ahead = ReadAhead(self.plan.rows, self.batch_size, self.plan.block_size, boundaries)
            batch = ahead.read(self._coming)
        self._ahead = ahead
        return batch

    def _coming(self, step: int) -> list[Sample] | None:
        """Of the batch so many steps on, if the run has it."""
        while step >= len(self._planned):
            position = self.position + len(self._planned) * self.stride
            if self.end is not None and position >= self.end:
                return None
            steps = np.arange(self._steps_to_plan(position), dtype=np.int64)
            self._planned += self.samples(self._before_end(position + steps * self.stride))
        return self._planned[step]

    def _steps_to_plan(self, position: int) -> int:
        """None is planned far past a change, which may begin a search. A search passes over the
        rows of all ranks, so all of them count towards what is planned at once."""
        stage = int(self._course.stages_at(position))
        is_searched = self._course.schedule(stage).phases[-1].is_searched(position)
        steps = _SAMPLES_PLANNED_AT_ONCE // (self.stride if is_searched else self.batch_size)
        for start in self.plan.starts[stage + 1 : stage + 2]:
            steps = min(steps, (start - position) // self.stride)
        return max(steps, 1)

    def _steps_in(self, samples: int) -> int:
        return -(-samples // self.global_batch)

    def _before_end(self, positions: Int64s) -> Int64s:
        return positions if self.end is None else positions[positions < self.end]
