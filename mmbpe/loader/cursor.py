"""One rank's place in the order that all ranks share."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmbpe.errors import UsageError, require_at_least
from mmbpe.loader.plan import OrderPlan
from mmbpe.loader.rows import Sample
from mmbpe.loader.schedule import Schedule
from mmbpe.runtime.arrays import Int64s, Integers
from mmbpe.runtime.integrity import Json

_SAMPLES_PLANNED_AT_ONCE = 8192


class OrderCursor:
    """A position counts the samples of all ranks. `end` is None for an endless run."""

    def __init__(
        self, plan: OrderPlan, batch_size: int, rank: int, world_size: int, epochs: int | None
    ) -> None:
        self.batch_size, self.rank, self.world_size = batch_size, rank, world_size
        self.global_batch = self.stride = batch_size * world_size
        self._first_plan, self._epochs = plan, epochs
        self._start(plan, plan.first_schedule, 0, 0)

    def load(self, state: Mapping[str, Any], new_mix: bool = False) -> None:
        plan, schedule, position = self._first_plan.resumed(state, new_mix, self._epochs)
        step = state.get("step", self._steps_in(position))  # 0.2.0 saved none
        require_at_least(0, "The state's step", step)
        self._start(plan, schedule, position, step)

    def state(self, position: int) -> Json:
        if self.end is not None:  # padding takes no place in the order
            position = min(position, max(self.end, self.loaded_at))
        step = self.first_step + self._steps_in(position - self.loaded_at)
        return self.plan.state(self.schedule, position) | {"step": step}

    def seek(self, position: int) -> None:
        self.position = position
        self._planned: list[list[Sample]] = []  # the coming batches, the next one last

    def read(self, boundaries: bool) -> tuple[Integers, ...]:
        """The next batch. There must be one."""
        if not self._planned:
            steps = np.arange(max(_SAMPLES_PLANNED_AT_ONCE // self.batch_size, 1), dtype=np.int64)
            self._planned = self.samples(self._before_end(self.position + steps * self.stride))
            self._planned.reverse()
        batch = self.plan.rows.read(self._planned[-1], self.batch_size, boundaries)
        self._planned.pop()
        self.position += self.stride
        return batch

    def samples(self, steps: Int64s) -> list[list[Sample]]:
        """This rank's, for the steps that begin at these positions. The last may be short."""
        size = self.batch_size
        positions = np.add.outer(steps + self.rank * size, np.arange(size)).ravel()
        caches, rows = self.schedule.locate(self._before_end(positions))
        caches = self._numbers[caches]
        addresses = self.plan.rows.addresses(caches, rows)
        samples = list(zip(caches.tolist(), addresses.tolist(), strict=True))
        return [samples[first : first + size] for first in range(0, len(steps) * size, size)]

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

    def _start(self, plan: OrderPlan, schedule: Schedule, position: int, step: int) -> None:
        self.plan, self.schedule = plan, schedule
        self.loaded_at, self.first_step = position, step
        self.end = None if self._epochs is None else schedule.phases[-1].end(self._epochs)
        numbers = {name: number for number, name in enumerate(plan.names)}
        self._numbers = np.array([numbers.get(name, -1) for name, _ in schedule.caches])
        self.seek(position)

    def _steps_in(self, samples: int) -> int:
        return -(-samples // self.global_batch)

    def _before_end(self, positions: Int64s) -> Int64s:
        return positions if self.end is None else positions[positions < self.end]
