"""Reading holds little, and when it must hold more it names a need that is enough."""

import tracemalloc
import zipfile

import pytest
import zstandard
from corpus_support import as_arrow, as_parquet, as_zip, batches, saved, write_form

import mmbpe
from mmbpe.corpus import memory
from mmbpe.corpus.batch import BATCH_BYTES, BATCH_DOCUMENTS
from mmbpe.corpus.formats import tables
from mmbpe.errors import Error
from mmbpe.runtime import budget
from mmbpe.runtime.sizes import MIB


def read_within(reserve, path, **options):
    """The bytes read, the largest batch, and the most that Python held."""
    tracemalloc.start()
    try:
        with budget.within(budget.Shares(1, 0, 0, reserve)):
            sizes = [len(batch.data) for batch in batches(path, **options)]
        return sum(sizes), max(sizes), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def need_of(path, **options):
    with pytest.raises(budget.Shortfall) as refusal:
        read_within(memory.ORDINARY_BYTES, path, **options)
    assert path.name in refusal.value.reason
    return refusal.value.size


@pytest.mark.parametrize("name", ["a.txt", "a.txt.zst"])
def test_one_giant_document_comes_in_small_batches(tmp_path, name):
    text = b"some words " * (4 * MIB)
    path = saved(tmp_path / name, zstandard.compress(text) if name.endswith("zst") else text)
    total, largest, peak = read_within(memory.ORDINARY_BYTES, path)
    assert total == len(text)
    assert largest <= 2 * BATCH_BYTES
    assert peak < memory.ORDINARY_BYTES / 2


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_spare_memory_makes_larger_batches_of_the_same_documents(tmp_path, name):
    texts = [f"text {n} " * (n % 400 + 1) for n in range(4000)]
    path = write_form(tmp_path, name, texts := [*texts, "long " * 2 * MIB, "end"])
    if name == "a.parquet":  # in one row group
        records = [{"text": text} for text in texts]
        path.write_bytes(as_parquet(records, use_dictionary=False, compression="none"))

    def read(spare):
        with budget.within(budget.Shares(1, 0, 0, 200 * MIB, spare)):
            found = list(batches(path))
        whole = [batch for batch in found if not batch.continued and not batch.unfinished]
        return b"".join(batch.data for batch in found), sum(b.size for b in whole), len(found)

    tight, roomy = read(0), read(memory.SPARE_BYTES)
    assert roomy[:2] == tight[:2]
    assert roomy[2] < tight[2]


def test_spare_memory_reads_no_further_past_a_limit(tmp_path):
    path = tmp_path / "late.txt"
    path.write_bytes((b"hello world " * 80 + b"\n") * 2000 + (b"caf\xe9 " * 200 + b"\n") * 4000)
    store = mmbpe.ingest(path, tmp_path / "store", lines=True, max_docs=100, workers=1, memory="3G")
    assert store.documents == 100


def test_spare_memory_is_never_taken_from_what_a_job_needs():
    needs = budget.Needs(driver=MIB, tables=MIB, reserve=600 * MIB, spare=memory.SPARE_BYTES)
    shares = [
        budget.share_machine(budget.RunOptions(memory=size * MIB, workers=1), needs)
        for size in range(650, 2000, 50)
    ]
    assert all(each.reserve >= needs.reserve for each in shares)
    assert {each.spare // MIB for each in shares} == {0, 64, 128, 256}


def test_a_million_tiny_documents(tmp_path):
    sizes = [b.size for b in batches(saved(tmp_path / "a.txt", "a\n" * 10**6), lines=True)]
    assert sum(sizes) == 10**6
    assert max(sizes) <= BATCH_DOCUMENTS


@pytest.mark.parametrize("name", ["a.jsonl", "array.json", "a.csv", "a.parquet", "file.arrow"])
def test_the_need_named_for_a_long_record_is_enough(tmp_path, name):
    text = ("words " * 170 + "end\n") * 8000
    path = write_form(tmp_path, name, ["short", text, "short"])
    need = need_of(path)
    total, largest, peak = read_within(need, path)
    assert total == len(text) + 10
    assert largest <= 2 * BATCH_BYTES
    assert peak < need


def test_a_stretch_that_cannot_be_cut_is_held_whole(tmp_path):
    path = saved(tmp_path / "a.txt", "a few words " + "ACGT" * MIB + " more words" * MIB)
    need = need_of(path)
    assert 20 * 4 * MIB < need < 30 * 4 * MIB
    assert read_within(need, path)[1] >= 4 * MIB


def test_a_large_zstd_window_is_claimed(tmp_path):
    parameters = zstandard.ZstdCompressionParameters(window_log=31, compression_level=1)
    frame = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    path = saved(tmp_path / "a.txt.zst", frame.compress(b"some text") + frame.flush())
    need = need_of(path)
    assert need > 2048 * MIB
    assert read_within(need, path)[0] == 9


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_large_pages_are_claimed_before_they_are_inflated(tmp_path, name):
    records = [{"text": f"{index} " * 500_000} for index in range(14)]
    write = as_parquet if name == "a.parquet" else as_arrow
    path = saved(tmp_path / name, write(records, compression="zstd"))
    assert path.stat().st_size < MIB
    assert need_of(path) > memory.ORDINARY_BYTES + 2 * MIB


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv"])
def test_past_the_limit_comes_a_refusal(tmp_path, monkeypatch, name):
    monkeypatch.setattr(memory, "LONGEST_RECORD", 2 * MIB)
    with pytest.raises(Error, match=f"{name}.* is longer than the limit of 2.0 MiB"):
        read_within(memory.ORDINARY_BYTES, write_form(tmp_path, name, ["a", "x" * 3 * MIB]))


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_member_of_a_zip_is_inflated_in_blocks(tmp_path, method):
    path = saved(tmp_path / "a.zip", as_zip({"a.txt": b"some words " * 2 * MIB}, method))
    total, _, peak = read_within(memory.ORDINARY_BYTES, path)
    assert total == 22 * MIB and peak < memory.ORDINARY_BYTES


@pytest.mark.parametrize(
    "settings", [{"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}, {}]
)
def test_values_that_a_page_holds_once_come_in_bounded_batches(tmp_path, monkeypatch, settings):
    texts = [*map(str, range(999)), *["a long prompt " * 3000] * 2000]
    path = saved(tmp_path / "a.parquet", as_parquet([{"text": text} for text in texts], **settings))
    sizes, read = [], tables.text_batches
    monkeypatch.setattr(
        tables, "text_batches", lambda c, rows, n: sizes.append(rows.nbytes) or read(c, rows, n)
    )
    assert read_within(48 * MIB, path)[0] == sum(map(len, texts))
    assert max(sizes) < 17 * MIB


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.txt.zst", b""), ("a.jsonl.zst", b'{"text": "'), ("a.csv.zst", b'text\n"')],
)
def test_an_endless_record_is_refused_at_the_limit(tmp_path, monkeypatch, name, start):
    monkeypatch.setattr(memory, "LONGEST_RECORD", 4 * MIB)
    part = b"a" * MIB if start != b'text\n"' else b"a\n" * (MIB // 2)
    frames = zstandard.compress(start + part) + zstandard.compress(part) * 9 + b"never reached"
    with pytest.raises(Error, match="longer than the limit"):
        read_within(memory.ORDINARY_BYTES, saved(tmp_path / name, frames))
