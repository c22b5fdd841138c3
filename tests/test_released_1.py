"""What a release wrote still opens. The files in released/ are never made again."""

import json
import shutil
from pathlib import Path

import pytest
from released_inputs import texts_in
from stores import counts_in, expected_counts, files_in, merges_of
from support import run_cli

import mmbpe
from mmbpe.training.bpe.checkpoint import Learned

TEXTS = ["the cat sat on the mat", "", "der Donaudampfschifffahrtskapitän, 猫"]


@pytest.fixture
def first(tmp_path):
    """Format version 1: a store of TEXTS, the tokenizer of 270 ids trained on it, the checkpoint
    of that run, and the caches of TEXTS."""
    return Path(shutil.copytree(Path(__file__).parent / "released/1", tmp_path / "1"))


@pytest.mark.filterwarnings("ignore::mmbpe.DataWarning")
def test_a_store_opens_and_grows(first):
    run_cli("verify", first / "store")
    assert counts_in(first / "store") == expected_counts(TEXTS)
    assert mmbpe.ingest(texts=TEXTS, output=first / "store", pattern="gpt2").documents == 3
    grown = mmbpe.ingest(texts=["the dog"], output=first / "store", pattern="gpt2")
    assert counts_in(grown) == expected_counts([*TEXTS, "the dog"])


def test_a_store_is_ordered_by_the_hash_of_today(first, tmp_path):
    fresh = mmbpe.ingest(texts=TEXTS, output=tmp_path / "fresh", pattern="gpt2")
    assert list(counts_in(first / "store")) == list(counts_in(fresh))


def test_a_tokenizer_and_its_checkpoint_open(first):
    run_cli("verify", first / "tokenizer")
    loaded = mmbpe.Tokenizer.load(first / "tokenizer")
    assert loaded.fingerprint == mmbpe.train(first / "store", vocab_size=270).fingerprint
    assert loaded.fingerprint in (first / "tokenizer/meta.json").read_text()
    pairs = Learned.load(first / "checkpoint.json").pairs().tolist()
    assert [tuple(loaded.decode_bytes([id_]) for id_ in pair) for pair in pairs] == merges_of(
        loaded
    )


def test_a_stopped_run_is_found_in_the_folder_that_the_release_named(first, caplog):
    folder = first / ".mmbpe-train-6f6c42a1f7ba2ac8"
    folder.mkdir()
    shutil.copy(first / "checkpoint.json", folder)
    with caplog.at_level("INFO", "mmbpe"):
        resumed = mmbpe.train(first / "store", vocab_size=270, work_dir=first)
    assert "Resuming after 13 merges" in caplog.text
    assert resumed.fingerprint == mmbpe.Tokenizer.load(first / "tokenizer").fingerprint


def test_plain_and_compressed_caches_open(first):
    tokenizer = mmbpe.Tokenizer.load(first / "tokenizer")
    paths = [manifest.parent for manifest in first.glob("caches/*/manifest.json")]
    assert len(paths) == 2
    for path in paths:
        run_cli("verify", path)
        cache = mmbpe.TokenCache.open(path)
        assert [ids.tolist() for ids in cache] == [[*tokenizer.encode(t), 0] for t in TEXTS]


def test_a_store_is_read_without_a_write(first):
    before, expected = files_in(first / "store"), expected_counts(TEXTS)
    store = mmbpe.Store.open(first / "store")
    assert (store.count(" the"), dict(store.most_common(100))) == (expected[" the"], expected)
    mmbpe.train(store, vocab_size=270)
    assert files_in(first / "store") == before


def test_a_stopped_ingest_goes_on(first, small_tasks, caplog):
    """It had sealed a.txt, and counted b.txt, c.txt and 67 lines of d.jsonl, which have moved."""
    corpus = first / "from-files/corpus"
    with caplog.at_level("INFO"):
        store = mmbpe.ingest(corpus, first / "from-files/stopped.store", pattern="gpt2")
    assert "Skipped 3 files" in caplog.text
    assert "Added 33 documents" in caplog.text
    assert (counts_in(store), store.documents) == (expected_counts(texts_in(corpus)), 103)
    run_cli("verify", store.path)


def test_the_same_encode_finds_its_cache_and_a_loader_goes_on(first, tmp_path):
    folder = first / "from-files"
    (old,) = (folder / "caches").glob("*-*")
    before, saved = files_in(old), json.loads((folder / "loader.json").read_text())
    found, fresh = (
        mmbpe.encode(folder / "corpus", first / "tokenizer", cache_dir=root)
        for root in (old.parent, tmp_path / "fresh")
    )
    assert (found.path, files_in(old), fresh.path.name) == (old, before, old.name)
    assert len(list(old.parent.rglob("*.segment"))) == 1
    for cache in (found, fresh):
        loader = mmbpe.Loader([cache], batch_size=2, block_size=8, seed=3)
        loader.load_state_dict(saved["state"])
        assert [next(loader)[0].tolist() for _ in range(3)] == saved["inputs"]


@pytest.mark.parametrize(
    ("name", "texts"),
    [("words.csv", ["apple", "pear", "response", "banana"]), ("wiki", ["the cat", "the mat"])],
)
@pytest.mark.parametrize("more", [None, []], ids=["files", "with a stream"])
def test_a_cache_of_misread_files_opens_but_is_not_handed_out(first, name, texts, more):
    root, tokenizer = first / "misread/caches", mmbpe.Tokenizer.load(first / "tokenizer")
    old = {path: files_in(path) for path in root.glob("*-*")}
    for _ in range(3):
        cache = mmbpe.encode(root.parent / "corpus" / name, tokenizer, texts=more, cache_dir=root)
        assert [ids.tolist() for ids in cache] == [[*tokenizer.encode(t), 0] for t in texts]
        shutil.rmtree(next(root.glob("shared/*")) / "memos", ignore_errors=True)
    assert set(root.glob("*-*")) == {*old, cache.path}
    for path, files in old.items():
        assert (len(mmbpe.TokenCache.open(path)), files_in(path)) == (1, files)
    with pytest.raises(mmbpe.Error, match="Git LFS"):
        mmbpe.encode(root.parent / "corpus/pointer", tokenizer, cache_dir=root)


def test_the_column_that_it_chose_finds_a_cache_that_leaves_much_out(first):
    root = first / "misread/caches"
    old, call = set(root.glob("*-*")), (root.parent / "corpus/pairs.csv", first / "tokenizer")
    for _ in range(2):
        assert mmbpe.encode(*call, cache_dir=root, column="prompt").path in old
    assert mmbpe.encode(*call, cache_dir=root).path not in old


def test_a_store_refuses_an_option_that_it_was_made_without(first):
    with pytest.raises(mmbpe.Error, match="its --records is left out, not 'data'"):
        mmbpe.ingest(texts=TEXTS, output=first / "store", pattern="gpt2", records="data")
