"""Remote files give the documents of local ones, for little more than their bytes."""

import random
import zipfile

import fsspec
import pytest
import zstandard
from corpus_support import FORMS, as_jsonl, as_parquet, read, saved, shrink, write_form
from support import real_texts

import mmbpe
from mmbpe.corpus.formats import format
from mmbpe.corpus.sources import name_set
from mmbpe.corpus.sources.remote import objects
from mmbpe.errors import DataWarning, Error

TREE = ["b.txt", "a/z.py", "a/deep/y.txt", "a b+%.txt", "c[1].txt", "é.txt", "README.md", "a.png"]
DOCUMENTS = [f"document {number} of many words" * (1 + number % 4) for number in range(40)]


def noise(rng, size):
    return rng.randbytes(size // 2).hex()


def test_folders_and_globs_are_as_on_a_disk(place, tmp_path):
    for name in TREE:
        place.put(name, saved(tmp_path / name, name).read_bytes())
    place.put("empty.txt", b"")
    assert len(read(tmp_path)) == 6
    for path in ["", "a", "a/", "*.txt", "**/*.txt", "*/deep/y.txt", "[ab].txt", "c[1].txt"]:
        assert place.read(path) == read(tmp_path / path), path
    assert place.read("README.md") == ["README.md"]
    with pytest.raises(Error, match="matches no"):
        place.read("*.csv")
    with pytest.raises(Error, match=r"gone.txt: no such file or folder \(HTTP 404"):
        place.read("gone.txt")


def test_a_long_listing_comes_in_pages_and_keeps_its_order(s3, monkeypatch):
    monkeypatch.setattr(name_set, "MOST_IN_MEMORY", 3)
    monkeypatch.setattr(objects, "_ENTRIES_KEPT", 2)
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "3")
    names = ["a", "a/inner", *(f"f{number}" for number in range(8))]
    for name in names:
        s3.put(name, name.encode())
    s3.put("marked/", b"")
    assert s3.read() == names
    assert sum("continuation-token" in request.path for request in s3.server.requests) >= 3


@pytest.mark.parametrize("has_ranges", [True, False])
def test_every_format_in_many_pieces(web, tmp_path, monkeypatch, has_ranges):
    shrink(monkeypatch)
    web.stand_in.has_ranges = has_ranges
    for name in FORMS:
        web.put(name, write_form(tmp_path, name, DOCUMENTS).read_bytes())
        assert web.read(name) == DOCUMENTS, name


def test_shards_in_order_are_the_whole(web, monkeypatch):
    shrink(monkeypatch)
    for name in ["a.jsonl", "groups.parquet", "b.jsonl.zst"]:
        web.put(name, FORMS[name]([{"text": text} for text in DOCUMENTS]))
    assert [text for index in range(4) for text in web.read(shard=(index, 4))] == DOCUMENTS * 3


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.zst", "a.txt", "a.parquet", "group.parquet"])
def test_each_byte_is_fetched_about_once(web, monkeypatch, name):
    monkeypatch.setattr(format, "PIECE_BYTES", 2 << 20)
    rng = random.Random(0)
    rows = [{"text": noise(rng, 4000)} for _ in range(3000)]
    data = {
        "a.jsonl": as_jsonl,
        "a.jsonl.zst": lambda rows: zstandard.compress(as_jsonl(rows), 1),
        "a.txt": FORMS["a.txt"],
        "a.parquet": lambda rows: as_parquet(rows, row_group_size=200),
        "group.parquet": lambda rows: as_parquet(rows, data_page_size=9999, write_batch_size=8),
    }[name](rows)
    web.put(name, data)
    assert web.read(name) == [row["text"] for row in rows]
    assert len(data) <= web.server.bytes_sent < 1.15 * len(data)
    assert len(web.server.requests) < 25


def test_of_parquet_only_the_columns_that_are_needed(s3):
    rng = random.Random(0)
    texts = real_texts()
    rows = [{"html": noise(rng, 200_000), "text": text, "title": "t"} for text in texts]
    s3.put("a.parquet", as_parquet(rows, row_group_size=7))
    needed = len(as_parquet([{"text": text} for text in texts], row_group_size=7))
    assert s3.read(column=["title", "text"]) == [f"t\n{text}" for text in texts]
    assert s3.server.bytes_sent < needed + 100_000


def test_a_later_column_fetches_no_text(s3, tmp_path):
    rng = random.Random(0)
    rows = [{"text": noise(rng, 50_000), "n": number} for number in range(40)]
    s3.put("a.parquet", data := as_parquet(rows, row_group_size=7))
    tokenizer = mmbpe.Trainer(special_tokens=["<|endoftext|>"]).tokenizer()
    options = {"storage_options": s3.options, "cache_dir": tmp_path, "workers": 1}
    cache = mmbpe.encode(f"{s3.address}/a.parquet", tokenizer, **options)
    s3.server.forget()
    mmbpe.encode(f"{s3.address}/a.parquet", tokenizer, keep="n", **options)
    assert cache.column("n").to_pylist() == [*range(40)]
    assert s3.server.bytes_sent < len(data) / 10


def test_a_bad_line_is_placed_without_fetching_the_file_again(web, monkeypatch):
    monkeypatch.setattr(format, "PIECE_BYTES", 2 << 20)
    web.put("a.jsonl", data := as_jsonl([{"text": "word " * 2000}] * 800) + b"{broken\n")
    with pytest.warns(DataWarning, match=r"a.jsonl, line \d+ after byte \d+"):
        assert len(web.read("a.jsonl")) == 800
    assert web.server.bytes_sent < 1.25 * len(data)


def test_a_file_with_no_size_or_version_is_read_as_a_stream(web, tmp_path):
    web.stand_in.has_ranges = False
    web.put("a.jsonl", as_jsonl({"text": text} for text in DOCUMENTS))
    for hidden in ["ETag", "Content-Length"]:
        web.server.meddle = lambda _, a, h=hidden: a._replace(headers=a.headers | {h: ""})
        assert web.read("a.jsonl") == DOCUMENTS


def test_any_other_address_of_fsspec(tmp_path):
    fsspec.filesystem("memory").pipe({"/mmbpe/a.txt": b"one", "/mmbpe/b/c.txt": b"two"})
    assert read("memory://mmbpe") == read("memory://mmbpe/**/*.txt") == ["one", "two"]
    assert read(saved(tmp_path / "a.txt", "three").as_uri()) == ["three"]
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("in/a.jsonl", '{"text": "four"}')
    for path in ["in/a.jsonl", "in/*.jsonl", "in"]:
        assert read(f"zip://{path}::{(tmp_path / 'a.zip').as_uri()}") == ["four"]
    with pytest.raises(Error, match="nothing://a: Protocol not known"):
        read("nothing://a")
