"""Whole commands on remote inputs."""

import contextlib
import json
import subprocess
import threading
from itertools import count

import psutil
import pytest
import zstandard
from corpus_support import as_jsonl, as_parquet, saved
from servers import DUMMY_KEYS, Answer
from support import MMBPE, peak_memory, real_texts, run_cli

import mmbpe
from mmbpe.cache.export.token_files import export_cache

TEXTS = real_texts(120)


def counts_of(path):
    store = mmbpe.Store.open(path)
    return store.documents, store.bytes, store.most_common(store.distinct_words)


def all_bytes_below(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_a_bucket_gives_the_counts_of_local_files_through_drops_and_a_kill(s3, tmp_path):
    size = 0
    for number in range(4):
        rows = [{"id": number, "text": f"{number} {text}"} for text in TEXTS]
        files = {
            f"{number}.jsonl.zst": zstandard.compress(as_jsonl(rows), 1),
            f"{number}.parquet": as_parquet(rows, row_group_size=30, compression="none"),
        }
        for name, data in files.items():
            s3.put(name, saved(tmp_path / "local" / name, data).read_bytes())
            size += len(data)
    command = ["ingest", s3.address, "-o", tmp_path / "store", "--memory", "512M", *s3.flags]
    numbers, is_at_the_end, is_killed = count(), threading.Event(), threading.Event()

    def meddle(request, answer):
        if "3.parquet" in request.path and not is_killed.is_set():
            is_at_the_end.set()
            return Answer(503)
        is_cut = len(answer.body) > 100_000 and next(numbers) % 3 == 0
        return answer._replace(cut_after=len(answer.body) // 2 if is_cut else None)

    s3.server.meddle = meddle
    process = psutil.Popen([*MMBPE, *map(str, command), "--workers=2"], stderr=subprocess.DEVNULL)
    try:
        assert is_at_the_end.wait(120)
        for _ in range(1200):
            if any((tmp_path / "store").glob("spills/*")) or is_killed.wait(0.1):
                break
        is_killed.wait(0.5)  # for the commit of that spill
    finally:
        for member in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                member.kill()
        process.wait()
    is_killed.set()
    s3.server.forget()
    assert peak_memory(*command) < 512 << 20
    assert 0 < s3.server.bytes_sent < 0.9 * size
    assert next(numbers) > 6
    mmbpe.ingest(tmp_path / "local", tmp_path / "expected")
    assert counts_of(tmp_path / "store") == counts_of(tmp_path / "expected")
    assert not any(
        key.encode() in all_bytes_below(tmp_path / "store") for key in DUMMY_KEYS.values()
    )


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    store = mmbpe.ingest(texts=TEXTS[:3], output=folder / "store")
    mmbpe.train(store, vocab_size=300).save(folder / "tokenizer")
    return folder / "tokenizer"


def test_a_job_that_gave_up_goes_on_and_then_finds_its_cache_by_the_listing(s3, tokenizer):
    for number, text in enumerate(TEXTS[:4]):
        s3.put(f"{number}.txt", text.encode())

    def encode():
        s3.server.forget()
        cache = mmbpe.encode(s3.address, tokenizer, storage_options=s3.options, workers=1)
        return cache, {r.path[-5:] for r in s3.server.requests if "range" in r.headers}

    s3.server.meddle = lambda request, answer: Answer(500) if "2.txt" in request.path else answer
    with pytest.raises(mmbpe.Error, match="gave up"):
        encode()
    s3.server.meddle = lambda _, answer: answer
    cache, fetched = encode()
    assert fetched == {"2.txt", "3.txt"}
    expected = mmbpe.encode(texts=TEXTS[:4], tokenizer=tokenizer)
    assert [ids.tolist() for ids in cache] == [ids.tolist() for ids in expected]
    again, fetched = encode()
    assert (again.path, fetched) == (cache.path, set())
    s3.put("1.txt", b"new")
    assert encode()[1] == {"1.txt"}


def test_a_signed_link_is_in_nothing_that_is_printed_or_kept(web, tokenizer, tmp_path):
    web.put("a.jsonl", as_jsonl([{"text": TEXTS[0]}]) + b"{broken\n")
    web.server.meddle = lambda request, answer: answer if "hunter2" in request.path else Answer(403)
    link = f"{web.address}/a.jsonl?X-Amz-Signature=hunter2&unknown=hunter2"
    printed = ""
    for command in (
        ["ingest", link, "-o", tmp_path / "store"],
        ["encode", link, "-t", tokenizer, "--cache-dir", tmp_path / "cache"],
        ["eval", link, "-t", tokenizer, "--json", "--html", tmp_path / "page.html"],
    ):
        done = run_cli(*command, "--storage-option", "headers.Authorization=Bearer hunter2")
        assert f"{web.address}/a.jsonl, line 2" in done.stderr
        printed += done.stdout + done.stderr
    assert f"{web.address}/a.jsonl" in json.dumps(json.loads(done.stdout))
    assert b"hunter2" not in printed.encode() + all_bytes_below(tmp_path)
    assert web.server.requests[-1].headers["authorization"] == "Bearer hunter2"


@pytest.mark.parametrize("way", [["--workers", 2], ["--ray", "local", "--workers", 2]], ids=str)
def test_workers_make_their_own_clients(hub, tmp_path, way):
    for number in range(3):
        hub.put(f"{number}.jsonl", as_jsonl({"text": f"{number} {text}"} for text in TEXTS))
    run_cli("ingest", hub.address, "-o", tmp_path / "store", *hub.flags, *way)
    texts = [f"{number} {text}" for number in range(3) for text in TEXTS]
    mmbpe.ingest(texts=texts, output=tmp_path / "expected")
    assert counts_of(tmp_path / "store") == counts_of(tmp_path / "expected")


def test_token_files_are_imported_with_their_sidecars(place, tmp_path):
    tokenizer = mmbpe.Trainer(special_tokens=["<|endoftext|>"]).tokenizer()
    cache = mmbpe.encode(texts=["one", "", "three"], tokenizer=tokenizer)
    for path in export_cache(cache, "megatron", tmp_path / "a"):
        place.put(path.name, path.read_bytes())
    again = mmbpe.import_tokens(f"{place.address}/a.idx", tokenizer, storage_options=place.options)
    assert [ids.tolist() for ids in again] == [ids.tolist() for ids in cache]
