"""Kills, rivals, full disks and damaged files."""

import json
import os
import signal
import time

import pytest
from cache.caches import (
    documents,
    expected_ids,
    files_in,
    ids_of,
    segments_in,
    write_jsonl,
)
from faults import (
    files_limited_to,
    flip_a_byte,
    forked,
    killed_at_every_point,
    stalled_command,
    status_of,
    truncate,
)
from support import real_texts

import mmbpe
from mmbpe.cache.export.token_files import export_cache
from mmbpe.cache.info import is_cache, verify_cache

TEXTS = documents(7, 30)


@pytest.fixture
def data(tmp_path, small_tasks):
    return write_jsonl(tmp_path / "a.jsonl", TEXTS)


@pytest.mark.parametrize(("kill", "stride"), [(signal.SIGKILL, 1), (signal.SIGINT, 3)])
@pytest.mark.usefixtures("quick_recovery")
def test_a_kill_before_any_file_operation_loses_nothing(
    encode, oracle, tmp_path, small_tasks, kill, stride
):
    texts = [text[:2500] for text in real_texts(2)]
    data = write_jsonl(tmp_path / "a.jsonl", texts)
    encode([data], cache_dir=tmp_path / "calm")

    def job(folder):
        encode([data], cache_dir=folder)

    for folder in killed_at_every_point(job, tmp_path, kill, stride):
        assert not any(verify_cache(path) for path in folder.glob("*") if is_cache(path))
        assert ids_of(encode([data], cache_dir=folder)) == expected_ids(oracle, texts)
        assert files_in(folder) == files_in(tmp_path / "calm")


