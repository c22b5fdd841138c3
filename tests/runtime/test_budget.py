"""The budget's default, and the pool's way with tasks that fail or need more."""

import functools
import os
from types import SimpleNamespace

import psutil
import pytest

import mmbpe
from mmbpe.runtime import budget, machine
from mmbpe.runtime.budget import Needs
from mmbpe.runtime.pool.start import start_workers
from mmbpe.runtime.run_options import RunOptions
from mmbpe.runtime.sizes import GIB, MIB, parse_size

NEEDS = Needs(driver=10 * MIB, tables=10 * MIB, reserve=10 * MIB)


@pytest.mark.parametrize(
    ("text", "size"), [("512M", 512 * MIB), ("1.5GiB", 1536 * MIB), ("2 gb", 2 * GIB), (99, 99)]
)
def test_sizes(text, size):
    assert parse_size(text, "--memory") == size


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
def test_a_container_limits_memory_and_cores(tmp_path, monkeypatch, own, files):
    for name, content in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GIB))
    assert (machine.available_memory(), machine.usable_cores()) == (524 * MIB, 1)


@pytest.mark.parametrize(("memory", "workers"), [("100M", 1), ("200M", 2), ("1G", 8)])
def test_workers_give_way_to_the_budget(memory, workers):
    shares = budget.share_machine(RunOptions(memory=memory, workers=8), NEEDS)
    assert shares.workers == workers
    processes = 1 if workers == 1 else workers + 1
    used = shares.driver + workers * (shares.tables + shares.reserve)
    assert used + processes * budget.PROCESS_BYTES <= parse_size(memory, "")


def claiming(size):
    return functools.partial(budget.claim, reason=f"for {size} MiB")


def test_a_task_that_needs_more_runs_again_on_fewer_workers():
    with start_workers(RunOptions(memory="256M", workers=2), NEEDS) as pool:
        assert pool.shares.workers == 2
        sizes = [MIB, 150 * MIB, 2 * MIB, 3 * MIB]
        assert sorted(size for size, _ in pool.map(claiming(150), sizes)) == sorted(sizes)
        assert pool.shares.workers == 1
        with pytest.raises(mmbpe.Error, match=r"too small for 300 MiB.*--memory 360M"):
            list(pool.map(claiming(300), [300 * MIB]))


def test_a_worker_that_dies_is_an_error_and_leaves_no_other():
    others = set(psutil.Process().children())
    with (
        pytest.raises(mmbpe.Error, match="worker process died with status 3"),
        start_workers(RunOptions(workers=2), NEEDS) as pool,
    ):
        list(pool.map(os._exit, [3]))
    assert set(psutil.Process().children()) <= others
