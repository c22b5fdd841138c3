"""What the machine, and any container around this process, has to offer."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def available_memory() -> int:
    """What this process could still allocate, within the machine and any container around it."""
    import psutil

    available = [psutil.virtual_memory().available]
    for folder in _cgroup_folders("memory"):
        for limit, usage, reclaimable in (
            ("memory.max", "memory.current", "inactive_file"),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ):
            with suppress(OSError, ValueError):  # no such file, or "max"
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                available.append(room + int(stat.get(reclaimable, 0)))
    return max(min(available), 0)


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
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(name.lstrip("/"))
                root = _CGROUP_ROOT / controller if controllers else _CGROUP_ROOT
                yield from (root / folder for folder in (group, *group.parents))
