"""Real Ray, with two nodes on loopback. Jobs are local functions, which Ray sends as code."""

import json
import os
import pstats
import secrets
import shutil
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from stores import files_in
from support import real_texts, run_cli, wait_until

import mmbpe
from mmbpe.runtime import budget, progress
from mmbpe.runtime.budget import Needs, RunOptions
from mmbpe.runtime.pool.processes import start_workers
from mmbpe.runtime.ray import session
from mmbpe.runtime.ray.session import LOOPBACK, offline_environment, offline_node, short_temp_folder
from mmbpe.runtime.sizes import MIB

NEEDS = Needs(driver=MIB, tables=8 * MIB, reserve=MIB)
NODE_MEMORY = 1024 * MIB
QUICK_TO_MISS_A_NODE = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200}


def add_node(cluster, **more):
    return cluster.add_node(
        node_ip_address=LOOPBACK, num_cpus=1, memory=NODE_MEMORY, **offline_node(), **more
    )


@pytest.fixture(scope="module")
def cluster():
    folder = short_temp_folder()
    with pytest.MonkeyPatch.context() as patch:
        settings = offline_environment(folder) | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        import ray
        from ray.cluster_utils import Cluster

        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)  # if imported before
        cluster = Cluster(shutdown_at_exit=False)
        try:
            add_node(cluster, no_monitor=True, _system_config=QUICK_TO_MISS_A_NODE)
            add_node(cluster)
            ray.init(cluster.address, log_to_driver=False)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
            shutil.rmtree(folder)


def on(cluster, needs=NEEDS, **options):
    return start_workers(RunOptions(ray=cluster.address, **options), needs)


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def all_three_jobs(text, folder, **options):
    store = mmbpe.ingest(text, folder / "store", pattern="gpt2", **options)
    mmbpe.train(store, folder / "tokenizer", vocab_size=600, hot_pairs=200, **options)
    return mmbpe.encode(text, folder / "tokenizer", cache_dir=folder / "cache", **options)


def test_parity_with_parallel_texts(cluster, large_text, tmp_path):
    stores = [
        mmbpe.ingest(large_text, tmp_path / size, max_bytes=size, workers=1)
        for size in ("20K", "300K")
    ]
    dev = [tmp_path / "first.txt", tmp_path / "second.txt"]
    for start, path in enumerate(dev):
        path.write_text(large_text.read_text("utf-8")[5000 * start :][:5000], "utf-8")
    options = {"parity": True, "parity_dev": dev, "global_merges": 20, "work_dir": tmp_path}
    spread = mmbpe.train(stores, vocab_size=400, hot_pairs=150, ray=cluster.address, **options)
    assert spread.fingerprint == mmbpe.train(stores, vocab_size=400, **options).fingerprint


def test_select(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("mmbpe.cache.select.passes._PART_TOKENS", 10_000)
    monkeypatch.setattr("mmbpe.cache.select.select._SECONDS_WORTH_A_WORKER", 1e-9)
    rows = [{"text": f"text {number % 70}", "score": number % 3} for number in range(400)]
    tokenizer = mmbpe.Trainer().tokenizer()
    cache = mmbpe.encode(texts=rows, tokenizer=tokenizer, keep="score", cache_dir=tmp_path)
    (tmp_path / "benchmark.txt").write_text("text 69")
    steps = {"where": "score > 0", "dedup": True, "exclude_overlap": tmp_path / "benchmark.txt"}
    view = mmbpe.select(cache, **steps, ngram=7, ray=cluster.address)
    expected = dict.fromkeys(row["text"] for row in rows if row["score"] > 0)
    del expected["text 69"]
    assert [tokenizer.decode(ids, skip_special=True) for ids in view] == [*expected]


def test_killed_workers_change_no_byte(cluster, large_text, tmp_path, monkeypatch):
    from mmbpe.runtime.ray.cluster_pool import RayPool

    run, graves = RayPool._run, tmp_path / "graves"
    graves.mkdir()

    def run_with_a_death(pool, job, tasks, ahead):
        grave = graves / type(job.args[0]).__name__

        def die_once(_amount):
            with suppress(FileExistsError):
                grave.touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)

        def dying_midway(task):
            with progress.listening(die_once):
                return job(task)

        return run(pool, dying_midway, tasks, ahead)

    monkeypatch.setattr(RayPool, "_run", run_with_a_death)
    outcomes = []
    for name, options in {"alone": {"workers": 1}, "ray": {"ray": cluster.address}}.items():
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)  # the workers have another working folder
        cache = all_three_jobs(os.path.relpath(large_text), Path(), **options)
        kept = [path for path in files_in(Path()) if not path.startswith("cache")]
        outcomes.append(
            (
                files_in(Path("store/chunks")),
                files_in(Path("tokenizer")),
                np.asarray(cache.tokens[:]).tobytes(),
                [len(document) for document in cache],
                sorted(kept),
                len(files_in(Path("cache"))),
            )
        )
    assert len(outcomes[0][0]) > 1 and len(outcomes[0][2]) > MIB
    for alone, with_ray in zip(*outcomes, strict=True):
        assert alone == with_ray
    killed = {path.name for path in graves.iterdir()}
    assert killed >= {
        "CountWords",
        "_SealChunk",
        "CountPairs",
        "CutWords",
        "EncodeDocuments",
    }


