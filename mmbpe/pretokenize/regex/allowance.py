"""How much work a backtracking regex may do, which is in proportion to the text that it passes."""

import time
from functools import cache

# In seconds of this thread's CPU time, which leaves out sleep, suspension and others' work.
_GRACE = 2.0
_PER_CHARACTER_PASSED = 30e-6  # a hundred times what an ordinary regex takes
_PER_CHARACTER_AND_NODE = 0.1e-6
_PER_CHARACTER_AHEAD = 2e-6  # one attempt may read all the rest, and be started over
_SECONDS_BETWEEN_CHECKS = 0.1
_YARDSTICK_ADDITIONS, _YARDSTICK_SECONDS = 10**6, 0.025


class WorkAllowance:
    """For one batch, in one thread. Quick text saves up nothing, so a stall shows at once."""

    def __init__(self) -> None:
        self._debt = self._earned = 0.0
        self._cpu_time: float | None = None
        self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS

    def earn(self, characters: int, nodes: int) -> None:
        """A regex with so many nodes in its tree has passed so many characters."""
        self._earned += characters * (_PER_CHARACTER_PASSED + nodes * _PER_CHARACTER_AND_NODE)

    def is_spent(self, characters_ahead: int) -> bool:
        if time.monotonic() < self._next_check:  # the CPU's clock costs a system call
            return False
        before, self._cpu_time = self._cpu_time, time.thread_time()
        if before is not None:
            self._debt = max(0, self._debt + (self._cpu_time - before) / _slowness() - self._earned)
        self._earned = 0
        self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
        return self._debt > _GRACE + characters_ahead * _PER_CHARACTER_AHEAD


@cache
def _slowness() -> float:
    """How many times slower this machine is than one that the limits were chosen for."""
    started = time.thread_time()
    sum(range(_YARDSTICK_ADDITIONS))
    return max(1, (time.thread_time() - started) / _YARDSTICK_SECONDS)
