"""Limits, samples and shards take the same documents, however the corpus is kept."""

import itertools
import subprocess
import sys
from dataclasses import replace

import pytest
from corpus_support import batches, documents_in, pieces, read, saved, shrink, write_form
from support import odd_texts

from mmbpe.corpus.account import Account
from mmbpe.corpus.corpus import Corpus
from mmbpe.corpus.options import ReadOptions
from mmbpe.corpus.plan import group_pieces

DOCUMENTS = ["first", *odd_texts(4, 30), "long é " * 500, *odd_texts(5, 60), "last"]
NAMES = ["a.txt", "a.jsonl", "b.CSV.gz", "mixed.parquet", "stream.arrow"]


@pytest.fixture(params=NAMES)
def folder(request, tmp_path, monkeypatch):
    shrink(monkeypatch)
    for index, part in enumerate([DOCUMENTS[:3], DOCUMENTS[3:70], DOCUMENTS[70:]]):
        write_form(tmp_path / str(index), request.param, part)
    saved(tmp_path / "1" / "empty.txt", "")
    return tmp_path


def first_bytes(documents, most):
    taken = []
    for document in documents:
        if len(data := document.encode()) >= most:
            return taken + [last for last in [data[:most].decode(errors="ignore")] if last]
        taken.append(document)
        most -= len(data)
    return taken


def test_limits(folder):
    for most in (1, 3, 4, 32, 33, 71, 1000):
        assert read(folder, max_docs=most) == DOCUMENTS[:most]
    for most in (1, 5, *range(100, 8000, 331)):
        assert read(folder, max_bytes=most) == first_bytes(DOCUMENTS, most)
    for most in (1, 10, 1000):
        assert read(folder, max_doc_chars=most) == [text[:most] for text in DOCUMENTS]


def test_a_sample_goes_by_content_and_comes_before_the_limits(tmp_path):
    documents = [f"document {index}" for index in range(4000)]
    sample = read(texts=documents, sample=0.25, seed=1)
    assert 900 < len(sample) < 1100
    assert sample == [text for text in documents if text in set(sample)]
    assert 180 < len(set(sample) & set(read(texts=documents, sample=0.25, seed=2))) < 320
    for name in NAMES:
        path = write_form(tmp_path, name, documents)
        assert read(path, sample=0.25, seed=1) == sample
        assert read(path, sample=0.25, seed=1, max_docs=50) == sample[:50]


def test_huge_documents_are_sampled_alike_in_every_form(tmp_path):
    documents = [f"{index} " * 400_000 for index in range(8)]
    sample = read(texts=documents, sample=0.5)
    assert 0 < len(sample) < 8
    for name in ("a.txt", "a.jsonl"):
        assert read(write_form(tmp_path, name, documents), sample=0.5) == sample


@pytest.mark.parametrize(
    "options",
    [{}, {"max_docs": 40}, {"max_bytes": 3000}, {"max_doc_chars": 9, "max_docs": 80}],
    ids=str,
)
def test_the_shards_together_are_the_whole_in_order(folder, options):
    whole = read(folder, **options)
    for count in (2, 7):
        shards = [(index, count) for index in range(count)]
        parts = [list(batches(folder, shard=shard, **options)) for shard in shards]
        assert documents_in(itertools.chain(*parts)) == whole
        assert options or sum(map(bool, parts)) > count // 2
        surveys = [Corpus(folder, None, ReadOptions(shard=s, **options)).survey() for s in shards]
        assert len({survey.identity for survey in surveys}) == 1
        assert [survey.bytes for survey in surveys] == [
            sum(piece.size for piece in pieces(folder, shard=shard, **options)) for shard in shards
        ]


@pytest.mark.filterwarnings("ignore")
def test_shards_divide_one_small_file_and_count_a_bad_record_once(tmp_path):
    path, account = (
        saved(tmp_path / "a.jsonl", '{"text": "a"}\nbad\n{"text": "b"}\n'),
        Account(),
    )
    shares = [read(path, shard=(index, 3), account=account) for index in range(3)]
    assert (shares, account.skipped) == ([["a"], ["b"], []], 1)


def test_the_shards_of_a_stream_take_turns(monkeypatch):
    shrink(monkeypatch)
    shares = [read(texts=DOCUMENTS, shard=(index, 2)) for index in range(2)]
    assert all(shares)
    assert sorted(shares[0] + shares[1]) == sorted(DOCUMENTS)


def test_a_limit_stops_an_endless_iterable():
    numbers = itertools.count()
    assert read(texts=map(str, numbers), max_docs=3) == ["0", "1", "2"]
    assert next(numbers) == 3
    assert read(texts=itertools.repeat({"text": "abc"}), max_bytes=7) == ["abc", "abc", "a"]


@pytest.mark.parametrize(
    ("line", "options", "expected"),
    [
        ("y", {"lines": True, "max_docs": 2}, ["y", "y"]),
        ("y", {"max_bytes": 3}, ["y\ny"]),
        ('{"text": "y"}', {"format": "jsonl", "max_docs": 2}, ["y", "y"]),
    ],
)
def test_a_limit_stops_an_endless_pipe(monkeypatch, line, options, expected):
    command = [sys.executable, "-c", f"while True: print({line + chr(10)!r} * 999, end='')"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as writer:
        monkeypatch.setattr(sys, "stdin", writer.stdout)
        try:
            assert read("-", **options) == expected
        finally:
            writer.kill()


def test_a_task_is_small_files_or_part_of_one_large_file(tmp_path, monkeypatch):
    shrink(monkeypatch)
    for index in range(30):
        saved(tmp_path / f"{index:02}.txt", "word " * (2000 if index % 10 in (4, 5) else 2))
    found = pieces(tmp_path)
    monkeypatch.setattr("mmbpe.corpus.plan.MOST_PIECES", 8)
    tasks = list(group_pieces(found, sum(piece.size for piece in found), 2))
    assert list(itertools.chain(*tasks)) == found
    assert 1 < max(map(len, tasks)) <= 8
    for task in tasks:
        assert len({piece.source for piece in task}) == 1 or all(p.source.size == 10 for p in task)


def test_tasks_come_in_equal_waves_that_shrink(tmp_path):
    (piece,) = pieces(saved(tmp_path / "a.txt", "word"))
    found = [replace(piece, end=8 << 20, index=index, is_last=False) for index in range(40)]
    tasks = group_pieces(found, 320 << 20, 2, share=0.8)
    assert list(map(len, tasks)) == [16, 16, 4, 4]


def test_a_job_is_known_by_its_content_and_not_by_its_folder(tmp_path):
    def identity(folder, text, shard):
        saved(tmp_path / folder / "a.txt", "x" * 50_000 + text)
        return Corpus(tmp_path / folder, None, ReadOptions(shard=shard)).survey().identity

    assert identity("a", "one", "0/2") == identity("b", "one", "1/2") != identity("c", "two", "1/2")
