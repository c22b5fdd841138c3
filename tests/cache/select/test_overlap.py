"""`select --exclude-overlap`, against sets of tuples and `in` on strings."""

import json
import logging
import random
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
from cache.caches import write_jsonl
from support import real_texts

import mmbpe
from mmbpe.cache.read.token_cache import manifest_of
from mmbpe.cache.select import overlap_table

WORDS = sorted({word for text in real_texts(3) for word in text.split() if word.isalpha()})


def prose(rng, words):
    return " ".join(rng.choices(WORDS, k=words))


@pytest.fixture(scope="module")
def gpt2():
    return mmbpe.Tokenizer.load("openai-community/gpt2")


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """As SentencePiece: a space is put before each text, and words are not split off."""
    oracle = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    oracle.normalizer = tokenizers.normalizers.NFKC()
    oracle.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=3000, special_tokens=["<unk>", "</s>"], show_progress=False
    )
    oracle.train_from_iterator(real_texts(5), trainer)
    oracle.save(str(path := tmp_path_factory.mktemp("pieces") / "tokenizer.json"))
    return mmbpe.Tokenizer.load(path)


def dropped(cache, benchmark, **options):
    view = mmbpe.select(cache, exclude_overlap=benchmark, **options)
    return sorted({*range(len(cache))} - {view.source(at).record for at in range(len(view))})