@pytest.mark.parametrize("kill", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_command_leaves_no_worker_and_resumes(
    encode, tokenizer_file, tmp_path, root, kill
):
    data = write_jsonl(tmp_path / "a.jsonl", real_texts(40))
    data.write_bytes(data.read_bytes() * (30_000_000 // data.stat().st_size))
    command = ["encode", data, "-t", tokenizer_file, "--cache-dir", root, "--workers", "2"]
    process = stalled_command("mmbpe.jobs.journal.Journal.commit", *command)
    written = {path: path.stat().st_mtime_ns for path in root.glob("shared/*/segments/*")}
    workers = process.children()
    process.send_signal(kill)
    assert "Traceback" not in process.communicate()[1]  # the pipe ends when the workers do
    assert len(workers) == 2
    cache = encode([data])
    assert any(path.stat().st_mtime_ns == moment for path, moment in written.items())
    assert len(cache) == data.read_bytes().count(b"\n")
    assert (cache[len(cache) - 1] == cache[39]).all()
    assert not verify_cache(cache.path)
    assert not list(root.glob("shared/builds/*"))


@pytest.mark.parametrize("source", ["inputs", "texts"])
def test_rivals_do_the_work_once(encode, oracle, data, touched, source):
    call = {source: [data] if source == "inputs" else TEXTS}

    def build():
        assert ids_of(encode(**call)) == expected_ids(oracle, TEXTS)
        return bool(touched["read"])

    assert sorted(map(status_of, [forked(build) for _ in range(4)])) == [0, 0, 0, 1]


def test_shards_build_side_by_side(encode, oracle, data, tmp_path):
    def texts_once_both_run(index):
        (tmp_path / f"running-{index}").touch()
        signal.alarm(60)
        while len(list(tmp_path.glob("running-*"))) < 2:
            time.sleep(0.005)
        yield from TEXTS

    def build(index):
        encode(texts=texts_once_both_run(index), shard=(index, 2))
        encode([data], shard=(index, 2))

    assert list(map(status_of, [forked(build, index) for index in range(2)])) == [0, 0]
    shards = [encode([data], shard=(index, 2)) for index in range(2)]
    assert ids_of(shards[0]) + ids_of(shards[1]) == expected_ids(oracle, TEXTS)


def test_a_full_disk_keeps_the_work_done(encode, oracle, tmp_path, small_tasks, touched, root):
    long = "".join(real_texts(20))[:300_000]
    inputs = [write_jsonl(tmp_path / "a.jsonl", ["a"]), write_jsonl(tmp_path / "b.jsonl", [long])]

    def build():
        with files_limited_to(100_000), pytest.raises(mmbpe.Error, match="no space left"):
            encode(inputs)

    assert status_of(forked(build)) == 0
    assert not list(root.glob("shared/builds/*"))
    assert ids_of(encode(inputs)) == expected_ids(oracle, ["a", long])
    assert set(touched["read"]) == {"b.jsonl"}


@pytest.mark.parametrize("harm", [flip_a_byte, truncate, os.unlink])
@pytest.mark.parametrize(
    "victim", ["*.segment", "manifest.json", "token_lengths.bin", "sources.bin"]
)
def test_damage_is_named_and_mended(encode, oracle, data, root, tmp_path, harm, victim):
    path = encode([data]).path
    file = min(root.rglob(victim))
    harm(file)
    assert [str(file) in str(problem) for problem in verify_cache(path)] == [True]
    with pytest.raises(mmbpe.Error, match=file.name):
        mmbpe.TokenCache.open(path)
    with pytest.warns(mmbpe.DataWarning, match=file.name) as warnings:
        cache = encode([data])
    assert (len(warnings), cache.path) == (1, path)
    assert ids_of(cache) == expected_ids(oracle, TEXTS)
    assert not verify_cache(path)


def test_silent_damage_is_never_built_on(encode, oracle, data, root, tmp_path):
    cache = encode([data])
    file = segments_in(root)[0]
    flip_a_byte(file, keep_time=True)
    with pytest.raises(mmbpe.Error, match=file.name):
        export_cache(cache, "nanogpt", tmp_path / "out.bin")
    assert not (tmp_path / "out.bin").exists()
    with pytest.warns(mmbpe.DataWarning, match=file.name):
        larger = encode([data, write_jsonl(tmp_path / "b.jsonl", ["more"])])
    assert ids_of(larger) == expected_ids(oracle, [*TEXTS, "more"])


@pytest.mark.parametrize("compress", [False, True])
def test_a_segment_cut_short_under_a_reader_is_an_error(encode, root, compress):
    cache = encode(texts=TEXTS, compress=compress)
    (file,) = segments_in(root)
    os.truncate(file, 10)
    with pytest.raises(mmbpe.Error, match=file.name):
        cache.tokens[:]


def test_a_damaged_index_is_begun_anew(encode, oracle, data, root, tmp_path):
    encode([data])
    truncate(next(root.rglob("*.lmdb")))
    with pytest.warns(mmbpe.DataWarning, match="journal.lmdb"):
        cache = encode([data, write_jsonl(tmp_path / "b.jsonl", ["more"])])
    assert ids_of(cache) == expected_ids(oracle, [*TEXTS, "more"])


def test_a_wrong_number_in_the_index_gives_no_wrong_ids(encode, oracle, data, root, tmp_path):
    encode([data])
    index = next(root.rglob("*.lmdb"))
    assert b'",[0,' in index.read_bytes()
    index.write_bytes(index.read_bytes().replace(b'",[0,', b'",[1,'))
    with pytest.warns(mmbpe.DataWarning, match="journal.lmdb"):
        cache = encode([data, write_jsonl(tmp_path / "b.jsonl", ["more"])])
    assert ids_of(cache) == expected_ids(oracle, [*TEXTS, "more"])


def test_a_newer_format_is_refused_and_left_alone(encode, data):
    manifest = encode([data]).path / "manifest.json"
    newer = json.dumps({**json.loads(manifest.read_text()), "format_version": 99})
    manifest.write_text(newer)
    with pytest.raises(mmbpe.Error, match="Upgrade mmbpe"):
        encode([data])
    assert manifest.read_text() == newer
