"""Inputs that other trainers get wrong, and agreement with Hugging Face's trainer."""

import json
import os
import random

import naive
import pytest
from stores import expected_counts, files_in, merges_of, rare_words, store_of
from support import peak_memory, real_texts, run_cli
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import mmbpe
from mmbpe.corpus.formats import format
from mmbpe.corpus.sources import decoding
from mmbpe.store import chunks
from mmbpe.training import workspace
from mmbpe.training.bpe import fragments, pair_counting, rounds

pytestmark = pytest.mark.filterwarnings("ignore:The pairs ran out")


def train_on(texts, folder, vocab_size, *, special=None, **options):
    store = mmbpe.ingest(texts=texts, output=folder / "store", pattern="gpt2", special=special)
    return mmbpe.train(store, folder / "tokenizer", vocab_size=vocab_size, **options)


def hugging_face_model(texts, vocab_size, **options):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
        **options,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return json.loads(tokenizer.to_str())["model"]


def assert_same_model(folder, expected):
    ours = json.loads((folder / "tokenizer.json").read_bytes())["model"]
    assert ours["vocab"] == expected["vocab"]
    assert [
        merge.split(" ") if isinstance(merge, str) else merge for merge in ours["merges"]
    ] == expected["merges"]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"hot_pairs": 200}, {}),
        ({"hot_pairs": 10**6}, {}),
        ({"min_frequency": 30}, {"min_frequency": 30}),
        ({"max_token_bytes": 4, "hot_pairs": 300}, {"max_token_length": 5}),
    ],
)
def test_the_result_is_that_of_hugging_face(tmp_path, ours, theirs):
    train_on(real_texts(30), tmp_path, 3000, report=tmp_path / "report.json", **ours)
    assert_same_model(tmp_path / "tokenizer", hugging_face_model(real_texts(30), 3000, **theirs))
    taken = len(json.loads((tmp_path / "report.json").read_text())["rounds"])
    assert taken > 5 if ours.get("hot_pairs", 1000) < 1000 else taken == 1


def test_more_workers_than_chunks_sift_pairs_and_sum_fragments(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "PAGE_SYMBOLS", 1 << 12)
    monkeypatch.setattr(workspace, "_SYMBOLS_WORTH_A_WORKER", 1)
    monkeypatch.setattr(rounds, "_LEAST_SYMBOLS_WORTH_A_SIEVE", 0)
    monkeypatch.setattr(rounds, "_LEAST_SYMBOLS_WORTH_A_ROUND", 20_000)
    monkeypatch.setattr(pair_counting, "_FLOOR_TO_SLACK", 1)
    shared, add_up = [], rounds.summed_in_workers
    monkeypatch.setattr(
        rounds, "summed_in_workers", lambda *given: shared.append(len(given[0])) or add_up(*given)
    )
    store = mmbpe.ingest(texts=real_texts(30), output=tmp_path / "store", pattern="gpt2", workers=1)
    mmbpe.train(store, tmp_path / "tokenizer", vocab_size=3000, workers=5)
    assert_same_model(tmp_path / "tokenizer", hugging_face_model(real_texts(30), 3000))
    assert set(shared) == {5}


def test_cramped_tables_and_wide_ids_change_nothing(tmp_path, monkeypatch):
    """Every table overflows, and the ids outgrow the 16 bits of the scratch files."""
    texts = [rare_words(40_000).decode()]
    cramped = {pair_counting: 1 << 19, fragments: 1 << 21}
    for module, memory in cramped.items():
        monkeypatch.setattr(module, "table_memory", lambda memory=memory: memory)
    monkeypatch.setattr(rounds, "release_freed_memory", lambda: False)  # so that none is lent
    train_on(texts, tmp_path, 36_000, workers=1)
    assert_same_model(tmp_path / "tokenizer", hugging_face_model(texts, 36_000))


@pytest.mark.parametrize("limits", [{}, {"max_token_bytes": 4}])
def test_cold_pairs_that_pass_for_hot_change_nothing(tmp_path, monkeypatch, limits):
    def fragment_symbols():
        mmbpe.train(store, output, vocab_size=1500, hot_pairs=200, report=report, **limits)
        return json.loads(report.read_text())["rounds"][0]["fragment_symbols"]

    store = mmbpe.ingest(texts=real_texts(30), output=tmp_path / "store", pattern="gpt2")
    output, report = tmp_path / "tokenizer", tmp_path / "report.json"
    usual = fragment_symbols()
    monkeypatch.setattr(fragments, "_MOST_FILTER_BITS", 3)
    assert fragment_symbols() > usual
    theirs = {"max_token_length": 5} if limits else {}
    assert_same_model(output, hugging_face_model(real_texts(30), 1500, **theirs))


def test_counts_have_64_bits(tmp_path):
    store = store_of({"ab": 2**32 + 1, "cd": 5, "ef": 2**60}, tmp_path / "store")
    expected = [(b"e", b"f"), (b"a", b"b"), (b"c", b"d")]
    assert merges_of(mmbpe.train(store, vocab_size=260)) == expected


