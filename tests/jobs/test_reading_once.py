"""Inputs are listed once and read once, and each document's source is recorded."""

import gzip
import json
import os
import random
from contextlib import closing

import numpy as np
import psutil
import pytest
from corpus_support import as_jsonl, saved, write_form
from stores import files_in
from support import odd_texts

import mmbpe
from mmbpe.cache.read.tokens import CompressedSegmentReader, SegmentReader
from mmbpe.cache.segment import SegmentWriter
from mmbpe.runtime.integrity import OutputFile

TOKENIZER = mmbpe.Trainer().tokenizer()
JOBS = {
    "ingest": lambda inputs, folder: mmbpe.ingest(inputs, folder, workers=1),
    "encode": lambda inputs, folder: mmbpe.encode(inputs, TOKENIZER, cache_dir=folder, workers=1),
}


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv", "a.parquet", "b.jsonl.gz"])
def test_each_byte_is_read_once(tmp_path, job, name):
    rng = random.Random(0)
    texts = [" ".join(rng.choices("abcdefghijklmnop", k=1000)) for _ in range(1500)]
    job(write_form(tmp_path / "imports", name, texts[:9]), tmp_path / "out")
    path, process = write_form(tmp_path, name, texts), psutil.Process()
    before = process.io_counters().read_chars
    job(path, tmp_path / "out")
    assert 1 <= (process.io_counters().read_chars - before) / path.stat().st_size < 1.3


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_a_folder_is_listed_once(tmp_path, job, monkeypatch):
    monkeypatch.setattr("mmbpe.runtime.replay._ITEMS_IN_A_PAGE", 4)
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(str(path)) or scandir(path))
    for files in (10, 21):
        for number in range(files):
            saved(tmp_path / f"data/{number}.txt", f"text {number}")
        result = job(tmp_path / "data", tmp_path / "out")
        assert (getattr(result, "documents", None) or len(result)) == files
    assert listed.count(str(tmp_path / "data")) == 2


@pytest.mark.filterwarnings("ignore::mmbpe.DataWarning")
@pytest.mark.parametrize("options", [{}, {"sample": 0.5, "compress": True}, {"shard": "0/2"}])
@pytest.mark.parametrize("piece_bytes", [2048, 1 << 20])
def test_a_document_leads_to_its_record(tmp_path, monkeypatch, options, piece_bytes):
    monkeypatch.setattr("mmbpe.corpus.formats.format.PIECE_BYTES", piece_bytes)

    def texts(name):
        return [None if number % 7 == 3 else json.dumps([name, number]) for number in range(200)]

    paths = [str(tmp_path / f"{name}.jsonl") for name in "ab"]
    for path in paths:
        saved(tmp_path / path, as_jsonl([{"text": text} for text in texts(path)]))
    cache = mmbpe.encode(paths, TOKENIZER, texts=texts("texts"), add_eos=False, **options)
    assert len(cache) > 100
    for document, ids in enumerate(cache):
        assert list(cache.source(document)) == json.loads(TOKENIZER.decode(ids))


@pytest.mark.parametrize("reader", [SegmentReader, CompressedSegmentReader])
def test_a_segment_keeps_a_loss_mask(tmp_path, reader):
    rng = np.random.default_rng(0)
    ids, mask = rng.integers(0, 999, 1000).astype("<u2"), rng.random(1000) < 0.5
    compress = reader is CompressedSegmentReader
    with (
        (tmp_path / "draft").open("wb") as file,
        closing(SegmentWriter(OutputFile(file), tmp_path, ids.dtype, compress)) as writer,
    ):
        for part in np.split(np.arange(1000), [3, 70, 71]):
            writer.append(ids[part], np.array([len(part)]), np.array([2]), mask[part])
        segment = writer.finish()
    (tmp_path / "draft").rename(segment.path_in(tmp_path))
    opened = reader(segment, tmp_path, 2)
    assert opened.id_bytes(0, 2000) == ids.tobytes()
    assert (opened.ends(0, 4).tolist(), opened.gaps(3, 4)[0]) == ([3, 70, 71, 1000], 2)
    for start, count in [(0, 1000), (5, 1), (63, 130), (999, 1)]:
        assert opened.mask(start, count).tolist() == mask[start : start + count].tolist()


@pytest.mark.filterwarnings("ignore::mmbpe.DataWarning")
@pytest.mark.parametrize("name", ["{}.txt", "{}"])
def test_the_short_way_through_small_files_changes_nothing(tmp_path, monkeypatch, name):
    odd = [b"", b"\xff", b"a\0b", b"a<|endoftext|>b", gzip.compress(b"packed"), b"{a}", b"BZh"]
    odd += [b' {"text": "a record"}', b'[{"text": "in a list"}]', b'{"version": 1}']
    odd += ["marked".encode(encoding) for encoding in ("utf-8-sig", "utf-16")]
    contents = [*(text.encode() for text in odd_texts(0, 60)), *odd]
    random.Random(0).shuffle(contents)
    for number, content in enumerate(contents):
        saved(tmp_path / "data" / name.format(number), content)
    quick = JOBS["encode"](tmp_path / "data", tmp_path / "quick")
    monkeypatch.setattr("mmbpe.corpus.piece.is_one_document", lambda *_: False)
    slow = JOBS["encode"](tmp_path / "data", tmp_path / "slow")
    assert files_in(quick.path) == files_in(slow.path)
