"""The benchmark harness's own logic. Times are made up, never measured."""

import json
import sys
from pathlib import Path

import pytest

if sys.platform != "linux":
    pytest.skip("the benchmarks read /proc", allow_module_level=True)
sys.path.append(str(Path(__file__).parents[2]))

from bench import corpora, main, results
from bench.cases.case import Case
from bench.cases.checks import require_equal
from bench.contest import Contender, compete
from bench.data import Data
from bench.jobs.common import SEPARATOR, documents
from bench.lab import Lab
from bench.measure import Failure, _Sampler, measure
from bench.options import Options
from bench.report.pages import between_markers
from bench.report.tables import full_report, headline, losses, target_cells
from bench.results import Outcome, Row, Target


@pytest.fixture
def lab(tmp_path):
    return Lab(Data(tmp_path), tmp_path / "scratch")


def claiming(lab, name, seconds, **options):
    """A contender that says how long it took, and leaves its name in a log."""
    script = f"echo {name} >> \"$0\"; echo '{json.dumps({'seconds': seconds, 'tokens': 7})}'"
    command = ["sh", "-c", script, str(lab.data.root / "order")]
    return Contender(name, {"job": command}, is_peer=name != "mmbpe", **options)


def order(lab):
    return (lab.data.root / "order").read_text().split()


def test_the_fast_take_turns_and_a_slow_peer_runs_once(lab):
    times = {"mmbpe": 20, "gigabpe": 10, "ffbpe": 11, "gigatoken": 12}
    compete(lab, [claiming(lab, name, seconds) for name, seconds in times.items()], [])
    assert order(lab) == [*times, *["mmbpe", "gigabpe", "ffbpe"] * 2]


def test_a_long_run_is_not_repeated(lab):
    (row,) = compete(lab, [claiming(lab, "gigabpe", 300)], [])
    assert row.times == [300]


def test_a_wrong_answer_of_ours_stops_the_case_and_a_broken_peer_does_not(lab):
    ours = claiming(
        lab, "mmbpe", 1, check=lambda row, _: require_equal(row.output, {"tokens": 8}, "a")
    )
    with pytest.raises(Failure, match="tokens is 7, not 8"):
        compete(lab, [ours, claiming(lab, "gigabpe", 1)], [])
    assert order(lab) == ["mmbpe"]
    broken = Contender("ffbpe", {"job": ["sh", "-c", "echo oops >&2; exit 3"]}, is_peer=True)
    peer, good = compete(lab, [broken, claiming(lab, "mmbpe", 1)], [])
    assert (peer.error, good.times) == ("exit status 3: oops", [1, 1, 1])


def test_a_failing_case_stops_no_other_and_a_rerun_keeps_the_rest(tmp_path, monkeypatch):
    def fail(lab):
        raise Failure(f"{tmp_path}/prose.txt is short")

    def run(*names):
        status = main.main(Options([*names], tmp_path, 1, False, False, False, True))
        return status, results.load(tmp_path / "first-1-MB" / "results.json")

    def finding(ratio):
        return Case("Works", lambda lab: Outcome(targets=[Target("a ratio", ratio, 1)]))

    monkeypatch.setattr(main.logging, "basicConfig", lambda **_: None)
    monkeypatch.setattr(main.logging.Logger, "setLevel", lambda *_: None)
    monkeypatch.setattr(main, "setting", lambda *_: {})
    monkeypatch.setattr(main, "CASES", {"a": Case("Fails", fail), "b": finding(2)})
    status, found = run()
    assert (status, found["a"].error, found["b"].targets[0].ratio) == (1, "prose.txt is short", 2)
    main.CASES["a"], main.CASES["b"] = finding(3), finding(4)
    status, found = run("a")
    assert (status, [outcome.targets[0].ratio for outcome in found.values()]) == (0, [3, 2])
    found["b"].setting = {"versions": {"mmbpe": "0.0.1"}}
    results.save(tmp_path / "first-1-MB" / "results.json", found)
    assert [*run("a")[1]] == ["a"], "the result of another version goes"


def test_the_peak_sums_over_the_children(tmp_path, monkeypatch):
    program = """
import os, signal, time
own = 60 << 20
child = os.fork()
signal.alarm(60)
held = b"x" * own
while not os.path.exists("seen"):
    time.sleep(0.01)
child and os.wait()
"""
    find_children = _Sampler._find_children

    def after_each_sample(sampler):
        find_children(sampler)
        if sampler.peak > 120 << 20:
            (tmp_path / "seen").touch()

    monkeypatch.setattr(_Sampler, "_find_children", after_each_sample)
    peak = measure([sys.executable, "-c", program], tmp_path, {}).peak_bytes
    assert 120 << 20 < peak < 160 << 20


def test_cpu_time_is_of_all_processes_and_the_first_is_told_apart(tmp_path):
    program = """
import os, time
child = os.fork()
while time.process_time() < (0.1 if child else 0.4):
    pass
child and os.wait()
"""
    run = measure([sys.executable, "-S", "-c", program], tmp_path, {})
    assert 0.08 <= run.own_cpu_seconds < 0.3 < 0.46 <= run.cpu_seconds


def test_a_loss_is_reported_as_one():
    rows = [
        Row("mmbpe", False, [9, 3, 4], [1 << 30] * 3, [{}] * 3),
        Row("quick", True, [2], [1 << 20], [{}]),
        Row("slow", True, [8], [1 << 31], [{}]),
    ]
    outcomes = {"encode-code": Outcome(rows, [Target("time", 2, 1)], title="Encode")}
    line = "| Encode | 4.00 s, 1,024 MiB | quick: 2.00 s, 1 MiB | 2.00 (we are slower) |"
    assert line in headline(outcomes)
    assert f"{line} ≤ 1, **missed** |" in full_report(outcomes)
    assert "| quick: 2.00 s to our 4.00 s | quick: 1 MiB to our 1,024 MiB |" in losses(outcomes)
    assert target_cells(Target("", 1.7004, 1.7))[1:] == ["1.7004", "≤ 1.7", "**missed**"]


def test_only_the_text_between_markers_is_replaced():
    page = "a<!-- x -->old<!-- /x -->b"
    assert between_markers(page, "x", r"\1") == "a<!-- x -->\n\n\\1\n\n<!-- /x -->b"
    assert between_markers(page, "y", "new") == page


def test_every_form_of_a_corpus_holds_the_same_documents(tmp_path):
    import pyarrow.parquet as pq
    import zstandard

    texts = ["a\r\nb", "é" * 700_000, '"\u2028"']
    (tmp_path / "prose.txt").write_bytes("".join(text + SEPARATOR for text in texts).encode())
    data = Data(tmp_path)
    lines = data.file("prose.jsonl").read_bytes().splitlines()
    assert [json.loads(line)["text"] for line in lines] == texts
    assert pq.read_table(data.file("prose.zstd.parquet"))["text"].to_pylist() == texts
    shards = sorted(data.file("prose.shards").iterdir())
    assert b"".join(zstandard.decompress(s.read_bytes()) for s in shards).splitlines() == lines
    assert list(documents(data.file("prose-1MB.txt"))) == texts[:2]
    assert list(documents(Data(tmp_path, 0.1).file("prose.txt"))) == texts[:2]


def test_prose_is_cut_at_the_first_line_end_past_the_least_length():
    parts = ["a\n" * 8000 + "b\n", "c" * 20_000 + "\n", "d\ne"]
    assert list(corpora.cut_into_documents("".join(parts))) == parts
