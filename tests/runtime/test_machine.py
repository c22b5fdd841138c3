"""What a container leaves of the machine."""

from types import SimpleNamespace

import psutil
import pytest

from mmbpe.runtime import budget
from mmbpe.runtime.sizes import GIB, MIB


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def lay_out(own, files):
        for name, content in {"own": own, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    monkeypatch.setattr(budget, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(budget, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GIB))
    return lay_out


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            "0::/job/step",
            {
                "job/step/memory.max": "max",
                "job/memory.max": GIB,
                "job/memory.current": 600 * MIB,
                "job/memory.stat": f"anon 1\ninactive_file {100 * MIB}",
                "job/cpu.max": "50000 100000",
            },
        ),
        (
            "4:memory:/gone\n3:cpu,cpuacct:/gone",
            {
                "memory/memory.limit_in_bytes": GIB,
                "memory/memory.usage_in_bytes": 600 * MIB,
                "memory/memory.stat": f"total_inactive_file {100 * MIB}",
                "cpu/cpu.cfs_quota_us": 100000,
                "cpu/cpu.cfs_period_us": 100000,
            },
        ),
    ],
)
def test_a_container_limits_memory_and_cores(cgroups, own, files):
    cgroups(own, files)
    assert (budget.available_memory(), budget.usable_cores()) == (524 * MIB, 1)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("active", "inactive", "shared", "dirty", "writeback", "free"),
    [
        (1900, 0, 0, 0, 0, 2008),
        (1000, 400, 500, 0, 0, 1508),
        (1000, 900, 0, 300, 100, 1608),
        (10, 0, 1890, 30, 0, 108),  # the counters are not read at one instant
    ],
)
def test_clean_page_cache_is_free(
    cgroups, version, active, inactive, shared, dirty, writeback, free
):
    sizes = [40, active + inactive + shared, active, inactive, shared, dirty, writeback]
    if version == 2:
        own, limit, usage, stat = "0::/", "memory.max", "memory.current", "memory.stat"
        names = [
            "anon",
            "file",
            "active_file",
            "inactive_file",
            "shmem",
            "file_dirty",
            "file_writeback",
        ]
    else:
        own = "4:memory:/"
        limit, usage, stat = (
            f"memory/memory.{n}" for n in ("limit_in_bytes", "usage_in_bytes", "stat")
        )
        names = ["rss", "cache", "active_file", "inactive_file", "shmem", "dirty", "writeback"]
        names = [f"total_{name}" for name in names]
    lines = "\n".join(f"{name} {size * MIB}" for name, size in zip(names, sizes, strict=True))
    cgroups(own, {limit: 2 * GIB, usage: 1940 * MIB, stat: lines})
    assert budget.available_memory() == free * MIB


@pytest.mark.parametrize(
    ("most", "high", "free"),
    [("max", GIB, 924), (2 * GIB, GIB, 924), (GIB, "max", 924), ("max", 50 * MIB, 0)],
)
def test_the_lower_of_the_two_limits_holds(cgroups, most, high, free):
    files = {"memory.max": most, "memory.high": high, "memory.current": 100 * MIB}
    cgroups("0::/job/step", {f"job/{name}": size for name, size in files.items()})
    assert budget.available_memory() == free * MIB
