"""`prune` and `id_map`."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
from stores import store_of
from support import odd_texts, real_texts, run_cli

import mmbpe
from mmbpe.tokenizer.segmenters import Bpe
from mmbpe.training.mix import summed_in_shares

WIDE = [*real_texts(5), *odd_texts(0, 300)]
NARROW = [real_texts(1)[0], "é 中文 " * 40]
KINDS = {
    "bpe": ("cl100k", {}),
    "bpe of characters": ("sentencepiece", {}),
    "unigram": ("gpt2", {"algorithm": "unigram"}),
    "unigram of characters": ("sentencepiece", {"algorithm": "unigram"}),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """By kind, a tokenizer and a store of less text than it was trained on."""
    folder, made = tmp_path_factory.mktemp("prune"), {}
    for name, (pattern, options) in KINDS.items():
        wide = mmbpe.ingest(texts=WIDE, output=folder / name, pattern=pattern)
        old = mmbpe.train(wide, vocab_size=1500, pad_token="<pad>", added_token="<x>", **options)
        made[name] = old, mmbpe.ingest(texts=NARROW, output=folder / f"{name} 2", template=old)
    return made


def tokens_in(tokenizer, texts):
    return len(tokenizer.encode_batch(texts).ids)


@pytest.mark.parametrize("kind", KINDS)
def test_a_pruned_tokenizer_spells_all_text_and_states_its_cost(kind, made, tmp_path):
    old, store = made[kind]
    small = mmbpe.prune(old, store, tmp_path / "small", vocab_size=500)
    assert small.vocab_size == 500
    assert small.id_to_token(small.pad_id) == "<pad>" and len(small.encode("<x>")) == 1
    old_ids = [id_ for (id_,) in mmbpe.id_map(old, small)]
    assert old_ids == sorted(old.get_vocab()[small.id_to_token(id_)] for id_ in range(500))

    peer = tokenizers.Tokenizer.from_file(str(tmp_path / "small/tokenizer.json"))
    kept, unchanged = set(old_ids), 0
    for text in [*odd_texts(1, 100), *NARROW[0].splitlines(), *real_texts(2)[1].split()]:
        ids = small.encode(text)
        assert ids == peer.encode(text).ids and small.decode(ids) == text
        if kept.issuperset(old.encode(text)):
            assert [old_ids[id_] for id_ in ids] == old.encode(text)
            unchanged += 1
    assert unchanged > 50

    meta = json.loads((tmp_path / "small/meta.json").read_bytes())
    assert meta["tokens_before"] == tokens_in(old, NARROW)
    assert meta["tokens_after"] == tokens_in(small, NARROW) > meta["tokens_before"]
    assert tokens_in(mmbpe.prune(old, store, vocab_size=1100), NARROW) == meta["tokens_before"]


def test_the_cheapest_leaf_goes_and_its_parts_take_over(tmp_path):
    old = mmbpe.train(store_of({"abc": 9, "xy": 5, "pq": 3}, tmp_path / "a"), vocab_size=261)
    uses = store_of({"abc": 4, "xy": 3}, tmp_path / "b"), store_of({"pq": 1}, tmp_path / "c")

    def kept(size, weight=1):
        small = mmbpe.prune(old, [uses[0], (uses[1], weight)], vocab_size=size)
        return [small.id_to_token(id_) for id_ in range(257, size)]

    assert [kept(size) for size in (260, 259, 258)] == [["ab", "abc", "xy"], ["ab", "abc"], ["ab"]]
    assert kept(258, weight=4.5) == ["pq"]


def test_of_several_merges_only_the_one_in_use_holds_its_parts(tmp_path):
    model = mmbpe.train(
        store_of({"abc": 9, "bc": 2, "ab": 5}, tmp_path / "a"), vocab_size=260
    )._model
    rows = [("a", "b", "ab"), ("b", "c", "bc"), ("ab", "c", "abc"), ("a", "bc", "abc")]
    merges = np.array([[model.ids[name] for name in row] for row in rows], np.int32)
    old = mmbpe.Tokenizer(replace(model, segmenter=Bpe(merges)))
    small = mmbpe.prune(old, store_of({"abc": 1, "bc": 1}, tmp_path / "b"), vocab_size=260)
    assert small.fingerprint == old.fingerprint
    small = mmbpe.prune(old, store_of({"abc": 5, "bc": 1}, tmp_path / "c"), vocab_size=259)
    assert small.encode("abc") == [258] and small.token_to_id("bc") is None


def test_characters_without_a_fallback_all_stay(made):
    old, store = made["unigram of characters"]
    old = mmbpe.Tokenizer(replace(old._model, byte_fallback=False))
    small = mmbpe.prune(old, store, vocab_size=300)
    assert small._model.character_ids.keys() == old._model.character_ids.keys()


def test_the_command(made, tmp_path):
    old, store = made["bpe"]
    old.save(tmp_path / "old")
    command = "prune", tmp_path / "old", f"{store.path}:2", "-o", tmp_path / "new", "--vocab-size"
    done = run_cli(*command, 500, "--memory", "128M")
    assert f"in place of {2 * tokens_in(old, NARROW):,} (+" in done.stderr
    expected = mmbpe.prune(old, store, vocab_size=500)
    assert mmbpe.Tokenizer.load(tmp_path / "new").fingerprint == expected.fingerprint
    assert "take 259 ids" in run_cli(*command, 258, status=2).stderr
    with pytest.raises(mmbpe.UsageError, match="more than the tokenizer's 1,500 tokens"):
        mmbpe.prune(old, store, vocab_size=1501)


def test_a_store_that_splits_otherwise(made):
    with pytest.warns(mmbpe.DataWarning, match="are estimates"):
        small = mmbpe.prune(made["bpe of characters"][0], made["bpe"][1], vocab_size=700)
    assert small.token_to_id("▁the") is not None
    with pytest.raises(mmbpe.Error, match="as --template"):
        mmbpe.prune(made["bpe"][0], made["bpe of characters"][1], vocab_size=700)


def test_a_restart_counts_nothing_again(made, tmp_path, monkeypatch):
    old, store = made["unigram"]
    calm, sizes = mmbpe.prune(old, store, vocab_size=500), []

    def stopping(*arguments):
        sizes.append(len(uses := summed_in_shares(*arguments)))
        if len(sizes) == 3:
            raise KeyboardInterrupt
        return uses

    monkeypatch.setattr("mmbpe.training.prune.summed_in_shares", stopping)
    with pytest.raises(KeyboardInterrupt):
        mmbpe.prune(old, store, vocab_size=500, work_dir=tmp_path)
    assert (
        mmbpe.prune(old, store, vocab_size=500, work_dir=tmp_path).fingerprint == calm.fingerprint
    )
    assert sizes[1] > sizes[2] == sizes[3] and not list(tmp_path.iterdir())


@pytest.mark.parametrize("old_kind", KINDS)
@pytest.mark.parametrize("new_kind", KINDS)
def test_id_map_spells_every_token_of_any_tokenizer(old_kind, new_kind, made):
    (old, _), (new, _) = made[old_kind], made[new_kind]
    mapped = mmbpe.id_map(old, new)
    assert len(mapped) == new.vocab_size and mapped[new.eos_id] == [old.eos_id]
    texts = [new._decoder.token(id_) for id_ in range(new.vocab_size)]
    assert [b"".join(map(old._decoder.token, ids)) for ids in mapped] == texts
    assert any(text.decode(errors="ignore").encode() != text for text in texts)
    known = {old._decoder.token(id_) for id_ in range(old.vocab_size)}
    assert all(len(ids) == 1 for ids, text in zip(mapped, texts, strict=True) if text in known)


def test_id_map_warns_of_bytes_that_the_old_tokenizer_lacks(made):
    old = mmbpe.Tokenizer(replace(made["unigram of characters"][0]._model, byte_fallback=False))
    new = made["bpe"][0]
    with pytest.warns(mmbpe.DataWarning, match="no token for some bytes"):
        assert mmbpe.id_map(old, new)[new.token_to_id(b"\xff")] == [old.token_to_id("<unk>")]
