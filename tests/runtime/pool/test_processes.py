"""Workers go on while the driver deals with a result."""

import os
from pathlib import Path

import pytest
from support import wait_until

import mmbpe
from mmbpe.jobs.journal import Journal
from mmbpe.jobs.run import Job
from mmbpe.runtime.budget import Needs, RunOptions
from mmbpe.runtime.pool.processes import start_workers
from mmbpe.runtime.sizes import MIB

NEEDS = Needs(driver=10 * MIB, tables=10 * MIB, reserve=10 * MIB)


@pytest.mark.parametrize(("ahead", "begun"), [(False, 3), (True, 5)])
def test_the_tasks_that_were_drawn_run_without_the_caller(tmp_path, ahead, begun):
    paths = [tmp_path / str(number) for number in range(8)]
    tasks = iter(paths)
    with start_workers(RunOptions(workers=2), NEEDS) as pool:
        results = pool.map(Path.touch, tasks, ahead=ahead)
        first, _ = next(results)
        assert tasks.__length_hint__() == len(paths) - begun
        wait_until(lambda: all(path.exists() for path in paths[:begun]))
        wait_until(lambda: pool.has_results_waiting)
        assert sorted([first, *(path for path, _ in results)]) == paths
        assert not pool.has_results_waiting


def test_tasks_that_wait_for_dead_workers_end_in_an_error():
    with (
        pytest.raises(mmbpe.Error, match="worker process died with status 3"),
        start_workers(RunOptions(workers=2), NEEDS) as pool,
    ):
        list(pool.map(os._exit, [3] * 8, ahead=True))


def test_tasks_that_finish_during_a_commit_share_the_next(tmp_path, monkeypatch):
    corpus = tmp_path / "corpus.txt"
    corpus.write_text(("one two three " * 70 + "\n") * 50_000)
    commit, run, sizes, pools = Journal.commit, Job.run, [], []

    def noting_run(job, *arguments):
        pools.append(job.pool)
        run(job, *arguments)

    def slow_commit(journal, tasks):
        sizes.append(len(tasks := list(tasks)))
        if len(sizes) == 1:
            wait_until(lambda: pools[0].has_results_waiting and len(pools[0]._finished) > 1)
        commit(journal, tasks)

    store = mmbpe.ingest(texts=["one two three"] * 2, output=tmp_path / "store")
    tokenizer = mmbpe.train(store, vocab_size=264)
    monkeypatch.setattr(Job, "run", noting_run)
    monkeypatch.setattr(Journal, "commit", slow_commit)
    options = {"lines": True, "add_eos": False, "cache_dir": tmp_path / "cache", "workers": 2}
    cache = mmbpe.encode(corpus, tokenizer, **options)
    assert sizes[1] > 1
    assert len(cache) == 50_000
    (cache.path / "manifest.json").unlink()
    commits = len(sizes)
    with pytest.warns(mmbpe.DataWarning, match="made again"):
        assert len(mmbpe.encode(corpus, tokenizer, **options)) == 50_000
    assert len(sizes) == commits  # every task was in the journal