def test_an_attempt_that_was_given_up_spoils_nothing(large_text, tmp_path, monkeypatch):
    """Each task runs once more, as late as can be: after the next tasks of its kind."""
    from mmbpe.runtime.pool.processes import ProcessPool

    def trained(folder):
        store = mmbpe.ingest(large_text, folder, max_bytes="1M", workers=1)
        return mmbpe.train(store, vocab_size=400, hot_pairs=30, workers=1).fingerprint

    expected = trained(tmp_path / "calm")
    stragglers = {}

    def run_with_stragglers(_pool, job, tasks, _ahead):
        done = [(task, job(task)) for task in tasks]
        for old_job, task in stragglers.get(type(job.args[0]), []):
            old_job(task)
        stragglers[type(job.args[0])] = [(job, task) for task, _ in done]
        yield from done

    monkeypatch.setattr(ProcessPool, "_run", run_with_stragglers)
    assert trained(tmp_path / "haunted") == expected
    for tasks in stragglers.values():
        for job, task in tasks:
            job(task)
    assert files_in(tmp_path / "haunted/chunks") == files_in(tmp_path / "calm/chunks")


def test_both_nodes_keep_the_job_and_report_progress(cluster, tmp_path):
    import ray

    seen = []

    def job(task):
        (tmp_path / str(task)).touch()
        while len(list(tmp_path.iterdir())) < 2:  # until the other node has a task too
            time.sleep(0.02)
        seen.append(task)
        progress.advance(10)
        context = ray.get_runtime_context()
        return context.get_node_id(), len(seen), context.get_assigned_resources()["memory"]

    advances = []
    with on(cluster, memory="300M") as pool, progress.listening(advances.append):
        nodes, calls, memories = zip(*dict(pool.map(job, range(8))).values(), strict=True)
    assert len(set(nodes)) == 2 and max(calls) > 1 and set(memories) == {300 * MIB}
    assert sum(advances) == 80
    assert ray.is_initialized()


def test_workers_caps_the_tasks_in_flight(cluster):
    def job(_task):
        start = time.time()
        time.sleep(0.1)
        return start, time.time()

    with on(cluster, workers=1) as pool:
        moments = [moment for _, span in pool.map(job, range(4)) for moment in span]
    assert moments == sorted(moments)


def test_a_shortfall_gets_more_memory_or_names_the_least(cluster):
    def job(size):
        budget.claim(size, "for a huge record")
        return budget.table_memory()

    with on(cluster, memory="300M") as pool:
        tables = dict(pool.map(job, [150 * MIB]))[150 * MIB]
        assert 8 * MIB <= tables < 50 * MIB
        with pytest.raises(mmbpe.Error, match=r"too small for a huge record.*--memory 5\d\dM"):
            list(pool.map(job, [400 * MIB]))
    with on(cluster, memory="8G") as pool, pytest.raises(mmbpe.Error, match="largest node"):
        list(pool.map(job, [2 * NODE_MEMORY]))


def test_repeated_loss_is_an_error(cluster, monkeypatch):
    monkeypatch.setattr("mmbpe.runtime.ray.cluster_pool._MOST_ATTEMPTS", 2)
    with on(cluster) as pool, pytest.raises(mmbpe.Error, match="lost its Ray worker 2 times"):
        list(pool.map(lambda _: os._exit(1), [0]))


