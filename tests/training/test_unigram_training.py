"""`train --algorithm unigram`, against its reference and the libraries that load its result."""

import json
import math
import random
import signal
from collections import Counter

import naive_unigram
import numpy as np
import pytest
import tokenizers
from faults import flip_a_byte, killed_at_every_point
from stores import counts_in, rare_words, store_of
from support import odd_texts, peak_memory, real_texts, run_cli

import mmbpe
from mmbpe.kernels.lattice import ONE_USE, WINDOW, Lattice
from mmbpe.kernels.piece_trie import build_trie
from mmbpe.runtime.arrays import view
from mmbpe.tokenizer.exporting import export_tokenizer
from mmbpe.training.unigram import Narrowing

TEXTS = [*odd_texts(0, 200), *real_texts(9)[7:], " a  b ", "<0x41> <unk>", "=" * 501]


def train(stores, output=None, **options):
    return mmbpe.train(stores, output, algorithm="unigram", **{"vocab_size": 900, **options})


def pieces_of(tokenizer):
    return [spelling for spelling in tokenizer._model.spellings() if spelling]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return mmbpe.ingest(texts=real_texts(7), output=tmp_path_factory.mktemp("unigram") / "store")


@pytest.fixture(scope="module")
def calm(store):
    return train(store).fingerprint


def kernel_uses(words, scores):
    """Pieces are tuples of the symbols 0, 1, 2..., and those of one symbol come first."""
    pieces = list(scores)
    longer = sorted((id_ for id_, piece in enumerate(pieces) if piece[1:]), key=pieces.__getitem__)
    starts = np.cumsum([0, *(len(piece) + 1 for piece in pieces)], dtype=np.int32)

    def stream(rows):
        return np.array([symbol for row in rows for symbol in (*row, -1)], np.int32)

    trie = build_trie(stream(pieces), starts, np.array(longer, np.int32), len(pieces) - len(longer))
    lattice = Lattice(view(trie, np.int32), np.exp(list(scores.values())))
    lattice.add_words(stream(words), np.array(list(words.values())))
    return dict(zip(pieces, view(lattice.uses, np.int64) / ONE_USE, strict=True))


@pytest.mark.parametrize(("symbols", "rarest"), [(2, -9), (3, -200), (40, -60)])
def test_the_lattice_sums_all_spellings_even_where_floats_would_underflow(symbols, rarest):
    rng = random.Random(symbols)

    def word(most):
        return tuple(rng.choices(range(symbols), k=rng.randint(1, most)))

    scores = {(symbol,): rng.uniform(rarest, -1) for symbol in range(symbols)}
    scores |= {word(most): rng.uniform(-20, -1) for most in [2, 5, 30] * 40}
    scores[(0,)] = rarest
    words = {sum(rng.choices(list(scores), k=k), ()): rng.randint(1, 9) for k in [1, 3, 60] * 9}
    expected = naive_unigram.expected_uses(words, scores)
    assert kernel_uses(words, scores) == pytest.approx({p: expected[p] for p in scores}, abs=1e-3)


@pytest.mark.parametrize("length", [WINDOW - 1, WINDOW, WINDOW + 1, 2 * WINDOW, 2 * WINDOW + 9])
def test_a_long_word_is_cut_at_the_same_places_wherever_it_stands(length):
    scores = {(0,): -5.0, (1,): -3.0, (0, 0): -1.0, (0, 1): -2.0}
    long = (0,) * length
    parts = Counter(long[start : start + WINDOW] for start in range(0, length, WINDOW))
    others = {(0, 1) * 50: 3, (1, 0): 7}
    expected = naive_unigram.expected_uses({**others, **parts}, scores)
    for words in ({long: 1, **others}, {**others, long: 1}):
        assert kernel_uses(words, scores) == pytest.approx(dict(expected), abs=1e-3)


