"""A folder's kind decides which of its files are read: splits, source files, samples and copies."""

import gzip
import json

import datasets
import pytest
from click.testing import CliRunner
from corpus_support import COMPRESSORS, as_jsonl, as_parquet, as_tar, as_zip, read, saved, shrink

import mmbpe
from mmbpe.cli import commands
from mmbpe.errors import DataWarning, Error

pytestmark = pytest.mark.filterwarnings("error::mmbpe.DataWarning")

CARD = """---
configs:
- config_name: default
  data_files:
  - {split: train, path: '**/a-*'}
  - {split: test, path: [x/b-1.jsonl]}
---
"""


def write(folder, files):
    for name, data in files.items():
        saved(folder / name, data)
    return folder


def naming_themselves(*names):
    return {name: as_jsonl([{"text": name}]) for name in names}


def kind_of(path):
    result = CliRunner().invoke(commands, ["peek", str(path), "--json"])
    return json.loads(result.stdout)["folders"][0]["kind"]


@pytest.mark.parametrize(
    "files",
    [
        naming_themselves("data/train-00000-of-00001.jsonl", "data/mine-00000-of-00001.jsonl"),
        naming_themselves("train.jsonl", "dev.jsonl", "my_test-1.jsonl", "training2.jsonl"),
        naming_themselves("a/train/1.jsonl", "a/train/eval.jsonl", "a/val/1.jsonl"),
        naming_themselves("x/a-1.jsonl", "x/b-1.jsonl", "x/c-1.jsonl") | {"README.md": CARD},
        naming_themselves("contest.jsonl", "restrain.jsonl"),
    ],
    ids=range(5),
)
def test_splits_are_those_of_datasets(tmp_path, files):
    folder = write(tmp_path / "set", files)
    builder = datasets.load_dataset_builder(str(folder), cache_dir=str(tmp_path / "cache"))
    theirs = {
        str(split): sorted(path.removeprefix(f"{folder}/") for path in paths)
        for split, paths in builder.config.data_files.items()
    }
    assert read(folder) == read(saved(tmp_path / "a.zip", as_zip(files))) == theirs["train"]
    for split, names in theirs.items():
        assert read(folder, split=split) == names
    everything = sorted(name for names in theirs.values() for name in names)
    assert read(folder, split="all") == read(folder, split=list(theirs)) == everything
    with pytest.raises(Error, match=r"no split|has a split tset"):
        read(folder, split=["train", "tset"])
    assert kind_of(folder) == "dataset"


def test_splits_of_saved_datasets_globs_named_files_and_tars(tmp_path):
    parts = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "held")}
    datasets.DatasetDict(parts).save_to_disk(tmp_path / "all/saved")
    assert read(tmp_path / "all") == ["train"]
    assert read(tmp_path / "all/saved/held") == read(tmp_path / "all", split="held") == ["held"]
    folder = write(tmp_path / "set", files := naming_themselves("test.jsonl", "train.jsonl"))
    assert read(folder / "*.jsonl") == read([*folder.iterdir()], split="train") == ["train.jsonl"]
    assert read(folder / "te*") == read(folder / "test.jsonl") == ["test.jsonl"]
    with pytest.raises(Error, match="holds the splits test and train"):
        read(tar := saved(tmp_path / "a.tar", as_tar(files)))
    assert (read(tar, split="train"), read(tar, split="all")) == (["train.jsonl"], [*files])
    (folder / "train.jsonl").rename(folder / "dev.jsonl")
    with pytest.raises(Error, match=r"no split train.*test, validation"):
        read(folder)


def test_files_in_no_split_keep_the_folder_whole(tmp_path):
    files = naming_themselves("other.jsonl", "test.jsonl", "train.jsonl")
    with pytest.warns(DataWarning, match="all are read"):
        assert read(write(tmp_path / "set", files)) == [*files]
    with pytest.warns(DataWarning, match="all are read"):
        assert read(saved(tmp_path / "a.tar", as_tar(files))) == [*files]
    assert read(tmp_path / "set", split="train") == ["train.jsonl"]


@pytest.mark.parametrize("beside", ["prepare.py", "labels.json", "notes.md"])
def test_a_script_or_a_note_lets_no_test_split_in(tmp_path, beside):
    write(tmp_path, {"train.txt": "a" * 99, "test.txt": "b", beside: '["c"]'})
    assert read(tmp_path) == ["a" * 99]
    assert len(read(tmp_path, split="all")) == 3 - beside.endswith(".py")


def test_a_card_speaks_only_for_its_own_folder(tmp_path):
    files = naming_themselves("a/x/a-1.jsonl", "a/x/b-1.jsonl", "b/test.jsonl", "b/train.jsonl")
    write(tmp_path, files | {"a/README.md": CARD})
    assert read(tmp_path) == ["a/x/a-1.jsonl", "b/train.jsonl"]
    assert read(tmp_path, split="test") == ["a/x/b-1.jsonl", "b/test.jsonl"]


