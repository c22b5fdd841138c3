import json
import pstats
import signal
import subprocess
import time

import pytest
from support import MMBPE, real_texts, run_cli

import mmbpe
from mmbpe.runtime.profiling import History, Sample, tracing
from mmbpe.runtime.sizes import MIB


@pytest.fixture
def paths(tmp_path):
    return {"cpu_profile": tmp_path / "new/cpu.prof", "memory_profile": tmp_path / "memory.json"}


def flags(paths):
    return [f"--{name.replace('_', '-')}={path}" for name, path in paths.items()]


def calls_of(paths, part_of_name):
    stats = pstats.Stats(str(paths["cpu_profile"])).stats
    return sum(figures[1] for (_, _, name), figures in stats.items() if part_of_name in name)


def tracks_of(paths):
    """Each track's events as (time, RSS, PSS), by its name."""
    events = json.loads(paths["memory_profile"].read_text())
    names = {event["pid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    tracks = {name: [] for name in names.values()}
    for event in events:
        if event["ph"] == "C":
            tracks[names[event["pid"]]].append((event["ts"], *event["args"].values()))
    return tracks


def peak(track):
    return max(rss for _, rss, _ in track)


@pytest.mark.parametrize("workers", [1, 2])
def test_every_call_in_every_process_is_counted_once(tmp_path, paths, workers):
    (tmp_path / "texts").mkdir()
    for number in range(9):
        (tmp_path / f"texts/{number}.txt").write_text("".join(real_texts()), encoding="utf-8")
    run_cli("ingest", tmp_path / "texts", "-o", tmp_path / "s", "--workers", workers, *flags(paths))

    assert calls_of(paths, "survey") and calls_of(paths, "WordCounts")  # the driver's, a kernel's
    stats = pstats.Stats(str(paths["cpu_profile"])).stats
    assert calls_of(paths, "write_chunk") == len(list((tmp_path / "s/chunks").iterdir())) > 1
    assert [name for (_, _, name), (*_, callers) in stats.items() if not callers] == [
        "<all processes>"
    ]
    tracks = tracks_of(paths)
    total, driver = tracks.pop("Sum on this machine"), tracks.pop("Driver")
    assert len(tracks) == (0 if workers == 1 else 2)
    assert 20 < peak(driver) <= peak(total) <= sum(map(peak, [driver, *tracks.values()])) + 2
    assert all(peak(total) > peak(worker) + 20 for worker in tracks.values())
    assert all(0 < pss <= rss for _, rss, pss in total)


def test_train_encode_and_a_cache_hit(tmp_path, paths):
    (tmp_path / "a.txt").write_text(real_texts()[0], encoding="utf-8")
    store = mmbpe.ingest(tmp_path / "a.txt", tmp_path / "store")
    tokenizer = mmbpe.train(store, vocab_size=300, **paths)
    assert calls_of(paths, "'step' of") == 300 - 257
    mmbpe.encode(tmp_path / "a.txt", tokenizer, **paths)
    assert calls_of(paths, "Encoder")
    mmbpe.encode(tmp_path / "a.txt", tokenizer, **paths)
    assert calls_of(paths, "recall") and not calls_of(paths, "start_workers")
    assert tracks_of(paths)["Driver"]


def test_a_failed_job_is_profiled(tmp_path, paths):
    with pytest.raises(mmbpe.Error, match="missing"):
        mmbpe.ingest(tmp_path / "missing.txt", tmp_path / "store", **paths)
    assert calls_of(paths, "ingest") and tracks_of(paths)["Driver"]


def test_an_interrupted_job_is_profiled(tmp_path, paths):
    command = [*MMBPE, "ingest", "-", "-o", tmp_path / "store", *flags(paths)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        while not (tmp_path / "store/.mmbpe-scratch").exists():
            assert process.poll() is None
            time.sleep(0.02)
        assert "Driver" in paths["memory_profile"].read_text()  # it is written as the job goes
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert calls_of(paths, "ingest") and tracks_of(paths)["Driver"]


@pytest.mark.parametrize("keyword", ["cpu_profile", "memory_profile"])
def test_a_bad_path_is_refused_before_the_work(tmp_path, keyword):
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "file/profile"):
        with pytest.raises(mmbpe.Error, match=tmp_path.name):
            mmbpe.ingest(texts=["a b"], output=tmp_path / "store", **{keyword: path})
    assert not (tmp_path / "store").exists()


def test_late_samples_are_summed_at_their_own_time(paths):
    with paths["memory_profile"].open("wb") as file, tracing(file) as trace:
        start = time.time()
        time.sleep(0.5)
        for name, size, first, last in [("a", 10_000, 0.0, 0.3), ("b", 20_000, 0.2, 0.5)]:
            samples = [Sample(start + at, size * MIB, size * MIB) for at in (first, last)]
            trace.add_history(History(name, samples))
    sums = [rss // 10_000 for _, rss, _ in tracks_of(paths)["Sum of driver and Ray workers"]]
    assert [size for size in dict.fromkeys(sums) if size] == [1, 3, 2]
