"""How a job is run: its options, and the shares of memory and cores for the driver and workers."""

import math
import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from mmbpe.errors import Error, require_at_least
from mmbpe.runtime.sizes import MIB, counted, format_size, parse_size, size_option

# What a process takes before any work: Python, numpy, the kernels and the allocator's slack.
PROCESS_BYTES = 40 * MIB
SO_FAR = "That is for the input so far: a longer record or word further on would need more."
_SHARE_OF_AVAILABLE = 0.75
_AMPLE = 4  # times the spare memory that is granted must be left over
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """None of these changes a job's result."""

    memory: int | str | None = None
    workers: int | None = None
    ray: str | None = None
    progress: bool = False

    def __post_init__(self) -> None:
        require_at_least(1, "--workers", self.workers)
        if self.memory is not None:
            parse_size(self.memory, "--memory")


@dataclass(frozen=True, kw_only=True)
class Needs:
    """The least memory that a job works in, beyond what the processes themselves take."""

    driver: int
    tables: int  # in each worker, for what is faster when larger
    reserve: int = 0  # in each worker, for what the input dictates: see `claim`
    spare: int = 0  # in each worker, for speed. It gets that, a half, a quarter or none.
    copied: int = 0  # the part of `driver` that `tables` counts again, and a lone worker shares
    shared: int = 0  # the part of a worker process that is the driver's own pages
    imports: tuple[str, ...] = ()  # what the driver loads before it forks, so that no worker has to
    inherited: tuple[object, ...] = ()  # what never changes, so that a fork need not be sent it
    most_workers: int | None = None  # as many as the job can keep busy
    reason: str = ""  # what makes the need unusual, as in "for the pages of a.parquet"

    @property
    def total(self) -> int:
        """With a lone worker."""
        return self.driver - self.copied + self.tables + self.reserve


@dataclass(frozen=True)
class Shares:
    """What each process may allocate, part by part as in `Needs`. A lone worker is the driver."""

    workers: int
    driver: int
    tables: int
    reserve: int
    spare: int = 0


class Shortfall(Exception):
    """A task needs a larger reserve. The pool runs it again with one, on fewer workers."""

    def __init__(self, size: int, reason: str) -> None:
        super().__init__(size, reason)
        self.size, self.reason = size, reason


class PastLimit(Error):
    """Input that no budget would do for."""


_shares: ContextVar[Shares | None] = ContextVar("shares", default=None)


@contextmanager
def within(shares: Shares) -> Iterator[None]:
    """Make `claim` and `table_memory` answer from `shares` inside the block."""
    token = _shares.set(shares)
    try:
        yield
    finally:
        _shares.reset(token)


def claim(size: int, reason: str) -> None:
    """Declare, before allocating, that the input makes this task hold `size` bytes in all.

    `reason` completes "The memory budget is too small ...". Outside a job, all is granted.
    """
    shares = _shares.get()
    if shares is not None and size > shares.reserve:
        raise Shortfall(size, reason)


def claimable() -> int:
    """The most that `claim` would grant."""
    shares = _shares.get()
    return sys.maxsize if shares is None else shares.reserve


def spare_memory() -> int:
    """How much of `Needs.spare` the running task was granted."""
    shares = _shares.get()
    return 0 if shares is None else shares.spare


def table_memory() -> int:
    """What the running task may spend on tables. It can shrink when a task is run again."""
    shares = _shares.get()
    assert shares is not None, "only a task has tables"
    return shares.tables


@contextmanager
def alone_in_budget(options: RunOptions, needs: Needs) -> Iterator[None]:
    """For work in the driver before any worker starts: `claim` may take all that `needs` leaves."""
    reserve = budget_of(options) - PROCESS_BYTES - (needs.total - needs.reserve)
    if reserve < needs.reserve:
        raise too_small(options, needs)
    try:
        with within(Shares(1, needs.driver, needs.tables, reserve)):
            yield
    except Shortfall as shortfall:
        raise Error(f"{too_small(options, raised_by(shortfall, needs))} {SO_FAR}") from None


def raised_by(shortfall: Shortfall, needs: Needs) -> Needs:
    if shortfall.size < needs.reserve:
        return needs
    return replace(needs, reserve=shortfall.size, reason=shortfall.reason)


