"""Reading holds little, and when it must hold more it names a need that is enough."""

import tracemalloc

import pytest
import zstandard
from corpus_support import as_arrow, as_parquet, batches, saved, write_form

from mmbpe.corpus.batch import BATCH_BYTES, BATCH_DOCUMENTS, size_of
from mmbpe.corpus.reading import claims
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
        read_within(claims.ORDINARY_BYTES, path, **options)
    assert path.name in refusal.value.reason
    return refusal.value.size


@pytest.mark.parametrize("name", ["a.txt", "a.txt.zst"])
def test_one_giant_document_comes_in_small_batches(tmp_path, name):
    text = b"some words " * (4 * MIB)
    path = saved(tmp_path / name, zstandard.compress(text) if name.endswith("zst") else text)
    total, largest, peak = read_within(claims.ORDINARY_BYTES, path)
    assert total == len(text)
    assert largest <= 2 * BATCH_BYTES
    assert peak < claims.ORDINARY_BYTES / 2


def test_a_million_tiny_documents(tmp_path):
    sizes = list(map(size_of, batches(saved(tmp_path / "a.txt", "a\n" * 10**6), lines=True)))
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
    assert need_of(path) > claims.ORDINARY_BYTES + 2 * MIB


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv"])
def test_past_the_limit_comes_a_refusal(tmp_path, monkeypatch, name):
    monkeypatch.setattr(claims, "LONGEST_RECORD", 2 * MIB)
    with pytest.raises(Error, match=f"{name} is longer than the limit of 2.0 MiB"):
        read_within(claims.ORDINARY_BYTES, write_form(tmp_path, name, ["a", "x" * 3 * MIB]))