def write_records(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.mark.parametrize(("ngram", "is_cramped"), [(13, False), (13, True), (5, True), (30, False)])
def test_runs_are_those_of_a_set_of_tuples(encode, gpt2, tmp_path, monkeypatch, ngram, is_cramped):
    if is_cramped:  # many tables and windows, and hashes that agree by chance all the time
        monkeypatch.setattr(overlap_table, "_MOST_IDS", 1500)
        monkeypatch.setattr("mmbpe.cache.select.overlap_index._IDS_AT_ONCE", 333)
        monkeypatch.setattr("mmbpe.cache.select.overlap._TOKENS_AT_ONCE", 211)
        monkeypatch.setattr(overlap_table, "RunSet", EveryRunPasses)
    rng = random.Random(ngram)
    items = [f" {prose(rng, 60)}" for _ in range(40)]
    texts = ["", *(prose(rng, rng.randrange(40)) for _ in range(150))]
    for at in rng.sample(range(1, len(texts)), 100):
        ids = gpt2.encode(rng.choice(items))[rng.randrange(20) :]
        texts[at] += gpt2.decode(ids[: ngram + rng.randint(-2, 1)]) + " 1" * rng.randrange(2)
    halves = gpt2.encode(items[0])[: 2 * ngram - 2]  # no run spans two documents
    texts += [gpt2.decode(halves[: ngram - 1]), gpt2.decode(halves[ngram - 1 :]), ""]
    texts += [prose(rng, 900) + items[1] + prose(rng, 900)]

    def runs(text):
        ids = gpt2.encode(text)
        return {tuple(ids[at : at + ngram]) for at in range(len(ids) - ngram + 1)}

    sought = set().union(*map(runs, items))
    expected = [at for at, text in enumerate(texts) if runs(text) & sought]
    cache = encode(texts=texts, tokenizer=gpt2, add_eos=False)
    assert 20 < len(expected) < 80
    assert dropped(cache, write_jsonl(tmp_path / "a.jsonl", items), ngram=ngram) == expected


class EveryRunPasses:
    """With the real candidates, a wrong one for each run."""

    real = overlap_table.RunSet

    def __init__(self, length, *tables):
        self.length, self.set = length, self.real(length, *tables)

    def candidates(self, ids):
        wrong = [(at, 0, 1) for at in range(len(ids) - self.length + 1)]
        found = np.frombuffer(self.set.candidates(ids), np.int32).reshape(-1, 3).tolist()
        return np.array(sorted([*wrong, *map(tuple, found)]), np.int32).tobytes()


@pytest.mark.parametrize("name", ["gpt2", "pieces"])
def test_an_item_is_found_whatever_stands_beside_it(encode, request, tmp_path, name):
    rng = random.Random(0)
    items = [f"{prose(rng, words)}{end}" for words in range(4, 24) for end in ("", "?")]
    items += ["Who wrote Hamlet?", "What is 17 * 23?", "The ﬁrst ﬂoor is where"]
    sides = ["", " ", "\n", '"', "x", "  ", "(", "1"]
    texts = [
        f"{prose(rng, 3) * bool(before)}{before}{item}{rng.choice(sides)}"
        for item in items
        for before in sides
    ]
    texts += [f"{'word ' * (6540 + shift)}{items[2]}" for shift in range(0, 16, 3)]
    clean = [prose(rng, 20) for _ in range(20)] + [item[:-3] for item in items[-3:]]
    cache = encode(texts=texts + clean, tokenizer=request.getfixturevalue(name))
    assert dropped(cache, write_jsonl(tmp_path / "a.jsonl", items)) == [*range(len(texts))]


def test_what_is_trivial_or_boilerplate_does_not_count(encode, gpt2, tmp_path, caplog):
    rng, plain = random.Random(0), [" " * 99, "-" * 999, "- " * 40, "0, " * 30, "┌──┬──┐│└┴┘├┼" * 9]
    chinese = "中国的首都是哪一座城市"
    records = [{"question": f"{prose(rng, 20)}{each}{prose(rng, 20)}"} for each in plain]
    records += [{"question": each} for each in ("Yes", "4", "True or not", chinese)]
    records += [{"choices": ["None of the above", "4"], "question": "Which bird cannot fly?"}]
    texts = [f"Yes, 4.{each}None of the above. True or not" for each in plain]
    cache = encode(texts=[*texts, "Q: Which bird cannot fly?", f"问{chinese}呢"], tokenizer=gpt2)
    caplog.set_level(logging.INFO)
    assert dropped(cache, write_records(tmp_path / "a.jsonl", records)) == [5, 6]
    assert "3 of them too short" in caplog.text
    with pytest.warns(mmbpe.DataWarning, match="nothing to look for"):
        assert dropped(cache, write_jsonl(tmp_path / "b.jsonl", ["Yes"])) == []


def test_every_field_of_every_split_but_train_is_read(encode, gpt2, tmp_path):
    rng = random.Random(0)
    texts = [prose(rng, 30) for _ in range(9)]
    cache, folder = encode(texts=texts, tokenizer=gpt2), tmp_path / "suite"
    write_records(folder / "train.jsonl", [{"question": texts[0], "answer": "1"}])
    write_records(folder / "test.jsonl", [{"question": texts[1], "answer": texts[2], "level": 3}])
    write_records(folder / "code.jsonl", [{"task_id": "0", "prompt": texts[3], "test": texts[4]}])
    row = {"question": texts[5], "choices": ["a", texts[6]], "answer": 1}
    pq.write_table(pa.Table.from_pylist([row]), folder / "validation.parquet")
    (folder / "dev.csv").write_text(f"Question,Best Answer\nWhy?,{texts[7]}\n")
    with tarfile.open(tmp_path / "suite.tar", "w") as tar:
        tar.add(folder, "suite")
    assert dropped(cache, folder) == dropped(cache, tmp_path / "suite.tar") == [*range(1, 8)]
    assert dropped(cache, folder, overlap_split="train") == [0]
    assert dropped(cache, [folder / "train.jsonl", folder / "code.jsonl"]) == [0, 3, 4]
    assert dropped(cache, folder / "test.jsonl", column="answer") == [2]
    task = write_records(tmp_path / "task.json", [{"examples": [{"input": texts[8]}] * 2}])
    with pytest.raises(mmbpe.Error, match="Pass --records examples"):
        dropped(cache, task)
    assert dropped(cache, task, records="examples") == [8]
    with pytest.raises(mmbpe.Error, match="Pass --overlap-split with"):
        dropped(cache, folder, overlap_split="other")
    with pytest.raises(mmbpe.UsageError, match="--column does nothing without"):
        mmbpe.select(cache, column="answer")


def test_a_long_item_is_read_in_parts(encode, gpt2, tmp_path):
    words = random.Random(0).choices(WORDS, k=130_000)
    (tmp_path / "book.txt").write_text(" ".join(words))
    ids = gpt2.encode(" ".join(words))
    runs = [gpt2.decode(ids[at : at + 13]) for at in range(0, len(ids) - 13, 11)]
    texts = [text for text in runs if len(gpt2.encode(text)) == 13 and text[0] == " "]
    cache = encode(texts=[*texts, "another"], tokenizer=gpt2)
    assert len(mmbpe.select(cache, exclude_overlap=tmp_path / "book.txt")) == 1


def test_the_report_names_the_items_and_is_found_again(encode, gpt2, tmp_path, caplog, monkeypatch):
    rng = random.Random(0)
    items = [f"\x1b[2J\n{prose(rng, 30)}" for _ in range(12)]
    texts = [f"{copy} {item}" for at, item in enumerate(items) for copy in range(at)]
    cache = encode(texts=["clean", *texts, items[-1], texts[-1]], tokenizer=gpt2)
    file = write_jsonl(tmp_path / "a.jsonl", items)
    view = mmbpe.select(cache, dedup=True, exclude_overlap=file)
    top = manifest_of(view).view["selection"]["steps"][1]["top_items"]
    assert [(each["record"], each["documents"]) for each in top] == [
        (at, at + (at == 11)) for at in range(11, 1, -1)
    ]
    caplog.set_level(logging.INFO)
    with monkeypatch.context() as patch:
        patch.setattr("mmbpe.cache.select.overlap.ExcludeOverlap.prepare", None)
        file.write_bytes(file.read_bytes())
        assert mmbpe.select(cache, dedup=True, exclude_overlap=[file]).path == view.path
    assert f"12 documents: {file}, record 11: \\x1b[2J {items[11][5:30]}" in caplog.text
    write_jsonl(file, items[1:-1])
    assert len(mmbpe.select(cache, dedup=True, exclude_overlap=file)) == 13


def test_skipped_records_and_the_item_that_left_nothing_are_named(encode, gpt2, tmp_path):
    item = prose(random.Random(0), 30)
    (file := tmp_path / "a.jsonl").write_text(json.dumps({"text": item}) + "\n{cut short\n")
    with (
        pytest.warns(mmbpe.DataWarning, match="Skipped"),
        pytest.raises(mmbpe.Error, match=r"(?s)keeps none.*Skipped 1 bad record.*record 0: "),
    ):
        mmbpe.select(encode(texts=[item], tokenizer=gpt2), exclude_overlap=file, on_error="skip")