def share_machine(options: RunOptions, needs: Needs) -> Shares:
    """As many workers as fit in the budget together, with what is left shared by need."""
    budget = budget_of(options)
    wanted = options.workers or usable_cores()
    for workers in range(min(wanted, max(needs.most_workers or wanted, 1)), 0, -1):
        room = budget - PROCESS_BYTES * (1 if workers == 1 else workers + 1)
        room += needs.shared * workers * (workers > 1)
        driver = needs.driver - needs.copied * (workers == 1)
        least = driver + workers * (needs.tables + needs.reserve)
        if least <= room:
            offers = (needs.spare, needs.spare // 2, needs.spare // 4, 0)
            spare = next(each for each in offers if _AMPLE * workers * each <= room - least)
            room -= workers * spare
            parts = (driver, needs.tables, needs.reserve)
            driver, tables, reserve = (part * room // least for part in parts)
            return Shares(workers, driver, tables, reserve, spare)
    raise too_small(options, needs)


def why_fewer_workers(options: RunOptions, needs: Needs, workers: int) -> str | None:
    """None if as many run as were asked for, or as the input is worth when none were."""
    wanted = options.workers or usable_cores()
    useful = min(wanted, max(needs.most_workers or wanted, 1))
    if workers < useful:
        each = PROCESS_BYTES - needs.shared + needs.tables + needs.reserve
        enough = size_option(PROCESS_BYTES + needs.driver + useful * each)
        short = f"memory is short {needs.reason}".rstrip()
        why = f"{short}. For {useful}, give --memory {enough}"
    elif workers < (options.workers or 0):
        why = "the input is too small for more"
    else:
        return None
    return f"Running {counted(workers, 'worker')} of {wanted}: {why}."


def too_small(options: RunOptions, needs: Needs) -> Error:
    budget = "The available memory" if options.memory is None else "The memory budget"
    return Error(
        f"{budget}, {format_size(budget_of(options))}, is too small{needs.reason and ' '}"
        f"{needs.reason}. The least that would do is "
        f"--memory {size_option(PROCESS_BYTES + needs.total)}."
    )


def budget_of(options: RunOptions) -> int:
    if options.memory is not None:
        return parse_size(options.memory, "--memory")
    return int(available_memory() * _SHARE_OF_AVAILABLE)


class _MemoryFiles(NamedTuple):
    limits: tuple[str, ...]
    usage: str
    cache: tuple[str, ...]  # these and the next are lines of memory.stat
    unwritten: tuple[str, ...]


_MEMORY_FILES = (
    _MemoryFiles(  # version 2, which throttles a group above `memory.high` almost to a stop
        ("memory.max", "memory.high"),
        "memory.current",
        ("active_file", "inactive_file"),
        ("file_dirty", "file_writeback"),
    ),
    _MemoryFiles(  # version 1, whose soft limit holds nothing back while the machine has room
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
        ("total_dirty", "total_writeback"),
    ),
)


def available_memory() -> int:
    """What this process could still allocate, within the machine and any container around it."""
    import psutil

    available = [psutil.virtual_memory().available]
    for folder in _cgroup_folders("memory"):
        for files in _MEMORY_FILES:
            available += _room_under_limits(folder, files)
    return max(min(available), 0)


def _room_under_limits(folder: Path, files: _MemoryFiles) -> Iterator[int]:
    """Page cache counts as free where the system can drop it at once.

    Shared memory and tmpfs cannot be dropped. They are part of `file` and `cache`, but not of the
    two lists that are read here.
    """
    stat: Counter[str] = Counter()
    with suppress(OSError, ValueError):
        for name, size in map(str.split, (folder / "memory.stat").read_text().splitlines()):
            stat[name] = int(size)
    clean = sum(stat[name] for name in files.cache) - sum(stat[name] for name in files.unwritten)
    for limit in files.limits:
        with suppress(OSError, ValueError):  # no such file, or "max"
            room = int((folder / limit).read_text()) - int((folder / files.usage).read_text())
            yield room + max(clean, 0)


def usable_cores() -> int:
    """The cores that this process may run on, within any container's CPU quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    for folder in _cgroup_folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                text = " ".join((folder / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    cores.append(math.ceil(quota / period))
    return min(cores)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's control groups, version 1 or 2, and all the groups above them."""
    with suppress(OSError):
        for line in os.fsdecode(_OWN_CGROUPS.read_bytes()).splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(name.lstrip("/"))
                root = _CGROUP_ROOT / controller if controllers else _CGROUP_ROOT
                yield from (root / folder for folder in (group, *group.parents))