def test_stopping_cancels_the_tasks(cluster, tmp_path):
    def job(task):
        if task:
            (tmp_path / str(os.getpid())).touch()
            time.sleep(600)

    with on(cluster) as pool:
        next(pool.map(job, [1, 0]))
        wait_until(lambda: any(tmp_path.iterdir()))
    wait_until(lambda: is_gone(int(next(tmp_path.iterdir()).name)))


def test_another_version_is_refused(cluster, monkeypatch):
    monkeypatch.setattr("mmbpe.runtime.ray.cluster_pool.VERSION", "99.0")
    with on(cluster) as pool, pytest.raises(mmbpe.Error, match=r"has mmbpe 0.* this is mmbpe 99"):
        list(pool.map(abs, [1]))


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_file_that_workers_cannot_see_is_named(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("only-here.txt").write_text("some words")
    with pytest.raises(mmbpe.Error, match=r"cannot see /proc/self/cwd/only-here\.txt"):
        mmbpe.ingest("/proc/self/cwd/only-here.txt", "store", ray=cluster.address)


def test_the_command_joins_by_address_and_profiles_the_workers(cluster, large_text, tmp_path):
    cpu, memory = tmp_path / "cpu.prof", tmp_path / "memory.json"
    done = run_cli(
        *("ingest", large_text, "-o", tmp_path / "store", "--ray", cluster.address, "-q"),
        *("--memory", "200M", "--cpu-profile", cpu, "--memory-profile", memory),
    )
    assert not done.stdout
    assert all("profiler" in line for line in done.stderr.splitlines())  # a warning from 3.12 on
    assert any("WordCounts" in name for _, _, name in pstats.Stats(str(cpu)).stats)
    events = json.loads(memory.read_text())
    names = {event["pid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    peaks = dict.fromkeys(names.values(), 0)
    for event in events:
        if event["ph"] == "C":
            peaks[names[event["pid"]]] = max(peaks[names[event["pid"]]], event["args"]["PSS"])
    workers = [peak for name, peak in peaks.items() if name.startswith("Ray worker")]
    assert workers and max(*workers, peaks["Driver"]) <= 200
    assert peaks["Sum of driver and Ray workers"] > max(*workers, peaks["Driver"])


def test_unigram_and_pruning_give_what_they_give_alone(cluster, tmp_path):
    store = mmbpe.ingest(texts=real_texts(4), output=tmp_path / "store")

    def fingerprints(**options):
        whole = mmbpe.train(store, vocab_size=600, algorithm="unigram", **options)
        return whole.fingerprint, mmbpe.prune(whole, store, vocab_size=500, **options).fingerprint

    assert fingerprints(ray=cluster.address) == fingerprints(workers=1)


def test_a_lost_node_gives_its_task_to_another(cluster, tmp_path):
    import ray

    (doomed,) = cluster.worker_nodes
    doomed_id, began = doomed.node_id, tmp_path / "began"

    def job(task):
        if ray.get_runtime_context().get_node_id() == doomed_id:
            began.touch()
            time.sleep(600)
        while not began.exists():
            time.sleep(0.02)
        return -task

    with on(cluster) as pool:
        results = pool.map(job, range(4))
        first = next(results)
        cluster.remove_node(doomed, allow_graceful=False)
        assert sorted([first, *results]) == [(task, -task) for task in range(4)]
    add_node(cluster)


def test_an_address_where_no_ray_answers(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("some words")
    with socket.socket() as held:
        held.bind((LOOPBACK, 0))
        command = ("ingest", tmp_path / "a.txt", "-o", tmp_path / "store", "--ray")
        address = f"{LOOPBACK}:{held.getsockname()[1]}"
        assert f"No Ray cluster answers at {address}" in run_cli(*command, address, status=1).stderr
        held.listen()  # and never answers
        monkeypatch.setattr(session, "_SECONDS_TO_ANSWER", 0.2)
        with pytest.raises(mmbpe.Error, match="No Ray cluster answers"):
            session._reach(address)
    assert "HOST:PORT" in run_cli(*command, "6379", status=2).stderr
    assert not (tmp_path / "store").exists()


def test_without_ray_the_error_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(mmbpe.Error, match=r"pip install 'mmbpe\[ray\]'"):
        mmbpe.ingest(texts=["some words"], output=tmp_path / "store", ray="local")
