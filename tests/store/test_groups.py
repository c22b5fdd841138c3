"""`ingest --group-by`: each value's store is that of its documents alone."""

import json
import random
from collections import defaultdict

import pytest
from corpus_support import FORMS, as_jsonl, saved
from stores import counts_in, expected_counts, files_in, rare_words
from support import odd_texts, peak_memory, run_cli

import mmbpe
from mmbpe.runtime.sizes import MIB


def records_of(values, count=60, seed=0):
    rng = random.Random(seed)
    return [{"lang": rng.choice(values), "text": f"a {text}"} for text in odd_texts(seed, count)]


def ingest(inputs, folder, **options):
    return mmbpe.ingest(inputs, folder, **{"group_by": "lang", "pattern": "gpt2", **options})


def check(stores, records):
    texts = defaultdict(list)
    for record in records:
        texts[str(record["lang"])].append(record["text"])
    assert {value: (counts_in(store), store.documents) for value, store in stores.items()} == {
        value: (expected_counts(some), len(some)) for value, some in texts.items()
    }


@pytest.mark.parametrize("name", ["a.jsonl", "array.json", "a.csv", "pages.parquet", "file.arrow"])
def test_every_format(tmp_path, small_tasks, name):
    records = records_of(["en", "de", "eng_Latn"])
    stores = ingest(saved(tmp_path / name, FORMS[name](records)), tmp_path / "out")
    check(stores, records)
    assert [store.path for store in stores.values()] == sorted((tmp_path / "out").glob("[!.]*"))


def test_rows_numbers_a_sample_and_a_long_document(tmp_path):
    records = [*records_of([1, 2]), {"lang": 3, "text": "many words " * 200_000}]
    check(ingest(None, tmp_path / "all", texts=records), records)
    sampled = ingest(None, tmp_path / "some", texts=records, sample=0.5)
    alone = [record for record in records if record["lang"] == 1]
    expected = ingest(None, tmp_path / "alone", texts=alone, sample=0.5, group_by=None)
    assert counts_in(sampled["1"]) == counts_in(expected)


def test_a_value_stays_inside_and_apart(tmp_path):
    values = [
        "..",
        "../x",
        "/tmp/x",
        "",
        ".",
        "a/b",
        "a\\b",
        "EN",
        "en",
        "é",
        "e\u0301",
        "NUL",
        "-rf",
    ]
    values += ["x" * 300, "x" * 301, "\0", "\x1b[0m", "a:2", "a ", ".mmbpe-groups", "*", "~"]
    records = [
        {"lang": value, "text": f"word{'s' * number}"} for number, value in enumerate(values)
    ]
    stores = ingest(None, tmp_path / "deep/out", texts=records)
    check(stores, records)
    names = [store.path.name for store in stores.values()]
    assert {store.path.parent for store in stores.values()} == {tmp_path / "deep/out"}
    assert len({name.casefold() for name in names}) == len(values)
    assert all(name.isprintable() and name[0] not in ".-~" for name in names)
    assert all(name.startswith("deep/out/") for name in files_in(tmp_path))


def test_adding_and_overwriting(tmp_path):
    first, second = records_of(["en", "de"]), records_of(["de", "fr"], seed=1)
    a, b = (
        saved(tmp_path / "a.jsonl", as_jsonl(first)),
        saved(tmp_path / "b.jsonl", as_jsonl(second)),
    )
    out = tmp_path / "out"
    english = files_in(ingest(a, out)["en"].path / "chunks")
    stores = ingest([a, b], out)
    check(stores, first + second)
    assert files_in(stores["en"].path / "chunks") == english
    check(ingest(b, out, overwrite=True), second)
    assert not (out / "en").exists()
    for output, options in [
        (out, {"group_by": None}),
        (out / "de", {"group_by": None}),
        (out, {"group_by": "text"}),
    ]:
        with pytest.raises(mmbpe.Error, match="--group-by"):
            ingest(a, output, **options)


def test_a_record_with_no_value_is_a_bad_one(tmp_path):
    records = records_of(["en"], 3)
    path = saved(tmp_path / "a.jsonl", as_jsonl([*records, {"text": "lost"}]))
    with pytest.warns(mmbpe.DataWarning, match=r'line 4: "lang" is missing'):
        check(ingest(path, tmp_path / "out"), records)
    with pytest.raises(mmbpe.Error, match="--group-by"):
        ingest(saved(tmp_path / "a.txt", "no columns"), tmp_path / "text")
    with pytest.raises(mmbpe.Error, match='"language"'):
        ingest(path, tmp_path / "mistyped", group_by="language")
    with pytest.raises(mmbpe.Error, match="4,096 values"):
        ingest(None, tmp_path / "ids", texts=[{"lang": n, "text": "a"} for n in range(5000)])


def test_hundreds_of_values_keep_to_the_budget_and_train(tmp_path):
    with (tmp_path / "a.jsonl").open("w") as file:
        for number in range(600):
            print(
                json.dumps({"lang": f"l{number % 200}", "text": rare_words(1500, number).decode()}),
                file=file,
            )
    arguments = ["--group-by", "lang", "-o", tmp_path / "out", "--memory", "256M"]
    assert peak_memory("ingest", tmp_path / "a.jsonl", *arguments) < 256 * MIB
    stores = sorted((tmp_path / "out").glob("[!.]*"))
    assert [mmbpe.Store.open(store).words for store in stores] == [4500] * 200
    assert (
        "out/*"
        in run_cli(
            "train", tmp_path / "out", "-o", tmp_path / "t", "--vocab-size", 300, status=1
        ).stderr
    )
    assert mmbpe.train(stores[:3], vocab_size=300).vocab_size == 300
