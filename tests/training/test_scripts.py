"""`--extend` with `--add-tokens` and `--script`."""

import json
import random

import naive
import pytest
import regex
from stores import merges_of, random_counts, store_of
from support import run_cli

import mmbpe
from mmbpe.training.bpe import rounds
from mmbpe.training.bpe.limits import pieces_of

pytestmark = pytest.mark.filterwarnings("ignore::mmbpe.DataWarning")

ENGLISH = "The “café” costs €5 — really™… 😀❤️ (see p. 3)\n\n  the end"


def is_cyrillic(token):
    return regex.search(r"\p{Cyrillic}", token.decode(errors="ignore"))


@pytest.mark.parametrize("seed", range(12))
def test_against_naive(tmp_path, seed):
    rng = random.Random(seed)
    first, *others = (random_counts(rng, rng.choice(["ab жя", "aab é—ж", "ab"])) for _ in range(3))
    base = mmbpe.train(store_of(first, tmp_path / "first"), vocab_size=257 + 8)
    stores = [store_of(counts, tmp_path / f"other{n}") for n, counts in enumerate(others)]
    for_naive, old = {"base": merges_of(base), "keeps": is_cyrillic}, len(merges_of(base))
    for hot in (None, 1, 4):
        options = {"extend": base, "add_tokens": 20, "script": "Cyrl", "hot_pairs": hot}
        grown = mmbpe.train(stores[0], **options)
        assert merges_of(grown)[old:] == naive.train(others[0], 20, **for_naive)[0]
        grown = mmbpe.train(stores, parity=True, **options)
        assert merges_of(grown)[old:] == naive.train_for_parity(others, 20, **for_naive)


@pytest.mark.parametrize("unit", ["byte", "unicode"])
@pytest.mark.parametrize(
    ("scripts", "text"),
    [
        (["Cyrillic"], "привет мир"),
        (["greek"], "καλημέρα κόσμε"),
        (["Devanagari"], "नमस्ते दुनिया की"),
        (["Han", "Hiragana", "Katakana"], "日本語を読むテスト"),
        (["Adlam"], "𞤀𞤣𞤤𞤢𞤥 𞤆𞤵𞤤𞤢𞤪"),
    ],
)
def test_the_script_is_learned_and_english_keeps_its_ids(tmp_path, unit, scripts, text):
    base = mmbpe.train(store_of({" the": 3}, tmp_path / "old"), vocab_size=263, unit=unit)
    store = mmbpe.ingest(texts=[ENGLISH * 50, text], output=tmp_path / "new")
    grown = mmbpe.train(store, extend=base, add_tokens=200, script=scripts)
    assert grown.encode(ENGLISH) == base.encode(ENGLISH)
    assert len(grown.encode(text)) == store_words(text, tmp_path)


def store_words(text, folder):
    return mmbpe.ingest(texts=[text], output=folder / "alone").words


def test_a_beginning_that_english_shares_is_no_piece():
    assert pieces_of(("devanagari",)).found_in(b" \xe0\xa5")
    assert not pieces_of(("devanagari",)).found_in("।".encode())
    assert not pieces_of(("greek",)).found_in("™".encode()[:2])  # as the ohm sign begins
    assert not pieces_of(("hiragana",)).found_in("😀".encode()[:2])


def test_frequent_pairs_of_another_script_do_not_cost_a_round_each(tmp_path, monkeypatch):
    monkeypatch.setattr(rounds, "_LEAST_SYMBOLS_WORTH_A_ROUND", 30_000)
    rng, letters = random.Random(0), "abcdefghijklmnopqrstuvwxyz"
    words = {"".join(rng.choices(letters, k=20)) + rng.choice("жял"): 1 for _ in range(1500)}
    base = mmbpe.train(store_of({"ab": 1}, tmp_path / "old"), vocab_size=257)
    store, report = store_of(words, tmp_path / "new"), tmp_path / "report.json"
    mmbpe.train(store, extend=base, add_tokens=60, script="Cyrillic", report=report)
    assert len(json.loads(report.read_bytes())["rounds"]) < 20


def test_the_command_adds_just_that_many(tmp_path):
    store = store_of({"привет": 3, "hello": 5}, tmp_path / "store").path
    mmbpe.train(store, tmp_path / "base", vocab_size=259)
    train = ("train", store, "-o", tmp_path / "out")
    extend = (*train, "--extend", tmp_path / "base")
    run_cli(*extend, "--add-tokens", 4, "--script", "Cyrillic")
    assert mmbpe.Tokenizer.load(tmp_path / "out").vocab_size == 263
    assert "--vocab-size" in run_cli(*train, status=2).stderr
    base = {"extend": tmp_path / "base", "add_tokens": 4}
    for options, message in (
        ({"add_tokens": 4}, "goes with --extend"),
        (base | {"vocab_size": 300}, "in place of"),
        (base | {"script": "Letter"}, "is no script"),
        ({"vocab_size": 300, "script": "Han"}, "goes with --extend"),
    ):
        with pytest.raises(mmbpe.UsageError, match=message):
            mmbpe.train(store, **options)
