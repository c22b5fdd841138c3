"""`--shard I/N` from end to end: the shards together are the corpus."""

from collections import Counter

import pytest
from stores import counts_in, files_in
from support import real_texts, run_cli

import mmbpe


def shards_of(inputs, folder, count):
    return [
        mmbpe.ingest(inputs, folder / f"{index}.store", shard=f"{index}/{count}", workers=1)
        for index in range(count)
    ]


def trained_files(stores, folder):
    mmbpe.train(stores, folder, vocab_size=700, workers=1)
    files = files_in(folder)
    del files["meta.json"]  # it lists the stores
    return files


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "texts").mkdir()
    for number, text in enumerate(real_texts(12)):
        (tmp_path / "texts" / f"{number}.txt").write_text(text, encoding="utf-8")
    return tmp_path / "texts"


@pytest.mark.parametrize("corpus", ["large_text", "folder"])
def test_shards_train_as_the_whole(corpus, request, tmp_path):
    inputs = request.getfixturevalue(corpus)
    whole = mmbpe.ingest(inputs, tmp_path / "whole.store", workers=1)
    shards = shards_of(inputs, tmp_path, 3)
    assert sum(shard.bytes > 0 for shard in shards) > 1
    assert sum(shard.documents for shard in shards) == whole.documents
    assert sum((Counter(counts_in(shard)) for shard in shards), Counter()) == counts_in(whole)
    assert trained_files(shards[::-1], tmp_path / "a") == trained_files(whole, tmp_path / "b")


def test_shards_encode_as_the_whole(large_text, folder, tmp_path):
    tokenizer = mmbpe.train(mmbpe.ingest(folder, tmp_path / "store"), vocab_size=400)
    whole = mmbpe.encode(large_text, tokenizer, workers=1)
    shards = [mmbpe.encode(large_text, tokenizer, shard=(i, 2), workers=1) for i in range(2)]
    assert all(map(len, shards))
    assert [ids.tobytes() for shard in shards for ids in shard] == [ids.tobytes() for ids in whole]


def test_an_empty_share_is_no_error(tmp_path):
    (tmp_path / "one.txt").write_text(real_texts(1)[0], encoding="utf-8")
    shards = shards_of(tmp_path / "one.txt", tmp_path, 3)
    assert sorted(shard.documents for shard in shards) == [0, 0, 1]
    whole = mmbpe.ingest(tmp_path / "one.txt", tmp_path / "whole.store")
    assert trained_files(shards, tmp_path / "a") == trained_files(whole, tmp_path / "b")


def test_a_missing_or_repeated_shard_is_named(folder, tmp_path):
    first, second, third = (shard.path for shard in shards_of(folder, tmp_path, 3))
    train = ("train", "-o", tmp_path / "tokenizer", "--vocab-size", 300)
    missing = run_cli(*train, first, third, status=1).stderr
    assert "missing" in missing and "1/3" in missing
    assert "2/3 is repeated" in run_cli(*train, first, second, third, third, status=1).stderr
