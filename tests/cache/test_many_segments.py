"""Opening a cache, and reading a little of it, costs no work for each segment."""

import json
import os

import numpy as np
import pytest
import xxhash
from cache.caches import documents, expected_ids, ids_of, segments_in, write_jsonl

import mmbpe
from mmbpe.cache.info import take_inventory, verify_cache
from mmbpe.cache.read import tokens
from mmbpe.cache.read.token_cache import runs_of
from mmbpe.runtime.integrity import json_checksum

TEXTS = documents(3, 60)


@pytest.fixture
def build(encode, tmp_path, small_tasks, monkeypatch):
    monkeypatch.setattr("mmbpe.cache.manifest._SEGMENTS_LOOKED_AT", 2)
    paths = [write_jsonl(tmp_path / f"{k}.jsonl", TEXTS[k : k + 6]) for k in range(0, 67, 6)]
    return lambda: encode(paths)


def test_a_first_batch_looks_at_few_segments(build, root, monkeypatch):
    path, seen = build().path, set()
    assert len(segments_in(root)) > 10

    def watched(call):
        return lambda name, *rest, **more: seen.add(str(name)) or call(name, *rest, **more)

    for name in ("stat", "open"):
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    loader = mmbpe.Loader(path, batch_size=1, block_size=4, split="train")
    next(loader), loader.explain(0)
    assert len([name for name in seen if name.endswith(".segment")]) <= 5


def test_what_opening_passes_over_is_still_found(build, root, oracle):
    path = build().path
    os.utime(path / "manifest.json", (1, 1))
    damaged = segments_in(root)[0]
    damaged.write_bytes(bytes(damaged.stat().st_size))
    cache = mmbpe.TokenCache.open(path)
    assert take_inventory(root)[0].last_used > 1
    with pytest.raises(mmbpe.Error, match=damaged.name):
        ids_of(cache)
    assert damaged.name in str(verify_cache(path)[0])
    with pytest.warns(mmbpe.DataWarning, match=damaged.name):
        assert ids_of(build()) == expected_ids(oracle, TEXTS)


def test_few_readers_serve_all_segments(build, oracle, monkeypatch):
    monkeypatch.setattr(tokens, "_MOST_READERS", 3)
    cache, expected = build(), expected_ids(oracle, TEXTS)
    assert ids_of(cache) == expected and len(runs_of(cache)._readers) <= 3
    owners = np.arange(len(expected)).repeat(list(map(len, expected)))
    assert list(map(runs_of(cache).document_at, range(len(owners)))) == owners.tolist()


def test_a_long_record_has_the_checksum_of_its_whole_text():
    record = {"z": [[k, {"b": 1, "a": "é"}] for k in range(2500)], "é": None, "a": [0] * 2000}
    text = json.dumps(record, sort_keys=True, separators=(",", ":"))
    assert json_checksum(record) == xxhash.xxh3_128_hexdigest(text.encode())
