"""`--parity` and `--balance`: fairness between stores."""

import json
import random
import textwrap

import naive
import pytest
from stores import expected_counts, merges_of, random_counts, random_limits, store_of
from support import run_cli

import mmbpe
from mmbpe.training.bpe import rounds
from mmbpe.training.bpe.rounds import Rounds

pytestmark = pytest.mark.filterwarnings("ignore::mmbpe.DataWarning")

FIRST_MERGE_ID = 257
LETTERS = ["etaoinshr", "etaжиклм", "中文字語ta"]


def stores_of(texts, folder, name="store"):
    return [store_of(counts, folder / f"{name}{n}") for n, counts in enumerate(texts)]


def about_as_long(counts):
    """With the counts scaled, so that such texts pass for translations of each other."""
    length = sum((len(word) + 2 * word.count("中")) * count for word, count in counts.items())
    return {word: count * (200_000 // length) for word, count in counts.items()}


def sentences(seed, letters, words):
    rng = random.Random(seed)
    stock = ["".join(rng.choices(letters, k=rng.randint(2, 7))) for _ in range(words // 10)]
    return " ".join(stock[int(len(stock) ** rng.random()) - 1] for _ in range(words))


@pytest.fixture(scope="module")
def texts():
    return [sentences(n, letters, 30_000 // (n + 1)) for n, letters in enumerate(LETTERS)]


@pytest.fixture(scope="module")
def stores(texts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("languages")
    return [
        mmbpe.ingest(texts=[text], output=folder / str(n), pattern="gpt2").path
        for n, text in enumerate(texts)
    ]


@pytest.fixture
def dev(tmp_path):
    paths = [tmp_path / f"dev{n}.txt" for n in range(len(LETTERS))]
    for n, path in enumerate(paths):
        path.write_text(sentences(n, LETTERS[n], 30_000 // (n + 1))[:2000], "utf-8")
    return paths


@pytest.mark.parametrize("seed", range(30))
def test_against_the_naive_reference(tmp_path, seed):
    rng = random.Random(seed)
    languages = [random_counts(rng) for _ in range(rng.randint(1, 4))]
    merges, limits = rng.randint(1, 40), random_limits(rng)
    limits["global_merges"] = rng.choice([0, 0, 4])
    stores, for_naive, options = stores_of(languages, tmp_path), {}, {}
    if seed % 2:
        for_naive["dev"] = [about_as_long(random_counts(rng)) for _ in languages]
        options["parity_dev"] = stores_of(for_naive["dev"], tmp_path, "dev")
        for n in rng.sample(range(len(languages)), rng.randrange(len(languages))):
            for_naive["dev"][n], options["parity_dev"][n] = None, "none"
    else:
        for_naive["targets"] = [rng.choice([1, 1, 1.5, 0.7]) for _ in languages]
        stores = list(zip(stores, for_naive["targets"], strict=True))
    if seed % 3 == 0:
        for_naive["taken"], options["special"] = {b"aa", b"ab"}, ["aa", "ab"]
    expected = naive.train_for_parity(languages, merges, **limits, **for_naive)
    size = FIRST_MERGE_ID + len(options.get("special", [])) + merges
    for hot in (None, 1, 8):
        trained = mmbpe.train(
            stores, vocab_size=size, parity=True, hot_pairs=hot, **limits, **options
        )
        assert merges_of(trained) == expected


def test_characters_as_the_unit(tmp_path):
    languages = [random_counts(random.Random(n), "abé中😀 ") for n in range(3)]
    options = {"unit": "unicode", "parity": True, "hot_pairs": 6}
    trained = mmbpe.train(stores_of(languages, tmp_path), vocab_size=257 + 6 + 30, **options)
    expected = naive.train_for_parity(languages, 30, characters=sorted("abé中😀 "))
    assert merges_of(trained) == expected


@pytest.mark.parametrize("global_merges", [0, 10])
@pytest.mark.parametrize("mode", ["rates", "parallel"])
def test_against_tokenizers(tmp_path, mode, global_merges):
    """It breaks ties by strings, so the counts are spread, and the first tie comes after these."""
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    rng, languages = random.Random(2), []
    for letters in ("abcdefghijkl", "ghijklmnopqr", "abcmnostuvwx"):
        words = {"".join(rng.choices(letters, k=3)) for _ in range(400)}
        languages.append({f" {word}": rng.randint(1, 600) for word in sorted(words)})
    parallel = ["".join(rng.sample(list(counts), 200)) for counts in languages]
    oracle = Tokenizer(models.BPE())
    oracle.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.ParityBpeTrainer(50, global_merges=global_merges, show_progress=False)
    corpora = [(word * n for word, n in counts.items()) for counts in languages]
    stores = [store_of(c, tmp_path / str(n), pattern="gpt2") for n, c in enumerate(languages)]
    options = {"parity": True, "global_merges": global_merges, "hot_pairs": 40}
    if mode == "rates":
        trainer.train_from_iterator(oracle, corpora, ratio=[1.0, 1.1, 0.9])
        stores = list(zip(stores, [1.0, 1.1, 0.9], strict=True))
    else:
        trainer.train_from_iterator(oracle, corpora, [iter([text]) for text in parallel])
        options["parity_dev"] = [tmp_path / f"dev.{n}" for n in range(3)]
        for path, text in zip(options["parity_dev"], parallel, strict=True):
            path.write_text(text)
    mmbpe.train(stores, tmp_path / "ours", vocab_size=FIRST_MERGE_ID + 50, **options)
    ours = json.loads((tmp_path / "ours/tokenizer.json").read_bytes())["model"]["merges"]
    assert ours == json.loads(oracle.to_str())["model"]["merges"]


def test_tables_that_overflow_and_workers_change_nothing(stores, texts, monkeypatch):
    expected = naive.train_for_parity([expected_counts([text]) for text in texts], 40)
    whole = mmbpe.train(stores, vocab_size=900, parity=True)
    assert merges_of(whole)[:40] == expected
    monkeypatch.setattr(rounds, "_LEAST_SYMBOLS_WORTH_A_ROUND", 3000)
    monkeypatch.setattr("mmbpe.training.workspace._SYMBOLS_WORTH_A_WORKER", 1)
    assert (
        mmbpe.train(stores, vocab_size=900, parity=True, workers=2).fingerprint == whole.fingerprint
    )


@pytest.mark.parametrize("stop_at", [40, 200])
def test_a_stopped_run_goes_on(stores, dev, tmp_path, monkeypatch, caplog, stop_at):
    dev = [*dev[:2], "none"] if stop_at == 200 else dev
    options = {"parity": True, "parity_dev": dev, "global_merges": 60, "work_dir": tmp_path}
    calm, note = mmbpe.train(stores, vocab_size=600, **options), Rounds._note_merges

    def until_then(self, keys, counts):
        if len(self.learned) + len(keys) > stop_at:
            raise KeyboardInterrupt
        note(self, keys, counts)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Rounds, "_note_merges", until_then)
        mmbpe.train(stores, vocab_size=600, hot_pairs=20, **options)
    caplog.set_level("INFO", "mmbpe")
    text = dev[0].read_bytes()
    dev[0].write_bytes(text[:1500])
    mmbpe.train(stores, vocab_size=600, **options)
    assert "Resuming" not in caplog.text
    dev[0].write_bytes(text)
    assert mmbpe.train(stores, vocab_size=600, **options).fingerprint == calm.fingerprint
    assert "Resuming" in caplog.text


def test_the_command_evens_out_and_prints_what_encoding_gives(stores, texts, dev, tmp_path):
    train = ("train", "-o", tmp_path / "out", "--vocab-size", 700, "--parity")
    said = run_cli(*train, *stores, *(x for path in dev for x in ("--parity-dev", path))).stderr
    encode = mmbpe.Tokenizer.load(tmp_path / "out").encode
    tokens = [len(encode(path.read_text("utf-8"))) for path in dev]
    assert max(tokens) < 1.05 * min(tokens)
    assert all(f"takes {count:,} tokens" in said for count in tokens)

    said = run_cli(*train, stores[0], f"{stores[1]}:1.5", f"{stores[2]}:2").stderr
    encode = mmbpe.Tokenizer.load(tmp_path / "out").encode
    rates = [len(text.encode()) / len(encode(text)) for text in texts]
    assert [rate / rates[0] for rate in rates] == pytest.approx([1, 1.5, 2], rel=0.02)
    assert all(f"{rate:.3f} bytes per token" in said for rate in rates)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"global_merges": 3}, "goes with --parity"),
        ({"parity": True, "parity_dev": "one.txt"}, "1 time for 3 stores"),
        ({"parity": True, "parity_dev": ["missing.txt"] * 3}, "missing.txt is neither"),
        ({"parity": True, "parity_dev": ["none"] * 3}, "plain BPE"),
        ({"parity": True, "balance": 0.5}, "Choose one"),
        ({"parity": True, "max_words": 5}, "keeps apart"),
        ({"balance": 1.5}, "from 0"),
        ({"balance": float("nan")}, "from 0"),
    ],
)
def test_refusals(stores, options, message):
    with pytest.raises(mmbpe.Error, match=message):
        mmbpe.train(stores, vocab_size=300, **options)


@pytest.mark.parametrize(("characters", "line"), [(20_000, 20_000), (400, 400), (8000, 100)])
def test_a_text_that_is_not_parallel_is_named(stores, texts, dev, characters, line):
    dev[0].write_text("\n".join(textwrap.wrap(texts[0][:characters], line)))
    with pytest.raises(mmbpe.Error, match=r"dev0\.txt \(.*\) cannot be a translation"):
        mmbpe.train(stores, vocab_size=300, parity=True, parity_dev=dev)


def test_weights_that_would_change_nothing_are_refused(stores, dev):
    with pytest.raises(mmbpe.UsageError, match="weights would change nothing"):
        mmbpe.train([(stores[0], 2), *stores[1:]], vocab_size=300, parity=True, parity_dev=dev)


def test_a_store_with_no_parallel_text_gets_its_share_of_the_merges(stores, dev, tmp_path):
    code = mmbpe.ingest(
        texts=[sentences(9, "QWXYZ", 20_000)], output=tmp_path / "c", pattern="gpt2"
    )
    share = 2 * code.bytes / (2 * code.bytes + sum(mmbpe.Store.open(s).bytes for s in stores))
    options = {"parity": True, "parity_dev": ["none", *dev]}
    trained = mmbpe.train([(code, 2), *stores], vocab_size=FIRST_MERGE_ID + 400, **options)
    assert sum(b"".join(pair).isupper() for pair in merges_of(trained)) == int(400 * share)


def test_a_store_that_is_too_small_to_catch_up_stops_the_run(stores, dev, tmp_path):
    rng, letters = random.Random(0), "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
    words = ["".join(rng.choices(letters, k=6)) for _ in range(600)]
    tiny = mmbpe.ingest(texts=[" ".join(words[:300])], output=tmp_path / "tiny", pattern="gpt2")
    dev[1].write_text(" ".join(words[300:]))
    options = {
        "vocab_size": 1200,
        "parity": True,
        "parity_dev": dev[:2],
        "work_dir": tmp_path / "w",
    }
    with pytest.raises(mmbpe.Error, match=r"smallest is .*tiny\. Give --min-frequency 2"):
        mmbpe.train([stores[0], tiny], **options)
    assert not list((tmp_path / "w").iterdir())
    kept, left = (mmbpe.train([stores[0], tiny], min_frequency=n, **options) for n in (1, 2))
    text = dev[0].read_text()
    assert len(left.encode(text)) < 0.6 * len(kept.encode(text))


def test_an_empty_parallel_text_is_named(stores, dev):
    dev[1].write_text("")
    with pytest.raises(mmbpe.Error, match=r"dev1\.txt"):
        mmbpe.train(stores, vocab_size=300, parity=True, parity_dev=dev)


@pytest.mark.parametrize(
    ("alpha", "shares", "weights"),
    [(0, ["50.0%", "50.0%"], [1, 16]), (0.5, ["80.0%", "20.0%"], [1, 4]), (1, ["94.1%"], [1, 1])],
)
def test_balance_sets_the_shares(tmp_path, alpha, shares, weights):
    stores = [s.path for s in stores_of([{"abcd": 100, "cdef": 60}, {"wxyz": 10}], tmp_path)]
    train = ("train", *stores, "-o", tmp_path / "out", "--vocab-size", 264)
    said = run_cli(*train, "--balance", alpha).stderr
    assert all(share in said for share in shares)
    weighted = mmbpe.train(list(zip(stores, weights, strict=True)), vocab_size=264)
    assert mmbpe.Tokenizer.load(tmp_path / "out").fingerprint == weighted.fingerprint
