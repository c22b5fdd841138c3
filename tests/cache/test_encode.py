"""The ids in a cache are Hugging Face's, whatever the layout."""

import gzip
import json
import re
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from cache.caches import (
    EOT,
    documents,
    expected_ids,
    files_in,
    flat,
    ids_of,
    padded_tokenizer,
    segments_in,
    write_jsonl,
)
from pyarrow import parquet
from support import peak_memory, real_texts, run_cli

import mmbpe
from mmbpe.cache.build import find
from mmbpe.cache.info import describe_cache
from mmbpe.corpus.formats import text as text_format


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("add_eos", [False, True])
def test_documents_keep_their_order(encode, oracle, tmp_path, small_tasks, compress, add_eos):
    texts = documents(1) + documents(2)
    write_jsonl(tmp_path / "data/a.jsonl", texts[:70])
    write_jsonl(tmp_path / "data/b.jsonl", texts[70:])
    cache = encode([tmp_path / "data"], compress=compress, add_eos=add_eos)
    expected = expected_ids(oracle, texts, end=add_eos)
    assert describe_cache(cache.path)["segments"] > 10
    assert ids_of(cache) == expected
    assert np.array_equal(cache.tokens, flat(expected))


def test_bounds_are_stored_and_special_tokens_are_text(encode, oracle):
    texts = ["a", "", f"b{EOT}c"]
    plain, special = (encode(texts=texts, allow_special=allowed) for allowed in (False, True))
    end = oracle.token_to_id(EOT)
    assert ids_of(plain) == expected_ids(oracle, texts)
    assert plain[2].tolist().count(end) == 1
    assert ids_of(special)[2] == [oracle.token_to_id("b"), end, oracle.token_to_id("c"), end]
    assert len(special) == 3


def test_start_token_and_another_end_token(encode, oracle):
    start, end, a = map(oracle.token_to_id, ("<s>", EOT, "a"))
    assert ids_of(encode(texts=["a", ""], add_bos=True)) == [[start, a, end], [start, end]]
    assert ids_of(encode(texts=["a"], eos_token="<s>")) == [[a, start]]


def test_only_empty_documents(encode):
    cache = encode(texts=["", ""], add_eos=False)
    assert (ids_of(cache), len(cache.tokens)) == ([[], []], 0)


@pytest.mark.parametrize("compress", [False, True])
def test_a_document_may_span_segments(encode, oracle, tmp_path, small_tasks, monkeypatch, compress):
    monkeypatch.setattr(text_format, "_WINDOW", 512)
    text = "".join(real_texts(10))[:40_000]
    (tmp_path / "long.txt").write_bytes(f"first{EOT}{text}{EOT}last".encode())
    cache = encode([tmp_path / "long.txt"], compress=compress)
    assert describe_cache(cache.path)["segments"] > 3
    assert ids_of(cache) == expected_ids(oracle, ["first", text, "last"])


@pytest.mark.parametrize(("vocab_size", "dtype"), [(65_536, "uint16"), (65_537, "uint32")])
def test_no_id_wraps(encode, tmp_path, vocab_size, dtype):
    padded_tokenizer(tmp_path / "tokenizer.json", vocab_size)
    cache = encode(texts=["a"], tokenizer=tmp_path / "tokenizer.json")
    assert (cache.dtype.name, cache[0][-1], cache.vocab_size) == (dtype, vocab_size - 1, vocab_size)


def test_dropped_bytes_are_reported_on_a_hit_too(encode, tmp_path):
    oracle = padded_tokenizer(tmp_path / "tokenizer.json", 300, without="x")
    data = write_jsonl(tmp_path / "a.jsonl", ["axbx"])
    for _ in range(2):
        with pytest.warns(mmbpe.DataWarning, match="2 bytes dropped"):
            cache = encode([data], tokenizer=tmp_path / "tokenizer.json")
        assert ids_of(cache) == expected_ids(oracle, ["axbx"])


