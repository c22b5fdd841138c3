"""Sources, portable caches and Parquet."""

import os
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from cache.caches import documents, files_in, ids_of, learned, segments_in, write_jsonl
from pyarrow import parquet
from support import run_cli

import mmbpe
from mmbpe.cache.export import chunks, portable, token_files
from mmbpe.cache.export.token_files import export_cache
from mmbpe.cache.prune import prune


@pytest.fixture(autouse=True)
def small_parts(monkeypatch, small_tasks):
    monkeypatch.setattr(chunks, "CHUNK", 37)
    monkeypatch.setattr(portable, "_SEGMENT_TOKENS", 1000)
    monkeypatch.setattr(token_files, "_GROUP_TOKENS", 300)


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", ["", *documents(7, 30), ""])


def contents(cache):
    return [
        (ids.tolist(), cache.loss_mask(k).tolist(), cache.source(k)) for k, ids in enumerate(cache)
    ]


@pytest.mark.parametrize("options", [{"add_eos": False}, {"compress": True, "sample": 0.6}])
def test_a_portable_cache_outlives_its_origin(encode, root, data, tmp_path, masked, options):
    cache = encode([data], **options)
    expected, sizes = contents(cache), {"batch_size": 2, "block_size": 2048, "packing": "documents"}
    with warnings.catch_warnings(action="ignore"):
        loader = mmbpe.Loader(cache, **sizes)
    next(loader)
    state, batch = loader.state_dict(), next(loader)
    (folder,) = export_cache(cache, "mmbpe", root / "kept")
    assert all(path.stat().st_nlink == 1 for path in segments_in(folder))
    prune(root, older_than=0)
    assert not cache.path.exists()
    folder.rename(tmp_path / "moved")
    shutil.rmtree(root)

    moved = mmbpe.TokenCache.open(tmp_path / "moved")
    assert contents(moved) == expected
    with warnings.catch_warnings(action="ignore"):
        resumed = mmbpe.Loader(moved, **sizes)
    resumed.load_state_dict(state)
    assert (next(resumed)[1] == batch[1]).all()
    run_cli("verify", moved.path)


def test_a_portable_cache_holds_no_other_documents_and_replaces_only_an_export(
    encode, data, tmp_path, monkeypatch
):
    monkeypatch.setattr("mmbpe.corpus.plan.MOST_PIECES", 99)
    small, out = write_jsonl(tmp_path / "b.jsonl", ["hello"]), tmp_path / "out"
    both, alone = encode([data, small]), encode([small])
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda _: export_cache(both, "mmbpe", out), range(3)))
    assert ids_of(mmbpe.TokenCache.open(out)) == ids_of(both)
    (out / "README").write_text("mine")
    run_cli("export", alone.path, "--format", "mmbpe", "-o", out)
    assert ids_of(mmbpe.TokenCache.open(out)) == ids_of(alone) and "README" in files_in(out)
    assert sum(path.stat().st_size for path in segments_in(out)) <= 40
    for cache, target in [(alone, both.path), (out, out)]:
        with pytest.raises(mmbpe.UsageError, match="another folder"):
            export_cache(cache, "mmbpe", target)


def test_parquet_has_a_row_for_each_document(encode, data, tmp_path, request):
    plain = encode([data], add_eos=False)
    (path,) = export_cache(plain, "parquet", f"{tmp_path}/out/")
    assert path.name == "tokens.parquet" and parquet.ParquetFile(path).num_row_groups > 3
    assert parquet.read_table(path).to_pydict() == {"input_ids": ids_of(plain)}

    request.getfixturevalue("masked")
    cache = encode([data])
    with warnings.catch_warnings(action="error"):
        export_cache(cache, "parquet", path)
    masks = [learned(ids).astype(int).tolist() for ids in cache]
    expected = {"input_ids": ids_of(cache), "assistant_masks": masks}
    assert parquet.read_table(path).to_pydict() == expected
    for format in ("megatron", "nanogpt", "llmc", "datatrove"):
        with pytest.raises(mmbpe.Error, match=r"no loss mask.*--drop-mask"):
            export_cache(cache, format, tmp_path / format)
    assert not list(tmp_path.glob("megatron*"))
    run_cli("export", cache.path, "--format", "megatron", "--drop-mask", "-o", tmp_path / "bare")
    assert (tmp_path / "bare.bin").read_bytes() == cache.tokens[:].tobytes()


def test_datatrove_names_a_tokenizer_that_loads(encode, tokenizer, tmp_path):
    tokenizer.save(tmp_path / "tok")
    cache = encode(texts=["hello"], tokenizer=tmp_path / "tok/tokenizer.json")
    with warnings.catch_warnings(action="error"):
        *_, metadata = export_cache(cache, "datatrove", tmp_path / "out")
    assert metadata.read_text().startswith(f"{tmp_path}/tok|")
    shutil.rmtree(tmp_path / "tok")
    with pytest.warns(mmbpe.DataWarning, match="nanotron cannot load"):
        export_cache(cache, "datatrove", tmp_path / "out")


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("format", ["jsonl", "parquet", "txt"])
def test_a_shard_that_begins_inside_a_file_knows_its_records(encode, tokenizer, tmp_path, format):
    texts = [None if number % 7 == 3 else f"{number} {number**9}" for number in range(900)]
    path = tmp_path / f"a.{format}"
    if format == "parquet":
        parquet.write_table(pa.table({"text": texts}), path, row_group_size=50)
    elif format == "jsonl":
        write_jsonl(path, texts)
    else:
        path.write_text("<|endoftext|>".join(f"{number} {number**9}" for number in range(900)))
    shards = [encode([path], shard=(index, 3), add_eos=False) for index in range(3)]
    for shard in shards:
        expected = [(str(path), int(tokenizer.decode(ids).split()[0])) for ids in shard]
        assert expected and [shard.source(k) for k in range(len(shard))] == expected

    (exported,) = export_cache(shards[2], "mmbpe", tmp_path / "out")
    os.utime(path, (1, 1))
    assert mmbpe.TokenCache.open(exported).source(-1) == expected[-1]
    with pytest.warns(mmbpe.DataWarning, match="another size or time"):
        assert mmbpe.TokenCache.open(shards[2].path).source(0) == (str(path), None)
