"""Every training option gives the merges of the naive trainer, in one round and in many."""

import json
import random
from collections import Counter
from fractions import Fraction

import naive
import pytest
from stores import expected_counts, merges_of, random_counts, random_limits, store_of
from support import odd_texts

import mmbpe
from mmbpe.training.bpe import pair_counting, rounds

pytestmark = pytest.mark.filterwarnings("ignore::mmbpe.DataWarning")

FIRST_MERGE_ID = 257
HOT_PAIRS = [None, 1, 3]


@pytest.mark.parametrize("seed", range(60))
def test_limits(tmp_path, seed):
    rng = random.Random(seed)
    counts, limits, merges = random_counts(rng), random_limits(rng), rng.randint(1, 30)
    store = store_of(counts, tmp_path / "store")
    expected, _ = naive.train(counts, merges, **limits)
    for hot in HOT_PAIRS:
        trained = mmbpe.train(store, vocab_size=FIRST_MERGE_ID + merges, hot_pairs=hot, **limits)
        assert merges_of(trained) == expected


@pytest.mark.parametrize("seed", range(30))
def test_counts_that_a_sieve_left_short(tmp_path, monkeypatch, seed):
    """Holding back about half of the last count, or nearly all, so that rounds get stuck too."""
    monkeypatch.setattr(rounds, "_LEAST_SYMBOLS_WORTH_A_SIEVE", 0)
    monkeypatch.setattr(pair_counting, "MOST_GRID_IDS", 0)
    monkeypatch.setattr(pair_counting, "_FLOOR_TO_SLACK", 1 + seed % 2)
    rng = random.Random(seed)
    counts, options = random_counts(rng), {**random_limits(rng), "min_frequency": seed % 3}
    store = store_of(counts, tmp_path / "store")
    expected, _ = naive.train(counts, 30, **options)
    for hot in (2, 5):
        trained = mmbpe.train(store, vocab_size=FIRST_MERGE_ID + 30, hot_pairs=hot, **options)
        assert merges_of(trained) == expected


@pytest.mark.parametrize(("limits", "floors"), [({}, [7]), ({"max_token_bytes": 2}, [7, 1])])
def test_the_floor_of_a_corpus_that_fits(tmp_path, limits, floors):
    """It is the third word's count. With the limit, the first three words give only two merges."""
    counts = {"aab": 9, "aaab": 8, "aaaab": 7, "cd": 2, "ef": 1}
    store, report = store_of(counts, tmp_path / "store"), tmp_path / "report.json"
    trained = mmbpe.train(store, vocab_size=FIRST_MERGE_ID + 3, report=report, **limits)
    assert merges_of(trained) == naive.train(counts, 3, **limits)[0]
    assert [each["floor"] for each in json.loads(report.read_text())["rounds"]] == floors


@pytest.mark.parametrize("seed", range(300))
def test_stepwise_trainer(seed):
    rng = random.Random(seed)
    counts, limits = random_counts(rng), random_limits(rng)
    trainer = mmbpe.Trainer(**limits)
    trainer.add_words(counts.items())
    steps = [(pair, trainer.last_merge_count) for pair in iter(trainer.step, None)]
    expected = list(zip(*naive.train(counts, 10**6, **limits), strict=True))
    assert steps == expected
    assert merges_of(trainer.tokenizer()) == [pair for pair, _ in expected]
    assert trainer.vocab_size == FIRST_MERGE_ID + len(expected)


@pytest.mark.parametrize("seed", range(20))
def test_words_added_between_steps(seed):
    rng = random.Random(seed)
    early, late = random_counts(rng, "abc"), random_counts(rng, "abc")
    trainer = mmbpe.Trainer()
    trainer.add_words(early)
    first = [pair for _ in range(3) if (pair := trainer.step())]
    trainer.add_words(late)
    expected, _ = naive.train(Counter(early) + Counter(late), 10**6, base=first)
    assert list(iter(trainer.step, None)) == expected


@pytest.mark.parametrize("seed", range(15))
def test_unicode_unit(tmp_path, seed):
    rng = random.Random(seed)
    counts, size = random_counts(rng, "abé中😀 "), rng.choice([None, 2, 4])
    characters = naive.alphabet_of(counts, size)
    expected, _ = naive.train(counts, 20, characters=characters)
    store = store_of(counts, tmp_path / "store")
    options = {"unit": "unicode", "alphabet_size": size}
    vocab_size = FIRST_MERGE_ID + len(characters) + 20
    for hot in HOT_PAIRS:
        trained = mmbpe.train(store, vocab_size=vocab_size, hot_pairs=hot, **options)
        assert merges_of(trained) == expected
    assert [trained.encode(char) for char in characters] == [
        [FIRST_MERGE_ID + index] for index in range(len(characters))
    ]
    assert trained.decode(trained.encode("abé中😀 ñ\0")) == "abé中😀 ñ\0"
    trainer = mmbpe.Trainer(**options)
    trainer.add_words(counts)
    assert list(iter(trainer.step, None))[:20] == expected


