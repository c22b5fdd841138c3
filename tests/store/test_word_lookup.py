"""`Store.count`, `Store.most_common` and `mmbpe info --top`, against `collections.Counter`."""

import json
import multiprocessing
import pickle
import random
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from stores import counts_in, files_in, rare_words, store_of
from support import run_cli

import mmbpe

ODD = {
    "中" * 200: 90_000,
    "x" * 255: 80_000,
    "x" * 256: 70_000,
    "y" * 300_000: 7,
    "\x1b[2J\n": 10**6,
}


@pytest.fixture(scope="module")
def counts():
    words = sorted(set(rare_words(40_000).decode().split()))
    return Counter({word: 20_000 // rank + 1 for rank, word in enumerate(words, 1)} | ODD)


@pytest.fixture(scope="module")
def store(counts, tmp_path_factory):
    return store_of(counts, tmp_path_factory.mktemp("lookup") / "store", workers=1)


def check_ranking(ranking, counts, n):
    assert [count for _, count in ranking] == [count for _, count in counts.most_common(n)]
    assert len(dict(ranking)) == len(ranking)
    assert all(counts[word] == count for word, count in ranking)


def test_counts(store, counts):
    absent = ["", "never seen", "x" * 254, "x" * 600, "\ud800", *map(str, range(30))]
    for word in [*ODD, *random.Random(0).sample(sorted(counts), 200), *absent]:
        assert store.count(word) == counts[word]
    with pytest.raises(mmbpe.UsageError, match="string"):
        store.count(5)


def test_every_ranking_is_the_beginning_of_the_whole_one(store, counts):
    whole = store.most_common()
    check_ranking(whole, counts, None)
    for n in (0, 1, 10, 499, 500, 501, 3000, 5000, 15_000, 10**30):
        assert store.most_common(n) == whole[:n]
    assert store.most_common(-1) == []


def test_equal_counts_rank_alike_in_the_database_and_the_chunks(tmp_path):
    store = store_of({f"w{number}": 700 for number in range(5000)}, tmp_path / "store")
    assert len(list(tmp_path.glob("store/chunks/*"))) > 1
    whole = store.most_common()
    assert all(store.most_common(n) == whole[:n] for n in range(1, 1200, 97))


def test_frequent_words_need_no_chunk_and_nothing_is_written(store, counts, tmp_path):
    copy = mmbpe.Store.open(shutil.copytree(store, tmp_path / "copy"))
    shutil.rmtree(copy.path / "chunks")
    before = files_in(copy.path)
    assert copy.most_common(1) == counts.most_common(1)
    assert all(copy.count(word) == count for word, count in counts.most_common(50)[4:])
    assert files_in(copy.path) == before
    with pytest.raises(mmbpe.Error, match="missing"):
        copy.count(counts.most_common()[-1][0])


def test_threads_forks_and_copies(store, counts):
    words = sorted(counts)[:60]
    twin = pickle.loads(pickle.dumps(store))
    assert twin == store == mmbpe.Store.open(store.path)
    expected = [counts[word] for word in words]
    with ThreadPoolExecutor(4) as threads:
        answers = [threads.map(each.count, words) for each in (store, twin)]
        assert [*map(list, answers)] == [expected, expected]
    if "fork" in multiprocessing.get_all_start_methods():
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.map(store.count, words) == expected


def test_an_open_store_sees_what_was_added(tmp_path):
    store = store_of({"cat": 2, "dog": 1}, tmp_path / "store")
    assert store.most_common(1) == [("cat", 2)]
    (tmp_path / "more.json").write_text('{"dog": 5}')
    mmbpe.ingest(tmp_path / "more.json", store.path, format="counts")
    assert (store.count("dog"), store.most_common(5)) == (6, [("dog", 6), ("cat", 2)])


def test_damage_is_named_or_harmless(store, counts, tmp_path):
    copy = mmbpe.Store.open(shutil.copytree(store, tmp_path / "copy"))
    rng = random.Random(0)
    words = rng.sample(sorted(counts), 30)
    for path in (copy.path / "words.lmdb", min((copy.path / "chunks").iterdir())):
        whole, errors = path.read_bytes(), []
        for place in rng.sample(range(len(whole)), 5):
            flipped = bytearray(whole)
            flipped[place] ^= 1 << place % 8
            for damaged in (flipped, whole[:place]):
                path.write_bytes(damaged)
                for word in words:
                    try:
                        assert copy.count(word) == counts[word]
                    except mmbpe.Error as error:
                        errors.append(str(error))
        assert errors
        assert all(f"{path.name} is damaged" in error for error in errors)
        path.write_bytes(whole)


def test_a_released_store_is_scanned():
    store = mmbpe.Store.open(Path(__file__).parents[1] / "released/1/store")
    counts = Counter(counts_in(store))
    check_ranking(store.most_common(20), counts, 20)
    for word in [*sorted(counts)[:20], "never seen"]:
        assert store.count(word) == counts[word]


def test_info_lists_the_top_words(store, counts):
    facts = json.loads(run_cli("info", store.path, "--top", 3, "--json").stdout)
    assert [(row["word"], row["count"]) for row in facts["top"]] == counts.most_common(3)
    lines = run_cli("info", store.path, "--top", 2).stdout.splitlines()
    assert lines[-2:] == ['1,000,000  "\\u001b[2J\\n"', f'   90,000  "{"中" * 200}"']
    tokenizer = Path(__file__).parents[1] / "released/1/tokenizer"
    assert "store" in run_cli("info", tokenizer, "--top", 2, status=2).stderr
