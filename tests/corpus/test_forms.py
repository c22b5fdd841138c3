"""The same documents, however they are kept and wherever a block or a piece ends."""

import io
import random
import sys

import pyarrow as pa
import pytest
from corpus_support import FORMS, as_arrow, as_parquet, pieces, read, saved, shrink, write_form
from support import odd_texts

from mmbpe.corpus.account import Account
from mmbpe.errors import DataWarning
from mmbpe.runtime import progress

DOCUMENTS = ["first", "", "2024-01-02", "a\r\nb\rc", *odd_texts(1, 80), "long é " * 400, "last"]


@pytest.mark.parametrize("is_small", [False, True])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_documents(tmp_path, monkeypatch, name, is_small):
    if is_small:
        shrink(monkeypatch)
    path, account, advances = write_form(tmp_path, name, DOCUMENTS), Account(), []
    with progress.listening(advances.append):
        assert read(path, account=account) == DOCUMENTS
    assert (account.documents, account.bytes) == (
        len(DOCUMENTS),
        len("".join(DOCUMENTS).encode()),
    )
    assert sum(advances) == path.stat().st_size


@pytest.mark.parametrize(
    "name", ["a.txt", "a.jsonl", "lines.json", "groups.parquet", "mixed.parquet", "file.arrow"]
)
def test_a_large_file_is_spread_over_pieces(tmp_path, monkeypatch, name):
    shrink(monkeypatch)
    found = pieces(write_form(tmp_path, name, DOCUMENTS))
    assert len(found) > 5
    assert [(piece.index, piece.is_last) for piece in found] == [
        (index, index == len(found) - 1) for index in range(len(found))
    ]
    assert len({piece.digest() for piece in found}) > 5


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("b.txt.gz", None),
        ("utf16.TXT", None),
        ("b.jsonl.zst", "jsonl"),
        ("lines.json", "json"),
        ("indented.json", "json"),
        ("excel.csv", "csv"),
        ("a.parquet", "parquet"),
        ("stream.arrow", "arrow"),
    ],
)
def test_standard_input(tmp_path, monkeypatch, name, format):
    shrink(monkeypatch)
    data = write_form(tmp_path, name, DOCUMENTS).read_bytes()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert read("-", format=format) == DOCUMENTS


def test_iterables_of_strings_and_of_rows(monkeypatch):
    shrink(monkeypatch)
    assert read(texts=iter(DOCUMENTS)) == DOCUMENTS
    assert read(texts=({"url": "u", "Content": text} for text in DOCUMENTS)) == DOCUMENTS
    assert read(texts=[]) == []
    with pytest.warns(DataWarning, match="texts, item 2"):
        assert read(texts=["a", None, "b"]) == ["a", "b"]


@pytest.mark.parametrize("separator", ["\n\n", "aba", "é", "<|endoftext|>", " a"])
def test_text_splits_as_str_split_does(tmp_path, monkeypatch, separator):
    rng = random.Random(separator)
    for _ in range(40):
        shrink(monkeypatch, block=rng.randint(1, 90), piece=rng.randint(1, 400))
        weights = [rng.choice([0.01, 5]), *(rng.random() for _ in range(7))]
        text = "".join(rng.choices([separator, *"\nab é😀<"], weights, k=rng.randint(0, 1500)))
        expected = text.split(separator)
        if not expected[-1]:
            expected.pop()
        assert read(saved(tmp_path / "a.txt", text), separator=separator) == expected


def test_lines_lose_their_line_ends_and_nothing_else(tmp_path, monkeypatch):
    lines = ["a", "", "b\rc\u2028d<|endoftext|>", "x" * 70, "y z" * 50] * 20
    for block in (1, 7, 64, 1000):
        shrink(monkeypatch, block=block)
        for end in ("\n", "\r\n"):
            assert read(saved(tmp_path / "a.txt", end.join(lines)), lines=True) == lines


@pytest.mark.parametrize("write", [as_parquet, as_arrow])
@pytest.mark.parametrize(
    "kind",
    [pa.large_string(), pa.string_view(), pa.binary(), pa.dictionary(pa.int32(), pa.string())],
    ids=str,
)
def test_every_type_of_string_column_with_nulls(tmp_path, monkeypatch, write, kind):
    shrink(monkeypatch)
    texts = [None if index % 9 == 4 else text for index, text in enumerate(DOCUMENTS)]
    table = pa.table({"text": pa.array(texts).cast(kind)})
    path = saved(tmp_path / f"a.{write.__name__[3:]}", write(table))
    with pytest.warns(DataWarning, match=r"(?s)Skipped 10 bad.*row 5:.*row 14:.*row 41:"):
        assert read(path) == [text for text in texts if text is not None]


def test_encodings(tmp_path):
    assert read(saved(tmp_path / "a.txt", "café".encode("cp1252")), encoding="cp1252") == ["café"]
    assert read(saved(tmp_path / "b.txt", "café".encode("utf-16")), encoding="cp1252") == ["café"]
    bare = saved(tmp_path / "c.txt", "some plain text".encode("utf-16-le"))
    assert read(bare, encoding="utf-16") == ["some plain text"]


def test_a_digest_follows_content_and_options_but_not_place(tmp_path):
    def digest(name, text, **options):
        return pieces(saved(tmp_path / name, text), **options)[0].digest()

    assert digest("a.txt", "one\ntwo") == digest("moved/b.txt", "one\ntwo")
    assert digest("a.txt", "one\ntwo") != digest("a.txt", "one\ntwO")
    assert digest("a.txt", "one\ntwo") != digest("a.txt", "one\ntwo", lines=True)