@pytest.mark.parametrize(("unit", "alphabet_size"), [("byte", None), ("unicode", 40)])
def test_against_the_naive_reference(unit, alphabet_size, tmp_path):
    texts = [real_texts(3)[2][:2500], *odd_texts(1, 30), " Donaudampfschifffahrtskapitän" * 9]
    store = mmbpe.ingest(texts=texts, output=tmp_path / "store")
    counts = counts_in(store)
    trained = train(store, vocab_size=340, unit=unit, alphabet_size=alphabet_size)._model

    characters = set(trained.character_ids) if unit == "unicode" else None
    first = 257 if unit == "byte" else 258 + alphabet_size

    # Fallback bytes are numbers, so that they differ from the characters of one byte.
    def symbols_of(text):
        if unit == "byte":
            return tuple(bytes([byte]) for byte in text)
        parts = ([c.encode()] if c in characters else c.encode() for c in text.decode())
        return tuple(symbol for part in parts for symbol in part)

    with pytest.warns(mmbpe.DataWarning, match="ran out"):
        special = ["<unk>"] * (unit == "unicode")
        options = {"unit": unit, "alphabet_size": alphabet_size, "special": special}
        bpe = mmbpe.train(store, vocab_size=5000, max_token_bytes=64, **options)._model
    spellings = bpe.spellings()
    merges = [
        (symbols_of(spellings[left]), symbols_of(spellings[right]))
        for left, right, _ in bpe.bpe().merges[: 3 * 340 - first]
    ]
    symbols = [symbols_of(spelling) for spelling in spellings[:first] if spelling]
    symbols += [(number,) for number in range(first - len(symbols))]  # with the special tokens
    expected = naive_unigram.train(
        {symbols_of(word.encode()): count for word, count in counts.items()},
        symbols,
        merges,
        340 - first,
        lambda piece: len(b"".join(piece).decode(errors="replace")) <= 16,
    )
    expected = {b"".join(p): score for p, score in expected.items() if isinstance(p[0], bytes)}
    scores = dict(zip(trained.spellings(), trained.segmenter.scores, strict=True))
    del scores[b""]
    assert scores == pytest.approx(expected, abs=1 / 250)


@pytest.mark.parametrize(
    ("pattern", "unit"),
    [("cl100k", "byte"), ("gpt2", "unicode"), ("sentencepiece", None), ("sentencepiece", "byte")],
)
def test_other_libraries_give_the_same_ids(pattern, unit, tmp_path):
    from transformers import AutoTokenizer

    store = mmbpe.ingest(texts=real_texts(4), output=tmp_path / "store", pattern=pattern)
    ours = train(store, tmp_path / "tok", unit=unit, pad_token="<pad>")
    assert (ours.vocab_size, ours._model.unit) == (900, unit or "unicode")
    assert mmbpe.Tokenizer.load(tmp_path / "tok").fingerprint == ours.fingerprint
    plain = tokenizers.Tokenizer.from_file(str(tmp_path / "tok/tokenizer.json"))
    auto = AutoTokenizer.from_pretrained(tmp_path / "tok")
    assert (len(auto), auto.pad_token_id, auto.eos_token_id) == (900, ours.pad_id, ours.eos_id)
    for text in [*TEXTS, "a<|endoftext|> b"]:
        ids = ours.encode(text, allow_special=True)
        assert ids == plain.encode(text).ids == auto(text)["input_ids"]
        assert ours.decode(ours.encode(text)) == text


@pytest.mark.parametrize("algorithm", ["unigram", "bpe"])
def test_the_preset_exports_to_sentencepiece(algorithm, tmp_path):
    from sentencepiece import SentencePieceProcessor

    store = mmbpe.ingest(texts=real_texts(4), output=tmp_path / "store", pattern="sentencepiece")
    ours = mmbpe.train(store, vocab_size=900, algorithm=algorithm)
    export_tokenizer(ours, "sentencepiece", tmp_path / "a.model")
    peer = SentencePieceProcessor(str(tmp_path / "a.model"))
    assert [peer.encode(text) for text in TEXTS] == [ours.encode(text) for text in TEXTS]


def test_the_preset_begins_a_word_at_each_space_and_at_the_start(tmp_path):
    store = mmbpe.ingest(texts=["a b,\nc  a", " a"], output=tmp_path / "s", pattern="sentencepiece")
    assert counts_in(store) == {"▁a": 3, "▁b,\nc": 1, "▁": 2}


