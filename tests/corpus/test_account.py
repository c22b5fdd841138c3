"""Each file and record is in the output or under a reason, and many bad ones stop the job."""

import json

import pytest
from click.testing import CliRunner
from corpus_support import as_jsonl, as_parquet, read, saved, shrink

import mmbpe
from mmbpe.cli import commands
from mmbpe.corpus.steps import RandomSample
from mmbpe.errors import Error

pytestmark = pytest.mark.filterwarnings("ignore::mmbpe.DataWarning")

GOOD, OTHER = [{"text": f"good {n}"} for n in range(300)], [{"content": "other"}]
TOKENIZER = mmbpe.Trainer().tokenizer()
JOBS = {
    "ingest": lambda given, out, **more: mmbpe.ingest(output=out, **given, **more).documents,
    "encode": lambda given, out, **more: len(
        mmbpe.encode(tokenizer=TOKENIZER, cache_dir=out, **given, **more)
    ),
}


@pytest.mark.parametrize("is_small", [False, True])
def test_the_limits_are_ten_records_and_a_twentieth(tmp_path, monkeypatch, is_small):
    if is_small:
        shrink(monkeypatch)
    nulls = [{"text": None}] * 500
    for good, bad, stops in [(5, 10, False), (5, 11, True), (285, 15, False), (284, 15, True)]:
        path = saved(tmp_path / "a.jsonl", as_jsonl(GOOD[:good] + OTHER * bad))
        assert len(read(path, on_error="skip")) == good
        if stops:
            with pytest.raises(Error, match=rf"a\.jsonl has {bad} bad .*line {good + 1}.*skip"):
                read(path)
        else:
            assert len(read(path)) == good
    assert len(read(saved(tmp_path / "a.jsonl", as_jsonl(GOOD[:5] + nulls)))) == 5


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("is_stream", [False, True])
def test_a_second_run_stops_too_until_the_option_settles_it(tmp_path, small_tasks, job, is_stream):
    rows, out = GOOD + OTHER * 99, tmp_path / "out"
    given = (
        {"texts": rows} if is_stream else {"inputs": saved(tmp_path / "a.jsonl", as_jsonl(rows))}
    )
    for _ in range(2):
        with pytest.raises(Error, match="99 bad records among 399"):
            JOBS[job](given, out)
    assert JOBS[job](given, out, on_error="skip") == 300
    if job == "encode":
        with pytest.raises(Error, match="99 bad records"):
            JOBS[job](given, out)


def test_a_store_takes_the_mended_file(tmp_path, small_tasks):
    path = saved(tmp_path / "a.jsonl", as_jsonl(GOOD + OTHER * 99))
    with pytest.raises(Error, match="bad records"):
        mmbpe.ingest(path, tmp_path / "store")
    assert mmbpe.ingest(saved(path, as_jsonl(GOOD[:200])), tmp_path / "store").documents == 200


def test_a_file_in_another_encoding_stops(tmp_path):
    path = saved(tmp_path / "a.txt", (text := "Grüße aus der Ferne. " * 60).encode("cp1252"))
    with pytest.raises(Error, match=r"not UTF-8 in 120 places.*--encoding"):
        read(path)
    assert read(path, encoding="cp1252") == [text]


@pytest.mark.parametrize("job", ["ingest", "encode"])
def test_info_shows_the_account(tmp_path, job):
    rows = [{"text": f"good {n}", "n": n} for n in range(40)]
    saved(
        tmp_path / "in/train-1.jsonl",
        as_jsonl([*rows, {"n": 50}, {"text": None, "n": 60}]) + b"{\n",
    )
    saved(tmp_path / "in/train-2.parquet", as_parquet(rows))
    for name in ("test.jsonl", "README.md", "a.png"):
        saved(tmp_path / "in" / name, "{}")
    options = {"where": "n >= 10", "sample": 0.5}
    if job == "ingest":
        path = mmbpe.ingest(tmp_path / "in", tmp_path / "store", **options).path
    else:
        path = mmbpe.encode(tmp_path / "in", TOKENIZER, **options).path
    facts = json.loads(CliRunner().invoke(commands, ["info", str(path), "--json"]).stdout)
    left_out = {"malformed": 1, "no such column": 1, "null": 1, "--where": 20}
    assert facts["records_left_out"] == left_out | {"--sample": 60 - facts["documents"]}
    assert (facts["records"], facts["files_read"]) == (83, 2)
    assert facts["files_left_out"] == {"split test": 1, "side file": 1, "not text": 1}


@pytest.mark.parametrize("job", JOBS)
def test_records_that_go_missing_publish_nothing(tmp_path, monkeypatch, job):
    monkeypatch.setattr(
        RandomSample, "__call__", lambda _, batches, __: (b.slice(1, 9) for b in batches)
    )
    given = {"inputs": saved(tmp_path / "a.jsonl", as_jsonl(GOOD))}
    with pytest.raises(Error, match="does not balance"):
        JOBS[job](given, tmp_path / "out", sample=0.5)
    assert not list((tmp_path / "out").rglob("manifest.json"))