@pytest.mark.parametrize("seed", range(15))
def test_pairs_that_spell_an_existing_token_are_skipped(tmp_path, seed):
    counts = random_counts(random.Random(seed), "aab")
    store = store_of(counts, tmp_path / "store")
    expected, _ = naive.train(counts, 15, taken={b"aa", b"aba"})
    for hot in HOT_PAIRS:
        options = {"special": ["aa", "aba"], "hot_pairs": hot}
        assert merges_of(mmbpe.train(store, vocab_size=259 + 15, **options)) == expected


@pytest.mark.parametrize("seed", range(15))
def test_extension(tmp_path, seed):
    rng = random.Random(seed)
    first, second = random_counts(rng, "abc "), random_counts(rng, "abc ")
    base = mmbpe.train(store_of(first, tmp_path / "first"), vocab_size=FIRST_MERGE_ID + 10)
    keep = rng.choice([None, len(merges_of(base)) // 2])
    kept, limits = merges_of(base)[:keep], random_limits(rng)
    expected, _ = naive.train(second, 15, base=kept, **limits)
    store = store_of(second, tmp_path / "second")
    options = {"extend": base, "keep_merges": keep, **limits}
    for hot in HOT_PAIRS:
        size = FIRST_MERGE_ID + len(kept) + 15
        assert (
            merges_of(mmbpe.train(store, vocab_size=size, hot_pairs=hot, **options))
            == kept + expected
        )


@pytest.mark.parametrize("seed", range(15))
def test_weights_and_pruning(tmp_path, seed):
    rng = random.Random(seed)
    parts = [(random_counts(rng, "ab"), rng.choice(["1", "3", "0.5", "1.25"])) for _ in range(2)]
    stores = [
        f"{store_of(counts, tmp_path / f'store{index}').path}:{weight}"
        for index, (counts, weight) in enumerate(parts)
    ]
    summed = Counter()
    for counts, weight in parts:
        summed.update({word: count * Fraction(weight) for word, count in counts.items()})
    levels = sorted(set(summed.values()))
    cut = levels[len(levels) // 2]
    frequent = {word: count for word, count in summed.items() if count >= cut}
    whole = {word: count for word, count in summed.items() if count >= int(cut)}
    for options, counts in (
        ({"min_frequency": 3}, summed),
        ({"max_words": len(frequent)}, frequent),
        ({"min_word_count": int(cut)}, whole),
    ):
        expected, _ = naive.train(counts, 12, min_frequency=options.get("min_frequency", 0))
        for hot in (None, 2):
            trained = mmbpe.train(stores, vocab_size=FIRST_MERGE_ID + 12, hot_pairs=hot, **options)
            assert merges_of(trained) == expected


def test_max_words_takes_just_that_many_of_the_words_that_tie(tmp_path):
    store = store_of({"xy": 9, "ab": 2, "cd": 2, "ef": 2, "gh": 1}, tmp_path / "store")
    merges = merges_of(mmbpe.train(store, vocab_size=300, max_words=3))
    assert len(merges) == 3
    assert merges[0] == (b"x", b"y")
    assert (b"g", b"h") not in merges


@pytest.mark.parametrize("seed", range(5))
def test_text_is_trained_on_and_encoded_as_the_naive_way(tmp_path, seed):
    texts = odd_texts(seed, 100)
    counts = expected_counts(texts)
    store = mmbpe.ingest(texts=texts, output=tmp_path / "store", pattern="gpt2")
    tokenizer = mmbpe.train(store, vocab_size=FIRST_MERGE_ID + 60, hot_pairs=8)
    merges, _ = naive.train(counts, 60)
    assert merges_of(tokenizer) == merges
    for word in counts:
        if expected_counts([word]) == {word: 1}:
            tokens = [tokenizer.decode_bytes([id_]) for id_ in tokenizer.encode(word)]
            assert tokens == naive.encode_word(word, merges)
    for text in odd_texts(seed + 100, 100):
        assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("letters", ["a", "ab", "aaaaaaab", "ACGT"])
def test_words_longer_than_a_merging_window(letters):
    rng = random.Random(0)
    word = "".join(rng.choices(letters, k=5000))
    trainer = mmbpe.Trainer(pattern=r"\w+")
    trainer.add_words({word: 1})
    merges = [pair for _ in range(40) if (pair := trainer.step())]
    tokenizer = trainer.tokenizer()
    for text in (word, word[1:], "".join(rng.choices(letters, k=7000))):
        tokens = [tokenizer.decode_bytes([id_]) for id_ in tokenizer.encode(text)]
        assert tokens == naive.encode_word(text, merges)