def test_each_file_of_a_repository_is_a_document(tmp_path):
    files = {
        "src/a.ts": "let a = 1;",
        "src/b.ts": "let b = 2;",
        "test/a.json": '[{"x": "y z", "w": "v u"}]',
        "test/b.csv": "1,2\n",
        "test/c.ts": "check(a);",
        "tsconfig.json": '{"target": "es2020", "module": "esnext"}',
    }
    packed = {name: text.encode() for name, text in files.items()}
    folder = write(tmp_path / "repo", files | {"test/d.parquet": as_parquet([{"n": 1}])})
    archives = [
        saved(tmp_path / "a.zip", as_zip(packed)),
        saved(tmp_path / "b.tar", as_tar(packed)),
    ]
    for given in (folder, folder / "*", *archives):
        assert read(given) == [*files.values()]
    assert kind_of(folder) == "source repository"


def test_a_dataset_s_script_is_no_document_but_code_beside_data_is(tmp_path):
    write(tmp_path, naming_themselves("a.jsonl") | {"load.py": "import datasets\n" * 99})
    assert read(tmp_path) == ["a.jsonl"]
    code = {f"code/{n:02}.py": f"x = {n}" for n in range(30)}
    write(tmp_path, code | {"a.jsonl": as_jsonl([{"text": "a" * 99}] * 11_000)})
    assert read(tmp_path)[10_999:-1] == ["a" * 99, *code.values()]


def test_a_tokenizer_hides_only_its_own_files(tmp_path):
    mmbpe.Trainer().tokenizer().save(tmp_path / "books")
    write(tmp_path / "books", {"a.txt": "a", "config.json": "{}", "shelf/b.txt": "b"})
    assert read(tmp_path) == read(tmp_path / "**/*.txt") == ["a", "b"]


def samples(*fields, count=40):
    def field(name, n):
        about = {"url": f"https://example.org/{n}", "width": n, "caption": f"boat number {n}"}
        return {"txt": f"boat number {n}", "json": json.dumps(about)}.get(name, "3").encode()

    return {f"{n:05}.{name}": field(name, n) for n in range(count) for name in fields}


@pytest.mark.parametrize("is_small", [False, True])
@pytest.mark.parametrize("fields", [("jpg", "json", "txt"), ("cls", "txt"), ("jpg", "json")])
def test_a_sample_is_one_document(tmp_path, monkeypatch, fields, is_small):
    if is_small:
        shrink(monkeypatch, block=4096, piece=9000)
    captions = [f"boat number {n}" for n in range(40)]
    beside = {"00000.parquet": as_parquet([{"caption": "again"}]), "00000_stats.json": "{}"}
    folder = write(tmp_path / "shards", {"00000.tar": as_tar(samples(*fields)), **beside})
    column = {} if "txt" in fields else {"column": "caption"}
    assert read(folder, **column) == read(folder / "00000.tar", **column) == captions
    assert kind_of(folder) == "WebDataset"
    if "json" in fields:
        assert read(folder, where="width < 3", **column) == captions[:3]
    if "txt" in fields:
        assert read(write(tmp_path / "unpacked", samples(*fields))) == captions


def test_shards_hide_no_other_folder_and_labels_are_no_text(tmp_path):
    shard = as_tar(samples("jpg", "txt", count=2))
    write(tmp_path / "mixed", {"a/0.tar": shard, "b/book.txt": "book"})
    assert read(tmp_path / "mixed") == ["boat number 0", "boat number 1", "book"]
    write(tmp_path / "repo", {"0.tar": shard, "a.py": "a" * 9999, "pyproject.toml": "b"})
    assert read(tmp_path / "repo") == ["a" * 9999, "b"]
    with pytest.raises(Error, match='no text, only "cls"'):
        read(saved(tmp_path / "0.tar", as_tar(samples("cls", "jpg"))))


@pytest.mark.parametrize("repeats", [1, 200_000])
@pytest.mark.parametrize("suffix", [".gz", ".zst"])
def test_a_packed_copy_counts_once(tmp_path, suffix, repeats):
    data = as_jsonl([{"text": "a"}]) * repeats
    write(tmp_path, {"a.jsonl": data, f"a.jsonl{suffix}": COMPRESSORS[suffix](data)})
    assert (
        read(tmp_path) == read(tmp_path / "a.*") == read(tmp_path / f"*{suffix}") == ["a"] * repeats
    )
    saved(tmp_path / "a.jsonl", data[:-3])
    with pytest.raises(Error, match="in part only"):
        read(tmp_path)
    saved(tmp_path / "a.jsonl", as_jsonl([{"text": "b"}]))
    assert read(tmp_path) == ["b"] + ["a"] * repeats


@pytest.mark.parametrize("name", ["books.zip", "books.tar.gz", "download.zip"])
def test_an_archive_beside_its_folder_counts_once(tmp_path, name):
    files = {"books/a.txt": b"one", "books/b.txt": b"two"}
    packed = as_zip(files) if name.endswith("zip") else gzip.compress(as_tar(files))
    assert read(write(tmp_path, files | {name: packed})) == ["one", "two"]
    (tmp_path / "books/b.txt").unlink()
    with pytest.raises(Error, match="in part only"):
        read(tmp_path)
