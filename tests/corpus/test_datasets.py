"""Folders and tables as `datasets`, pandas and pyarrow write and read them."""

import random

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pytest
from corpus_support import as_jsonl, as_parquet, read, saved

from mmbpe.corpus.corpus import Corpus
from mmbpe.corpus.formats import tables
from mmbpe.corpus.options import ReadOptions
from mmbpe.errors import DataWarning, Error

pytestmark = pytest.mark.filterwarnings("error::mmbpe.DataWarning")

TEXTS = [f"text number {n}" for n in range(120)]


@pytest.fixture
def dataset():
    return datasets.Dataset.from_dict({"id": range(len(TEXTS)), "text": TEXTS})


def test_only_the_latest_save_is_read(tmp_path, dataset):
    datasets.DatasetDict(old=dataset, train=dataset).save_to_disk(tmp_path)
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path, num_shards={"train": 3})
    assert read(tmp_path) == list(datasets.load_from_disk(tmp_path)["train"]["text"]) == TEXTS
    assert read(tmp_path / "train/*") == TEXTS
    (tmp_path / "train/data-00001-of-00003.arrow").unlink()
    with pytest.raises(Error, match=r"state\.json lists data-00001"):
        read(tmp_path)


def test_a_dataset_card_says_which_files_are_data(tmp_path):
    card = """---
configs:
- config_name: default
  data_files:
  - split: train
    path: data/*/train-*
- config_name: sample
  data_files: sample/**
---
"""
    saved(tmp_path / "README.md", card)
    saved(tmp_path / "script.py", "pass")
    names = ["data/a/train-0", "data/a/other", "data/b/train-1", "sample/a/b"]
    for name in names:
        saved(tmp_path / f"{name}.jsonl", as_jsonl([{"text": name}]))
    files = datasets.load_dataset_builder(str(tmp_path), cache_dir=str(tmp_path / ".cache"))
    assert [f"{tmp_path}/{name}.jsonl" for name in read(tmp_path)] == files.config.data_files[
        "train"
    ]
    (tmp_path / "data").rename(tmp_path / ".gone")
    assert read(tmp_path) == ["sample/a/b"]


def test_what_pyarrow_ignores_is_ignored(tmp_path):
    for name in ["lang=en/part-0", "lang=en/_part-1", "_temporary/0/part-2", "lang=fr/.part-3"]:
        saved(tmp_path / f"{name}.parquet", as_parquet([{"text": name}]))
    saved(tmp_path / "_delta_log/0.json", '{"commitInfo": {"operation": "WRITE"}}')
    expected = pyarrow.dataset.dataset(tmp_path).to_table()["text"].to_pylist()
    assert read(tmp_path) == expected == ["lang=en/part-0"]


@pytest.mark.parametrize(
    "turn", [{"role": datasets.Value("string"), "content": datasets.Json()}, datasets.Json()]
)
def test_columns_of_json(tmp_path, turn):
    contents = ["a plain turn", [{"type": "text", "text": "in parts"}]]
    rows = [{"messages": [{"role": "user", "content": content} for content in contents]}] * 3
    dataset = datasets.Dataset.from_list(rows, datasets.Features(messages=datasets.List(turn)))
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    for column in (None, "messages[].content"):
        for given in ([tmp_path / "a.parquet"], [tmp_path / "saved"], [None, dataset]):
            assert read(*given, column=column) == ["a plain turn\nin parts"] * 3


FRAMES = {
    "dataset": lambda dataset: dataset,
    "formatted": lambda dataset: dataset.with_format("numpy", columns=["text"]),
    "table": lambda dataset: dataset.data.table,
    "reader": lambda dataset: dataset.data.table.to_reader(7),
    "record batches": lambda dataset: dataset.data.table.to_batches(7),
    "array": lambda dataset: dataset.data.table["text"],
    "views": lambda _: pa.table({"text": pa.array(TEXTS, pa.string_view())}),
    "pandas": lambda dataset: dataset.to_pandas(),
    "categories": lambda _: pd.DataFrame({0: [1, "a"] * 60, "text": pd.Categorical(TEXTS)}),
    "chunks": lambda dataset: dataset.to_pandas(batched=True, batch_size=50),
}


@pytest.mark.parametrize("name", FRAMES)
def test_a_table_is_read_by_its_columns(dataset, monkeypatch, name):
    monkeypatch.delattr(tables, "records_of")
    assert read(texts=FRAMES[name](dataset)) == TEXTS


def test_batches_orders_and_transforms_are_followed(dataset):
    assert read(texts=dataset.iter(50)) == TEXTS
    assert read(texts=dataset.select_columns("text").iter(50)) == TEXTS
    assert read(texts=dataset.select([5, 2])) == [TEXTS[5], TEXTS[2]]
    upper = dataset.with_transform(lambda rows: {"text": [text.upper() for text in rows["text"]]})
    assert read(texts=upper) == [text.upper() for text in TEXTS]
    assert read(texts=[{"text": ["a", "b"]}], column="text[]") == ["a\nb"]
    with pytest.warns(DataWarning, match=r"column='words\[\]'"):
        assert read(texts=[{"words": ["a", "b"], "tags": [1, 2]}]) == ["a", "b"]
    with pytest.warns(DataWarning, match="item 2"):
        assert read(texts=pd.DataFrame({"text": ["a", 5, None, "b"]})) == ["a", "b"]


@pytest.mark.parametrize("column", ["text", ["text", "more"]])
def test_a_table_spools_the_bytes_that_its_rows_do(tmp_path, column):
    rng = random.Random(0)
    sizes = [*rng.choices([0, 9], k=20_000), *rng.choices([None, 900_000, 9000], [3, 1, 99], k=500)]
    rows = [{"text": None if size is None else "é" * size, "more": None} for size in sizes]
    table = pa.Table.from_pylist([{"text": "a", "more": "b"}, *rows])

    def spooled(texts):
        pieces = Corpus(None, texts, ReadOptions(column=column)).pieces(None, tmp_path)
        return [(piece.digest(), piece.spooled) for piece in pieces]

    assert spooled(table.to_reader(777)) == spooled(table.to_pylist())
