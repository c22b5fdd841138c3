"""What `train` writes and says, and what it does when things go wrong."""

import itertools
import json
import shutil
import signal
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
from faults import files_limited_to, flip_a_byte, forked, killed_at_every_point, status_of
from stores import files_in, merges_of, store_of
from support import real_texts, run_cli

import mmbpe
from mmbpe.training.bpe.rounds import Rounds


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("train") / "store"
    return mmbpe.ingest(texts=real_texts(8), output=path, pattern="gpt2")


@pytest.fixture
def stopped(store, tmp_path, monkeypatch):
    """The checkpoint of a run that was stopped before its third round."""
    one_round, numbers = Rounds._round, itertools.count()

    def until_third(rounds):
        if next(numbers) == 2:
            raise KeyboardInterrupt
        return one_round(rounds)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Rounds, "_round", until_third)
        mmbpe.train(store, tmp_path / "tok", vocab_size=500, hot_pairs=30)
    (checkpoint,) = tmp_path.glob(".mmbpe-train-*/checkpoint.json")
    return checkpoint


@pytest.mark.parametrize(("kill", "stride"), [(signal.SIGKILL, 1), (signal.SIGINT, 3)])
@pytest.mark.usefixtures("quick_recovery")
def test_a_kill_before_any_file_operation_loses_nothing(store, tmp_path, kill, stride):
    def job(folder):
        return mmbpe.train(store, folder / "tok", vocab_size=300, hot_pairs=30)

    calm = job(tmp_path / "calm")
    for folder in killed_at_every_point(job, tmp_path, kill, stride):
        try:
            assert mmbpe.Tokenizer.load(folder / "tok").fingerprint == calm.fingerprint
        except mmbpe.Error as error:
            assert "tok" in str(error)
        job(folder)
        assert files_in(folder) == files_in(tmp_path / "calm")
        assert [path.name for path in folder.iterdir()] == ["tok"]


def test_a_stopped_run_goes_on_from_its_checkpoint(store, tmp_path, stopped, caplog):
    with caplog.at_level("INFO"):
        resumed = mmbpe.train(store, tmp_path / "tok", vocab_size=500)
    assert "Resuming after" in caplog.text
    assert resumed.fingerprint == mmbpe.train(store, vocab_size=500).fingerprint


def test_other_settings_do_not_take_the_checkpoint(store, tmp_path, stopped):
    limited = mmbpe.train(store, tmp_path / "tok", vocab_size=300, max_token_bytes=2)
    assert {len(left + right) for left, right in merges_of(limited)} == {2}


def test_a_damaged_checkpoint_is_named(store, tmp_path, stopped):
    flip_a_byte(stopped)
    with pytest.raises(mmbpe.Error, match=r"checkpoint\.json is damaged"):
        mmbpe.train(store, tmp_path / "tok", vocab_size=500)


def test_a_full_disk_is_named(store, tmp_path):
    with files_limited_to(10_000), pytest.raises(mmbpe.Error, match="no space left"):
        mmbpe.train(store, tmp_path / "tok", vocab_size=500)