def test_only_the_words_and_the_ratios_of_the_weights_matter(store, calm, tmp_path):
    counts = counts_in(store)
    halves = [{word: (count + odd) // 2 for word, count in counts.items()} for odd in (0, 1)]
    a, b = (
        store_of({word: count for word, count in half.items() if count}, tmp_path / name)
        for name, half in zip("ab", halves, strict=True)
    )
    assert train([b, a], workers=2, memory="400M").fingerprint == calm
    assert train([(store, 0.125)], hot_pairs=200).fingerprint == calm
    doubled = store_of({word: 2 * count for word, count in halves[1].items()}, tmp_path / "c")
    assert train([a, (b, 2)]).fingerprint == train([a, doubled]).fingerprint != calm


def test_counts_near_64_bits_do_not_overflow(tmp_path):
    store = store_of({"abc": 1 << 59, "abd": 1 << 58, "xyz": 1}, tmp_path / "store")
    model = train(store, vocab_size=259)._model
    assert model.names[257:] == ("abc", "abd")
    assert model.segmenter.scores[257] == pytest.approx(math.log(2 / 3), abs=0.05)


def test_each_size_is_that_of_a_run_of_its_own(store, calm):
    small, large, least = train(store, vocab_size=[900, 1200, 257])
    assert (small.fingerprint, large.vocab_size, least.vocab_size) == (calm, 1200, 257)


def test_limits_and_the_report(store, tmp_path):
    assert max(len(piece.decode(errors="replace")) for piece in pieces_of(train(store))) <= 16
    assert max(map(len, pieces_of(train(store, max_token_bytes=40)))) > 16
    report = tmp_path / "report.json"
    limited = pieces_of(train(store, max_token_bytes=5, forbid="se", report=report))
    assert max(map(len, limited)) == 5 and not any(b"se" in piece for piece in limited)
    figures = json.loads(report.read_bytes())
    sizes = [step["pieces"] for step in figures["rounds"] if "pieces" in step]
    assert len(sizes) == figures["em_steps"] and sizes[0] > sizes[-1] == 900
    with pytest.warns(mmbpe.DataWarning, match="reach --min-frequency ran out"):
        assert train(store, min_frequency=100).vocab_size < 900


def test_dropped_words_count_for_nothing(store, tmp_path):
    frequent = {word: count for word, count in counts_in(store).items() if count >= 3}
    expected = train(store_of(frequent, tmp_path / "store")).fingerprint
    assert train(store, min_word_count=3).fingerprint == expected


def test_what_is_for_bpe_alone_is_refused_by_name(store, tmp_path):
    with pytest.raises(mmbpe.UsageError, match="bpe or unigram, not 'wordpiece'"):
        mmbpe.train(store, vocab_size=900, algorithm="wordpiece")
    for name, value in {"keep_merges": 0, "add_tokens": 9, "script": "Han", "parity": True}.items():
        with pytest.raises(mmbpe.UsageError, match=f"{name[-5:]} goes with --algorithm bpe"):
            train(store, **{name: value})
    options = "-o", tmp_path / "tok", "--vocab-size", 900, "--algorithm", "unigram"
    done = run_cli("train", store.path, *options, "--extend", "base", status=2)
    assert "--extend goes with --algorithm bpe" in done.stderr


def test_a_kill_at_any_point_changes_nothing(store, calm, tmp_path):
    def job(folder):
        return train(store, folder / "tok", workers=1)

    for folder in killed_at_every_point(job, tmp_path, signal.SIGKILL, stride=13):
        assert job(folder).fingerprint == calm
        assert not list(folder.glob(".mmbpe-train-*"))


def test_a_restart_repeats_no_step_and_names_damage(store, calm, tmp_path, monkeypatch):
    estimate, sizes = Narrowing._estimate, []

    def stopping(self, trie):
        sizes.append(len(self._kept))
        if len(sizes) == 3:
            raise KeyboardInterrupt
        estimate(self, trie)

    monkeypatch.setattr(Narrowing, "_estimate", stopping)
    with pytest.raises(KeyboardInterrupt):
        train(store, work_dir=tmp_path)
    saved = next(tmp_path.glob("*/unigram-900.json"))
    sound = saved.read_bytes()
    flip_a_byte(saved)
    with pytest.raises(mmbpe.Error, match=r"unigram-900\.json is damaged"):
        train(store, work_dir=tmp_path)
    saved.write_bytes(sound)
    assert train(store, work_dir=tmp_path).fingerprint == calm
    assert sizes[1] > sizes[2] == sizes[3] > sizes[4]


def test_no_budget_or_worker_count_changes_the_result(tmp_path):
    (tmp_path / "rare.txt").write_bytes(rare_words(165_000))
    stores = [mmbpe.ingest(tmp_path / "rare.txt", tmp_path / "rare").path]
    stores.append(mmbpe.ingest(texts=real_texts(4), output=tmp_path / "code").path)
    options = "--vocab-size", 2000, "--algorithm", "unigram", "--memory", "110M", "--workers", 1
    assert peak_memory("train", *stores, "-o", tmp_path / "tok", *options) < 110 << 20
    roomy = train(stores, vocab_size=2000, workers=2)
    assert roomy.fingerprint == mmbpe.Tokenizer.load(tmp_path / "tok").fingerprint
