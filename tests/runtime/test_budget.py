"""The budget's default, and the pool's way with tasks that fail or need more."""

import functools
import os

import psutil
import pytest

import mmbpe
from mmbpe.runtime import budget
from mmbpe.runtime.budget import Needs, RunOptions
from mmbpe.runtime.pool.processes import start_workers
from mmbpe.runtime.sizes import GIB, MIB, parse_size

NEEDS = Needs(driver=10 * MIB, tables=10 * MIB, reserve=10 * MIB)


@pytest.mark.parametrize(
    ("text", "size"), [("512M", 512 * MIB), ("1.5GiB", 1536 * MIB), ("2 gb", 2 * GIB), (99, 99)]
)
def test_sizes(text, size):
    assert parse_size(text, "--memory") == size


@pytest.mark.parametrize(("memory", "workers"), [("100M", 1), ("200M", 2), ("1G", 8)])
def test_workers_give_way_to_the_budget(memory, workers):
    shares = budget.share_machine(RunOptions(memory=memory, workers=8), NEEDS)
    assert shares.workers == workers
    processes = 1 if workers == 1 else workers + 1
    used = shares.driver + workers * (shares.tables + shares.reserve)
    assert used + processes * budget.PROCESS_BYTES <= parse_size(memory, "")


def claiming(size):
    return functools.partial(budget.claim, reason=f"for {size} MiB")


def test_the_budget_named_for_all_the_workers_is_the_least_that_holds_them():
    needs = budget.Needs(driver=50 << 20, tables=40 << 20, reserve=16 << 20, shared=16 << 20)

    def workers(mebibytes):
        return budget.share_machine(RunOptions(memory=f"{mebibytes}M", workers=4), needs).workers

    why = budget.why_fewer_workers(RunOptions(memory="256M", workers=4), needs, workers(256))
    assert why.startswith("Running 2 workers of 4: memory is short. For 4, give --memory ")
    named = int(why.split()[-1].removesuffix("M."))
    assert (workers(named), workers(named - 16)) == (4, 3)
    assert budget.why_fewer_workers(RunOptions(workers=4), needs, 4) is None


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