def test_workers_budget_order_and_hash_seed_change_nothing(tmp_path):
    paths = [tmp_path / "a.txt", tmp_path / "b.txt"]
    paths[0].write_bytes(b"ab cd ef" + rare_words(400_000))
    paths[1].write_text("".join(real_texts(10)), encoding="utf-8")
    results = []
    for seed, (order, options) in enumerate(
        [(1, ["--workers", 1]), (-1, ["--workers", 2, "--memory", "256M"])]
    ):
        (folder := tmp_path / str(seed)).mkdir()
        settings = {"cwd": folder, "env": os.environ | {"PYTHONHASHSEED": str(seed)}}
        run_cli("ingest", *paths[::order], "-o", "store", *options, **settings)
        run_cli("train", "store", "-o", "tok", "--vocab-size", 2000, *options, **settings)
        assert sorted(path.name for path in folder.iterdir()) == ["store", "tok"]
        results.append(files_in(folder / "tok"))
    assert results[0] == results[1]


@pytest.mark.parametrize("cap", [None, 2, 3])
def test_runs_of_one_letter(tmp_path, cap):
    text = "aaaa aaa abab"
    expected, _ = naive.train(expected_counts([text]), 40, max_token_bytes=cap)
    assert merges_of(train_on([text], tmp_path, 297, max_token_bytes=cap)) == expected


def test_one_word_of_70000_letters(tmp_path):
    word = "".join(random.Random(0).choices("abcdefgh", k=70_000))
    assert merges_of(train_on([word], tmp_path, 287, hot_pairs=8)) == naive.train({word: 1}, 30)[0]


def test_a_run_too_long_for_any_table_still_trains(tmp_path):
    merges = merges_of(train_on(["a" * 2**21], tmp_path, 262, memory="200M"))
    assert merges == [(b"a" * 2**power,) * 2 for power in range(5)]


def test_dna_without_a_space_stays_within_the_budget(tmp_path):
    path, store, budget = tmp_path / "dna.txt", tmp_path / "store", ["--memory", "256M"]
    path.write_text("".join(random.Random(0).choices("ACGT", k=5_000_000)))
    assert peak_memory("ingest", path, "-o", store, *budget) < 256 << 20
    assert (
        peak_memory("train", store, "-o", tmp_path / "tok", "--vocab-size", 600, *budget)
        < 256 << 20
    )
    assert peak_memory("encode", path, "-t", tmp_path / "tok", *budget) < 256 << 20
    trainer = mmbpe.Trainer()
    trainer.add_words({path.read_text(): 1})
    assert merges_of(mmbpe.Tokenizer.load(tmp_path / "tok")) == [trainer.step() for _ in range(343)]


def test_many_distinct_words_stay_within_the_budget(tmp_path):
    path, store, budget = tmp_path / "a.txt", tmp_path / "store", ["--memory", "256M"]
    path.write_bytes(rare_words(2_000_000))
    assert peak_memory("ingest", path, "-o", store, *budget) < 256 << 20
    assert (
        peak_memory("train", store, "-o", tmp_path / "tok", "--vocab-size", 500, *budget)
        < 256 << 20
    )


@pytest.mark.parametrize("block", [7, 64, 1000])
def test_line_ends_are_learned_however_the_file_is_read(tmp_path, monkeypatch, block):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", block)
    monkeypatch.setattr(format, "PIECE_BYTES", 10 * block)
    (tmp_path / "a.txt").write_bytes(b"x\n\n\ny" * 500)
    store = mmbpe.ingest(tmp_path / "a.txt", tmp_path / "store", pattern="gpt2")
    expected, _ = naive.train(expected_counts(["x\n\n\ny" * 500]), 10)
    assert merges_of(mmbpe.train(store, vocab_size=300)) == expected
    assert (b"\n", b"\n") in expected


def test_special_tokens_are_never_learned_from(tmp_path):
    merges = merges_of(train_on(["x<eod>y" * 50], tmp_path, 300, special="<eod>"))
    assert merges == [(b"y", b"x")]


def test_a_notice_says_that_the_pairs_ran_out(tmp_path):
    with pytest.warns(mmbpe.DataWarning, match="ran out after 1 merge"):
        assert train_on(["ab"], tmp_path, 300).vocab_size == 258


def test_unseen_bytes_and_whitespace_tokens_survive_saving(tmp_path):
    trained = train_on(["abc \r\n\r\n abc  \n\n"] * 3, tmp_path, 280)
    loaded = mmbpe.Tokenizer.load(tmp_path / "tokenizer")
    for text in ("😀\0", "abc \r\n\r\n abc  \n\n"):
        assert loaded.encode(text) == trained.encode(text)
        assert loaded.decode(loaded.encode(text)) == text
