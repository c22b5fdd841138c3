"""How a job is run. None of this changes its result."""

from collections.abc import Iterable
from dataclasses import dataclass

from mmbpe.errors import require_at_least
from mmbpe.runtime.sizes import parse_size


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    memory: int | str | None = None
    workers: int | None = None
    ray: str | None = None
    progress: bool = False

    def __post_init__(self) -> None:
        require_at_least(1, "--workers", self.workers)
        if self.memory is not None:
            parse_size(self.memory, "--memory")


def strings(value: str | Iterable[str]) -> tuple[str, ...]:
    """A repeatable option's values. One string is one value, not its characters."""
    return (value,) if isinstance(value, str) else tuple(value)