def test_the_work_dir_is_checked_for_room_first(store, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(mmbpe.Error, match="--work-dir"):
        mmbpe.train(store, vocab_size=500, work_dir=tmp_path)
    assert not any(tmp_path.iterdir())


def test_training_writes_nothing_in_the_store(store):
    def stamps():
        return {path: path.stat().st_mtime_ns for path in (store.path, *store.path.rglob("*"))}

    before = stamps()
    mmbpe.train(store, vocab_size=300)
    assert stamps() == before


def test_several_sizes_come_from_one_run(store, tmp_path):
    run_cli("train", store.path, "-o", tmp_path / "tok", "--vocab-size", "400,300")
    for size in (300, 400):
        alone = mmbpe.train(store, tmp_path / f"alone{size}", vocab_size=size)
        assert alone.vocab_size == size
        assert files_in(tmp_path / f"tok/{size}") == files_in(tmp_path / f"alone{size}")


def test_special_tokens_come_first_and_take_their_roles(store):
    options = {"special": ["<a>"], "added_token": "<think>", "bos_token": "<s>", "pad_token": "<a>"}
    tokenizer = mmbpe.train(store, vocab_size=300, **options)
    assert tokenizer.encode("<|endoftext|><a><think><s>!", allow_special=True) == [0, 1, 2, 3, 4]
    assert (tokenizer.eos_id, tokenizer.bos_id, tokenizer.pad_id) == (0, 3, 1)


def test_meta_holds_enough_to_repeat_the_run(tmp_path):
    (tmp_path / "a.txt").write_text(real_texts(1)[0], encoding="utf-8")
    store = mmbpe.ingest(tmp_path / "a.txt", tmp_path / "store", max_doc_chars=3000)
    mmbpe.train(store, tmp_path / "tok", vocab_size=300, forbid="e", min_frequency=2)
    meta = json.loads((tmp_path / "tok/meta.json").read_text())
    (source,) = meta["stores"]
    again = mmbpe.ingest(
        [file["path"] for file in source["inputs"]["files"]],
        tmp_path / "again",
        pattern=[step["pattern"] for step in source["settings"]["rules"]["steps"]],
        **source["settings"]["reading"],
    )
    assert again.bytes == meta["bytes"]
    assert mmbpe.train(again, **meta["settings"]).fingerprint == meta["fingerprint"]


def test_the_report_adds_up(store, tmp_path):
    mmbpe.train(store, vocab_size=1500, hot_pairs=300, report=tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert sum(each["merges"] for each in report["rounds"]) == report["merges"] == 1243
    assert [bucket["merges"] for bucket in report["merge_buckets"]] == [500, 500, 243]
    assert report["merge_buckets"][-1]["last_count"] == report["last_merge_count"]
    assert report["rounds"][-1]["floor"] <= report["last_merge_count"]
    assert (
        report["peak_rss_bytes"] == max(phase["peak_rss_bytes"] for phase in report["phases"]) > 0
    )


def test_the_summary_gives_shares_and_what_pruning_dropped(tmp_path):
    first = store_of({"ab": 6, "cd": 1}, tmp_path / "first")
    second = store_of({"ef": 1}, tmp_path / "second")
    options = ["-o", tmp_path / "tok", "--vocab-size", 259, "--min-word-count", 2]
    said = run_cli("train", first.path, f"{second.path}:3", *options).stderr
    assert "first: 70.0%" in said
    assert "second: 30.0%" in said
    assert "dropped 1 distinct word, 10.00% of the text" in said


@pytest.mark.parametrize(("size", "verdict"), [(258, "stayed at or above"), (259, "is below")])
def test_a_cutoff_of_imported_counts_is_checked(tmp_path, size, verdict):
    manifest = {"unicode_bigrams": {"cutoff_freq": 5}}
    (tmp_path / "store.manifest.json").write_text(json.dumps(manifest))
    store = store_of({"ab": 5, "cd": 4}, tmp_path / "store")
    assert (
        verdict in run_cli("train", store.path, "-o", tmp_path / "t", "--vocab-size", size).stderr
    )


def test_superbpe_learns_tokens_that_span_words(store, tmp_path):
    base = mmbpe.train(store, vocab_size=700)
    phrases = mmbpe.ingest(texts=real_texts(8), output=tmp_path / "two", pattern="superbpe-2")
    options = {"extend": base, "keep_merges": 300, "max_token_words": 4, "forbid": ": "}
    tokenizer = mmbpe.train(phrases, vocab_size=1500, **options)
    assert merges_of(tokenizer)[:300] == merges_of(base)[:300]
    tokens = [left + right for left, right in merges_of(tokenizer)[300:]]
    assert max(sum(map(bool, token.split(b" "))) for token in tokens) == 4
    assert not any(b": " in token for token in tokens)


def test_extending_changes_the_splitting_only_if_asked(tmp_path):
    old = mmbpe.ingest(texts=["1234 1234"], output=tmp_path / "old", pattern="gpt2")
    new = mmbpe.ingest(texts=["words"], output=tmp_path / "new")
    options = {"extend": mmbpe.train(old, vocab_size=260), "add_tokens": 1}
    with pytest.raises(mmbpe.UsageError, match=r"--template, or give --change-splitting"):
        mmbpe.train(new, **options)
    grown = mmbpe.train(new, change_splitting=True, **options)
    assert (len(options["extend"].encode("1234")), len(grown.encode("1234")) > 1) == (1, True)
    with pytest.raises(mmbpe.Error, match=r"--add-tokens 1 is too small.* at least 2,"):
        mmbpe.train(old, special=["<a>", "<b>"], **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vocab_size": 256}, "too small.* 257 ids"),
        ({"vocab_size": 2**21}, "at most"),
        ({"max_token_bytes": 1}, "--max-token-bytes"),
        ({"alphabet_size": 5}, "--unit unicode"),
        ({"keep_merges": 5}, "--extend"),
        ({"keep_merges": 0}, "--extend"),
        ({"change_splitting": True}, "--extend"),
        ({"pattern": "deepseek-v3"}, "--pattern is only for"),
        ({"hot_pairs": 0}, "--hot-pairs"),
        ({"min_word_count": 10**9}, "--min-word-count"),
    ],
)
def test_bad_options_are_explained(store, options, message):
    with pytest.raises(mmbpe.Error, match=message):
        mmbpe.train(store, **{"vocab_size": 300, **options})


def test_long_patterns_are_shown_only_where_they_differ(tmp_path):
    letters = "|".join(f"x{number}" for number in range(300))
    patterns = [rf"{letters}|\d{{1,{most}}}|{letters}" for most in (2, 3)]
    stores = [store_of({"ab": 1}, tmp_path / f"{n}", pattern=patterns[n]) for n in (0, 1)]
    for job in (
        lambda: mmbpe.train(stores, vocab_size=300),
        lambda: mmbpe.train(stores[:1], vocab_size=300, parity=True, parity_dev=[stores[1].path]),
        lambda: store_of({"ab": 1}, tmp_path / "0", pattern=patterns[1]),
    ):
        with pytest.raises(mmbpe.Error) as raised:
            job()
        message = str(raised.value).replace(str(tmp_path), "")
        assert "{1,2}" in message and "{1,3}" in message and len(message) < 450


def test_stores_must_split_alike_and_weigh_something(store, tmp_path):
    other = store_of({"ab": 1}, tmp_path / "other", pattern="o200k")
    with pytest.raises(mmbpe.Error, match=r"different splitting rules.*gpt2.*o200k"):
        mmbpe.train([store, other], vocab_size=300)
    with pytest.raises(mmbpe.UsageError, match="above 0"):
        mmbpe.train([(store, -1)], vocab_size=300)


def test_numpy_numbers_and_every_way_to_weigh(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = store_of({"ab": 3}, Path("a")), store_of({"cd": 2}, Path("b"))
    options = {"vocab_size": np.array([258]), "max_token_bytes": np.int32(2)}
    for stores in (["a:0.5", "b"], {"a": 1, "b": 2}, [(first, 1 / 3), (second, 2 / 3)]):
        assert merges_of(mmbpe.train(stores, "tok", **options)[0]) == [(b"c", b"d")]
    monkeypatch.chdir("tok")
    assert merges_of(mmbpe.train([first, second], vocab_size=258)) == [(b"a", b"b")]


def test_equal_runs_take_turns(store, tmp_path):
    def run():
        mmbpe.train(store, tmp_path / "tok", vocab_size=300)

    assert [*map(status_of, [forked(run) for _ in range(5)])] == [0] * 5
    assert [path.name for path in tmp_path.iterdir()] == ["tok"]


def test_the_first_store_with_a_template_gives_the_defaults(tmp_path):
    plain = mmbpe.ingest(texts=["abab"], output=tmp_path / "plain")
    template = mmbpe.train(plain, vocab_size=260, unit="unicode")
    made = mmbpe.ingest(texts=["cdcd"], output=tmp_path / "made", template=template)
    assert "<0x41>" in mmbpe.train([plain, made], vocab_size=262).get_vocab()