def test_skipped_records_are_reported_on_a_hit_too(encode, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": null}\n{"text": "b"}\n')
    for _ in range(2):
        with pytest.warns(mmbpe.DataWarning, match="Skipped 1 bad record"):
            assert len(encode([tmp_path / "a.jsonl"])) == 2


def test_bad_calls(encode, tmp_path, root):
    (tmp_path / "empty").mkdir()
    with pytest.raises(mmbpe.Error, match="no document"):
        encode([tmp_path / "empty"])
    with pytest.raises(mmbpe.Error, match="no such file"):
        encode([tmp_path / "missing"])
    with pytest.raises(mmbpe.UsageError, match="needs a tokenizer"):
        mmbpe.encode(texts=["a"])
    with pytest.raises(mmbpe.UsageError, match="Word counts"):
        encode([tmp_path], format="counts")
    with pytest.raises(mmbpe.Error, match="not a token cache"):
        mmbpe.TokenCache.open(tmp_path)
    assert not list(root.rglob("manifest.json"))


@pytest.mark.parametrize("limit", [{}, {"max_docs": 1}])
def test_the_least_budget_that_is_named_works(encode, tmp_path, limit):
    data = write_jsonl(tmp_path / "a.jsonl", ["a"])
    with pytest.raises(mmbpe.Error, match="least that would do") as refusal:
        encode([data], memory="20M", **limit)
    least = re.search(r"--memory (\d+M)", str(refusal.value))[1]
    assert len(encode([data], memory=least, **limit)) == 1


def test_workers_and_budget_change_no_byte(encode, tmp_path, small_tasks, monkeypatch):
    monkeypatch.setattr(find, "_BYTES_WORTH_A_WORKER", 1)
    data = write_jsonl(tmp_path / "a.jsonl", documents(3, 200))
    one = encode([data], cache_dir=tmp_path / "one", memory="200M")
    two = encode([data], cache_dir=tmp_path / "two", memory="1G", workers=2)
    assert (one.path / "manifest.json").read_bytes() == (two.path / "manifest.json").read_bytes()
    assert files_in(tmp_path / "one") == files_in(tmp_path / "two")


def test_tiny_files_share_a_segment(encode, tmp_path, root):
    (tmp_path / "data").mkdir()
    for number in range(100):
        (tmp_path / f"data/{number:03}.txt").write_text("the same")
    encode([tmp_path / "data"])
    (tmp_path / "data/last.txt").write_text("new")
    cache = encode([tmp_path / "data"])
    assert (len(cache), len(segments_in(root))) == (101, 2)
    assert len(json.loads((cache.path / "manifest.json").read_text())["runs"]) == 2


@pytest.mark.parametrize("count", [2, 3, 40])
def test_shards_make_up_the_whole(encode, oracle, tmp_path, small_tasks, count):
    texts = documents(4, 30)
    (tmp_path / "a.txt").write_bytes(EOT.join(filter(None, texts)).encode())
    shards = [encode([tmp_path / "a.txt"], shard=(index, count)) for index in range(count)]
    assert [ids for shard in shards for ids in ids_of(shard)] == ids_of(
        encode([tmp_path / "a.txt"])
    )
    assert len({shard.path for shard in shards}) == count


def test_parquet_and_compressed_inputs_give_the_same_ids(encode, oracle, tmp_path, small_tasks):
    texts = documents(6)
    parquet.write_table(pyarrow.table({"text": texts}), tmp_path / "a.parquet", row_group_size=10)
    lines = write_jsonl(tmp_path / "a.jsonl", texts).read_bytes()
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines))
    for path in (tmp_path / "a.parquet", tmp_path / "a.jsonl.gz"):
        shards = [encode([path], shard=(index, 3)) for index in range(3)]
        assert [ids for shard in shards for ids in ids_of(shard)] == expected_ids(oracle, texts)
        assert ids_of(encode([path])) == expected_ids(oracle, texts)


def test_numpy_alone_reads_a_cache_as_the_manual_says(encode, oracle, tmp_path, small_tasks):
    manual = (Path(__file__).parents[2] / "docs/caches.md").read_text(encoding="utf-8")
    names = {}
    exec(re.search(r"```python\n(import json.*?)```", manual, re.DOTALL)[1], names)
    texts = documents(5)
    cache = encode([write_jsonl(tmp_path / "a.jsonl", texts)])
    found = [
        part.tolist()
        for ids, ends in names["read_runs"](cache.path)
        for part in np.split(ids, ends)
    ]
    assert [ids for ids in found if ids] == expected_ids(oracle, texts)


def test_command_prints_only_the_path(oracle, tokenizer_file, root):
    arguments = ("encode", "-", "--lines", "-t", tokenizer_file, "--cache-dir", root)
    done = run_cli(*arguments, input="one\ntwo\n")
    cache = mmbpe.TokenCache.open(done.stdout.removesuffix("\n"))
    assert len(cache) == 2
    assert "2 documents" in done.stderr
    again = run_cli(*arguments, "--quiet", input="one\ntwo\n")
    assert (again.stdout, again.stderr) == (done.stdout, "")


def test_one_byte_documents_take_flat_memory(tokenizer_file, tmp_path):
    peaks = []
    for count in (1_000_000, 4_000_000):
        (tmp_path / "a.txt").write_bytes(b"a\n" * count)
        options = ("--lines", "--memory", "256M", "--cache-dir", tmp_path / str(count))
        peaks.append(peak_memory("encode", tmp_path / "a.txt", "-t", tokenizer_file, *options))
        (cache,) = (tmp_path / str(count)).glob("*-*")
        assert len(mmbpe.TokenCache.open(cache)) == count
    assert peaks[1] < min(peaks[0] + (12 << 20), 256 << 20)
