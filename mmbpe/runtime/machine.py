"""What the machine, and any container around this process, has to offer."""

import math
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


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
