"""What a release wrote still opens. The files in released/ are never made again."""

import shutil
from pathlib import Path

import pytest
from stores import counts_in, expected_counts, merges_of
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


def test_plain_and_compressed_caches_open(first):
    tokenizer = mmbpe.Tokenizer.load(first / "tokenizer")
    paths = [manifest.parent for manifest in first.glob("caches/*/manifest.json")]
    assert len(paths) == 2
    for path in paths:
        run_cli("verify", path)
        cache = mmbpe.TokenCache.open(path)
        assert [ids.tolist() for ids in cache] == [[*tokenizer.encode(t), 0] for t in TEXTS]
