"""Each layout, byte for byte."""

import struct

import numpy as np
import pytest
from cache.caches import EOT, documents, expected_ids, flat, padded_tokenizer, write_jsonl
from support import run_cli

import mmbpe
from mmbpe.cache.export import chunks, token_files
from mmbpe.cache.export.token_files import export_cache

TEXTS = ["", *documents(21, 20), "", ""]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch, small_tasks):
    monkeypatch.setattr(chunks, "CHUNK", 7)


@pytest.fixture
def data(tmp_path):
    return [write_jsonl(tmp_path / "a.jsonl", TEXTS)]


@pytest.fixture
def with_vocabulary(encode, tmp_path):
    """A cache of the one document `!`, whose ids are 0 and the last of the vocabulary."""

    def build(size):
        padded_tokenizer(tmp_path / "tokenizer.json", size)
        return encode(texts=["!"], tokenizer=tmp_path / "tokenizer.json")

    return build


def test_megatron(encode, oracle, data, tmp_path):
    ids, count = expected_ids(oracle, TEXTS), len(TEXTS)
    tokens, index = export_cache(encode(data, compress=True), "megatron", tmp_path / "out/v1.0")
    assert (tokens.name, index.name) == ("v1.0.bin", "v1.0.idx")
    assert tokens.read_bytes() == flat(ids).astype("<u2").tobytes()
    assert index.read_bytes() == struct.pack(
        f"<9sQBQQ{count}i{count}q{count + 1}q",
        *(b"MMIDIDX\0\0", 1, 8, count, count + 1),
        *map(len, ids),
        *(2 * len(flat(ids[:number])) for number in range(count)),
        *range(count + 1),
    )


@pytest.mark.parametrize(("size", "code", "layout"), [(65_499, 8, "<2H"), (65_500, 4, "<2i")])
def test_megatron_widens_at_65500(with_vocabulary, tmp_path, size, code, layout):
    tokens, index = export_cache(with_vocabulary(size), "megatron", tmp_path / "out")
    assert (index.read_bytes()[17], tokens.read_bytes()) == (code, struct.pack(layout, 0, size - 1))


def test_datatrove(encode, oracle, data, tmp_path):
    ids, cache = expected_ids(oracle, TEXTS), encode(data)
    with pytest.warns(mmbpe.DataWarning, match="nanotron cannot load"):
        tokens, index, metadata = export_cache(cache, "datatrove", tmp_path / "out")
    assert [path.name for path in (tokens, index)] == ["out.ds", "out.ds.index"]
    assert tokens.read_bytes() == flat(ids).astype("<u2").tobytes()
    assert index.read_bytes() == np.cumsum(list(map(len, ids))).astype("<u8").tobytes()
    count = len(flat(ids))
    assert metadata.read_text() == f"{cache.fingerprint}|2\n{count}\n{count / 1000:.2f} kT"


@pytest.mark.parametrize("add_eos", [False, True])
def test_nanogpt_ends_each_document(encode, oracle, data, tmp_path, add_eos):
    (path,) = export_cache(encode(data, add_eos=add_eos), "nanogpt", tmp_path / "train.bin")
    assert path.read_bytes() == flat(expected_ids(oracle, TEXTS)).astype("<u2").tobytes()


@pytest.mark.parametrize("add_eos", [False, True])
def test_llmc_begins_each_document_and_shards(encode, oracle, data, tmp_path, monkeypatch, add_eos):
    monkeypatch.setattr(token_files, "_LLMC_SHARD_TOKENS", 1000)
    ids = flat([oracle.token_to_id(EOT), *ids] for ids in expected_ids(oracle, TEXTS, end=False))
    paths = export_cache(encode(data, add_eos=add_eos), "llmc", tmp_path / "train.bin")
    assert paths[1].name == "train_000001.bin"
    for path, start in zip(paths, range(0, len(ids), 1000), strict=True):
        shard = ids[start : start + 1000].astype("<u2")
        header = struct.pack("<256i", 20240520, 1, len(shard), *[0] * 253)
        assert path.read_bytes() == header + shard.tobytes()
    with pytest.raises(mmbpe.Error, match=r"train_000000\.bin is from an earlier export"):
        export_cache(encode(texts=["a"]), "llmc", tmp_path / "train.bin")
    assert not (tmp_path / "train.bin").exists()


def test_a_large_vocabulary_is_widened_or_refused(with_vocabulary, tmp_path):
    cache = with_vocabulary(65_537)
    (llmc,) = export_cache(cache, "llmc", tmp_path / "train.bin")
    assert llmc.read_bytes() == struct.pack("<256i2I", 20240801, 7, 2, *[0] * 253, 65_536, 0)
    with pytest.warns(mmbpe.DataWarning, match="nanotron cannot load"):
        tokens, _, metadata = export_cache(cache, "datatrove", tmp_path / "out.ds")
    assert tokens.read_bytes() == struct.pack("<2I", 0, 65_536)
    assert metadata.read_text().endswith("tokenizer.json|4\n2\n2.00 T")
    with pytest.raises(mmbpe.Error, match="65,537"):
        export_cache(cache, "nanogpt", tmp_path / "nano.bin")
    with pytest.raises(mmbpe.UsageError, match="megatron"):
        export_cache(cache, "hf", tmp_path / "out")


def test_output_paths(encode, data, tmp_path):
    def run(format, output, status=0):
        return run_cli("export", cache.path, "--format", format, "-o", output, status=status).stderr

    cache = encode(data)
    assert "tokens.ds.index" in run("datatrove", f"{tmp_path}/new/")
    assert export_cache(cache, "megatron", tmp_path / "new")[0] == tmp_path / "new" / "tokens.bin"
    assert len(list((tmp_path / "new").iterdir())) == 5
    assert "/dev/stdout" in run("nanogpt", "-", status=2)
