"""Token files of other tools, from writers that share no code with the readers."""

import functools
import os
import shutil
import struct
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cache.caches import EOT, documents, expected_ids, flat, ids_of, padded_tokenizer
from support import peak_memory, real_texts, run_cli

import mmbpe
from mmbpe.cache.export import chunks, token_files
from mmbpe.cache.export.token_files import export_cache
from mmbpe.cache.imports.copying import TokenPiece
from mmbpe.cache.info import describe_cache, take_inventory, verify_cache
from mmbpe.cache.prune import prune
from mmbpe.cache.view import refuse_unlike

pytestmark = pytest.mark.filterwarnings("error::mmbpe.DataWarning", "ignore:.*nanotron")

TEXTS = ["", *documents(21, 20), "", ""]
FORMATS = ["megatron", "datatrove", "nanogpt", "llmc", "parquet"]
CODES = ["", "u1", "i1", "i2", "i4", "i8", "f8", "f4", "u2"]
END, START = 0, 1  # the ids of the tokenizer's special tokens
DOCUMENTS = [[5, 6, 7, END], [8, END], [END], [9, 10, 11, 12, END]]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch, tmp_path, quick_recovery):
    monkeypatch.setattr(chunks, "CHUNK", 97)
    monkeypatch.setattr("mmbpe.corpus.formats.format.PIECE_BYTES", 256)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def bring(tokenizer, root):
    return functools.partial(mmbpe.import_tokens, tokenizer=tokenizer, cache_dir=root, workers=1)


def megatron(prefix, documents, dtype="u2", modes=b""):
    """Each document is a list of sequences."""
    sequences = [sequence for document in documents for sequence in document]
    count, lengths = len(sequences), [*map(len, sequences)]
    flat(sequences).astype(dtype).tofile(f"{prefix}.bin")
    places = [0, *accumulate(length * int(dtype[1]) for length in lengths)][:-1]
    with open(f"{prefix}.idx", "wb") as file:
        file.write(b"MMIDIDX\0\0" + struct.pack("<QB", 1, CODES.index(dtype)))
        file.write(
            struct.pack(f"<QQ{count}i{count}q", count, len(documents) + 1, *lengths, *places)
        )
        file.write(np.cumsum([0, *map(len, documents)], dtype="<i8").tobytes() + modes)


def datatrove(name, documents, dtype="u2", loss=None, tokenizer=None):
    flat(documents).astype(dtype).tofile(name)
    np.cumsum([*map(len, documents)], dtype="<u8").tofile(f"{name}.index")
    if loss:
        flat(loss).astype(bool).tofile(f"{name}.loss")
    if tokenizer:
        with open(f"{name}.metadata", "w") as file:
            file.write(f"{tokenizer}|{dtype[1]}\n{len(flat(documents))}\n1.00 T")


def bare(name, ids, dtype="u2"):
    np.array(ids, dtype).tofile(name)


def llmc(name, ids, magic=20240520, version=1, dtype="u2"):
    with open(name, "wb") as file:
        file.write(np.array([magic, version, len(ids)] + [0] * 253, "<i4").tobytes())
        file.write(np.array(ids, dtype).tobytes())


def parquet(name, **columns):
    pq.write_table(pa.table(columns), name, row_group_size=2)


def masks_of(cache):
    return [cache.loss_mask(number).astype(int).tolist() for number in range(len(cache))]


@pytest.mark.parametrize("has_start", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_an_export_comes_back_as_it_was(encode, bring, oracle, monkeypatch, format, has_start):
    monkeypatch.setattr(token_files, "_LLMC_SHARD_TOKENS", 1000)
    cache = encode(texts=TEXTS, add_bos=has_start)
    export_cache(cache, format, f"out/tokens.{'parquet' if format == 'parquet' else 'bin'}")
    again = bring("out")
    assert ids_of(again) == [[START] * has_start + ids for ids in expected_ids(oracle, TEXTS)]
    facts, original = describe_cache(again.path), describe_cache(cache.path)
    for name in ("add_bos", "add_eos", "bos_id", "eos_id", "fingerprint", "bytes", "loss_mask"):
        assert facts[name] == original[name]
    refuse_unlike([cache, again])
    assert (facts["reading"]["format"], verify_cache(again.path)) == (format, [])


@pytest.mark.parametrize("dtype", CODES[1:])
def test_megatron_has_documents_of_several_sequences(bring, dtype):
    documents = [[[5, 6], [], [7, END]], [], [[8] * 300] * 3 + [[END]], [[9, END]], []]
    megatron("a.v1", documents, dtype, modes=bytes(8) * (dtype == "i4"))
    cache = bring("a.v1")
    assert ids_of(cache) == [flat(document).tolist() for document in documents]
    assert cache.source(3) == ("a.v1.bin", 3)
    assert bring(["a.v1.idx", "a.v1.bin", "a.*"]).path == cache.path


def test_datatrove_keeps_its_loss_mask_beside_files_without_one(bring):
    loss = [[0, 0, 1, 1], [1, 1], [1], [0, 1, 1, 1, 1]]
    datatrove("a.ds", DOCUMENTS, loss=loss)
    datatrove("b.ds", [[4, 4]], "u4", tokenizer="Unknown Tokenizer|4")
    bare("c.ds", [3, END, END])
    shutil.copy("b.ds.metadata", "merged.ds.metadata")
    cache = bring(sorted(os.listdir()))
    assert ids_of(cache) == [*DOCUMENTS, [4, 4], [3, END], [END]]
    assert masks_of(cache) == [*loss, [1, 1], [1, 1], [1]]
    assert describe_cache(cache.path)["loss_mask"]
    assert not describe_cache(bring(".", drop_mask=True).path)["loss_mask"]
    datatrove("a.ds", DOCUMENTS, loss=[[0] * 12])  # only a sidecar's content changes
    assert not bring(".").loss_mask(1).any()


def test_llmc_documents_run_on_only_into_the_next_shard(bring):
    llmc("web_val_0.bin", [END, 3, 4])
    llmc("web_train_8.bin", [5, END, 6])
    llmc("web_train_9.bin", [7])
    llmc("web_train_10.bin", [8, END, 9])
    llmc("web_train_11.bin", [END, 10], 20240801, 7, "u4")
    llmc("web_train_13.bin", [11, END, 12])
    cache = bring(".")
    assert ids_of(cache) == [[*ids, END] for ids in ([5], [6, 7, 8], [9], [10], [11], [12])]
    assert cache.source(2) == ("./web_train_10.bin", 1)
    assert ids_of(bring("*.bin", split="val")) == [[3, 4, END]]
    assert len(bring(".", split="all")) == 7
    with pytest.raises(mmbpe.UsageError, match="--split train"):
        bring(sorted(os.listdir())[1:])


def test_texts_beside_token_files_do_not_choose_among_them(bring, tmp_path):
    megatron("web_text_document", SEQUENCES)
    for name in ("train.jsonl", "test.jsonl", "prepare.py", "meta.pkl"):
        (tmp_path / name).write_text("{}")
    assert ids_of(bring(".")) == DOCUMENTS
    with pytest.raises(mmbpe.Error, match="no split val"):
        bring(".", split="val")


def test_llmc_with_a_start_token_has_no_end_token(bring):
    llmc("a.bin", [4, START, 5, 6, START, 7, START, 8])
    cache = bring("a.bin")
    assert ids_of(cache) == [[4], [START, 5, 6], [START, 7], [START, 8]]
    facts = describe_cache(cache.path)
    assert (facts["add_bos"], facts["add_eos"]) == (True, False)


def test_nanogpt_takes_the_width_that_the_vocabulary_needs(bring):
    padded_tokenizer("large.json", 70_000)
    bare("a.bin", [5, 66_000, 69_999, 7, 69_999], "u4")
    assert ids_of(bring("a.bin", tokenizer="large.json")) == [[5, 66_000, 69_999], [7, 69_999]]
    bare("b.bin", [5, 6, END, 7])
    with pytest.raises(mmbpe.Error, match="not uint32"):
        bring("b.bin", tokenizer="large.json")
    with pytest.warns(mmbpe.DataWarning, match="cut short"):
        assert ids_of(bring("b.bin", format="nanogpt")) == [[5, 6, END], [7]]


def test_parquet_of_datasets_loses_its_padding_and_keeps_its_masks(bring):
    import datasets

    rows = {
        "input_ids": [[5, 6, END, 9999], [9999, 9999, 7, END], [8, 9, 10, END]],
        "attention_mask": [[1, 1, 1, 0], [0, 0, 1, 1], [1, 1, 1, 1]],
        "labels": [[-100, 6, END, -100], [-100, -100, 7, END], [8, 9, 10, END]],
        "completion_mask": [[True] * 4, [True] * 4, [False, False, True, True]],
    }
    dataset = datasets.Dataset.from_dict(rows)
    dataset.cast_column("input_ids", datasets.List(datasets.Value("int32"), 4)).to_parquet("a.pq")
    cache = bring(".")
    assert ids_of(cache) == [[5, 6, END], [7, END], [8, 9, 10, END]]
    assert masks_of(cache) == [[0, 1, 1], [1, 1], [0, 0, 1, 1]]
    export_cache(cache, "parquet", "out/b.parquet")
    assert masks_of(bring("out")) == masks_of(cache)


def cut(name, count):
    os.truncate(name, os.path.getsize(name) - count)


def patch(name, at, data):
    with open(name, "r+b") as file:
        file.seek(at)
        file.write(data)


SEQUENCES = [[ids] for ids in DOCUMENTS]
GOOD = {
    "a.bin": lambda: megatron("a", SEQUENCES),
    "a.ds": lambda: datatrove("a.ds", DOCUMENTS, loss=DOCUMENTS),
    "l.bin": lambda: llmc("l.bin", flat(DOCUMENTS)),
    "n.bin": lambda: bare("n.bin", flat(DOCUMENTS)),
    "a.parquet": lambda: parquet("a.parquet", input_ids=DOCUMENTS),
}
ROWS = functools.partial(parquet, "a.parquet", input_ids=[[5, END]] * 3)
FAULTS = [
    ("a.bin", lambda: cut("a.bin", 2), r"a\.bin is truncated.*22 bytes.*24 by a\.idx"),
    ("a.bin", lambda: cut("a.idx", 8), r"a\.idx is truncated.*114 bytes.*122"),
    ("a.bin", lambda: cut("a.idx", 100), "inside its header"),
    ("a.bin", lambda: patch("a.idx", 0, b"TNTIDX\0\0"), "legacy index"),
    ("a.bin", lambda: patch("a.idx", 0, b"\x1f\x8b\x08"), "looks like gzip. Unpack it"),
    ("a.bin", lambda: patch("a.idx", 17, b"\x09"), "dtype code 9"),
    ("a.bin", lambda: patch("a.idx", 38, b"\x03"), "sequence 1 does not end"),
    ("a.bin", lambda: patch("a.idx", 98, b"\x07"), "document 2 is out of order"),
    ("a.bin", lambda: patch("a.idx", 122, b"\0\0\1\0"), "multimodal: sequence 2"),
    ("a.bin", lambda: patch("a.bin", 8, b"\xf4\1"), "id 500 at token 4"),
    ("a.bin", lambda: megatron("a", [[[1.5]], [[-1]]], "i4"), "id -1 at token 1"),
    ("a.bin", lambda: megatron("a", [[[5, 77]]] * 3), "end with id 77.*another tokenizer"),
    ("a.bin", lambda: megatron("a", [[[5, START]]] * 3), "--eos-token '<s>'"),
    ("a.ds", lambda: cut("a.ds", 2), r"a\.ds is truncated"),
    ("a.ds", lambda: cut("a.ds.index", 8), r"by a\.ds\.index"),
    ("a.ds", lambda: patch("a.ds.index", 8, b"\2"), "document 1 is out of order"),
    ("a.ds", lambda: cut("a.ds.loss", 1), "11 bytes for 12 tokens"),
    ("a.ds", lambda: datatrove("a.ds", DOCUMENTS, "u4"), "--dtype uint32"),
    ("l.bin", lambda: cut("l.bin", 2), r"l\.bin is truncated.*by its header"),
    ("l.bin", lambda: llmc("l.bin", [END], version=2), "version 2"),
    ("l.bin", lambda: llmc("l.bin", [END], magic=20240522), "test questions"),
    ("l.bin", lambda: llmc("l.bin", [77, 5, 77, 6]), "no end token"),
    ("n.bin", lambda: cut("n.bin", 1), "end inside a uint16"),
    ("n.bin", lambda: cut("n.bin", 2), "cut short.*--format nanogpt"),
    ("n.bin", lambda: bare("n.bin", flat(DOCUMENTS), "u4"), "--dtype uint32"),
    ("n.bin", lambda: shutil.copy(__file__, "n.bin"), r"n\.bin"),
    ("a.parquet", lambda: cut("a.parquet", 9), r"a\.parquet is truncated"),
    ("a.parquet", lambda: parquet("a.parquet", text=["a"]), "columns are text.*--column"),
    ("a.parquet", lambda: ROWS(input_ids=[[5], [6], None]), "row 3: input_ids is null"),
    ("a.parquet", lambda: ROWS(input_ids=[[5], [6], [7, 500]]), "token 1 of row 3"),
    ("a.parquet", lambda: ROWS(labels=[[5, END], [5], [5]]), "row 2: labels is not as long"),
    ("a.parquet", lambda: ROWS(labels=[[END, -100]] * 3), "row 1: labels has 0.*--drop-mask"),
    ("a.parquet", lambda: ROWS(train_mask=[[0, 1]] * 3), "train_mask.*--mask-column"),
]


@pytest.mark.parametrize(("name", "spoil", "message"), FAULTS, ids=[each[2] for each in FAULTS])
def test_a_faulty_file_is_named(bring, root, name, spoil, message):
    GOOD[name]()
    spoil()
    with pytest.raises(mmbpe.Error, match=message):
        bring(name)
    assert not take_inventory(root)


def test_the_options_settle_the_stops(bring):
    megatron("a", [[[5, START]]] * 3)
    assert bring("a", eos_token="<s>").eos_id == START
    assert not describe_cache(bring("a", check=False).path)["add_eos"]
    bare("n.bin", flat(DOCUMENTS), "u4")
    assert ids_of(bring("n.bin", dtype="uint32")) == DOCUMENTS
    parquet("a.parquet", ids_=[[5, END]], train_mask=[[0, 1]])
    assert masks_of(bring("a.parquet", column="ids_", mask_column="train_mask")) == [[0, 1]]
    with pytest.raises(mmbpe.UsageError, match="--column is for parquet"):
        bring("n.bin", column="ids")


def test_ids_that_the_tokenizer_would_not_write(bring, oracle, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK", 4096)
    monkeypatch.setattr("mmbpe.corpus.formats.format.PIECE_BYTES", 4096)
    text = real_texts(1)[0][:1000]
    datatrove("right.ds", expected_ids(oracle, [text]), tokenizer="renamed")
    assert len(bring("right.ds")) == 1
    by_letters = [[*flat(expected_ids(oracle, text, end=False)), oracle.token_to_id(EOT)]]
    datatrove("a.ds", by_letters)
    for _ in ("built", "found"):
        with pytest.warns(mmbpe.DataWarning, match="would give other ids"):
            bring("a.ds")
    datatrove("a.ds", by_letters, tokenizer="letters")
    with pytest.raises(mmbpe.Error, match="names the tokenizer letters"):
        bring("a.ds")


def test_it_resumes_and_is_found_by_content_and_pruned(bring, root, monkeypatch, small_tasks):
    documents = [[*range(2, 400), END]] * 60
    megatron("a", [[ids] for ids in documents])
    read, starts, stops_at = TokenPiece.read, [], [3]

    def watched(piece, take):
        if len(starts) in stops_at:
            raise KeyboardInterrupt
        starts.append(piece.start)
        return read(piece, take)

    monkeypatch.setattr(TokenPiece, "read", watched)
    with pytest.raises(KeyboardInterrupt):
        bring("a", check=False)
    stops_at.clear()
    cache = bring("a", check=False)
    assert ids_of(cache) == documents
    assert bring("a", check=False).path == cache.path
    assert starts == [*range(0, 60 * 399 * 2, 8192)]
    for suffix in (".bin", ".idx"):
        os.rename(f"a{suffix}", f"b{suffix}")
    assert bring("b", check=False).path == cache.path
    assert [entry.path for entry in prune(root, max_size=0).entries] == [cache.path]


def test_workers_share_a_document_that_is_larger_than_the_budget(tokenizer_file, root):
    with open("a.bin", "wb") as file:
        for _ in range(100):
            file.write(np.full(1 << 20, 5, "u2").tobytes())
        file.write(np.array([END, 6, END], "u2").tobytes())
    command = ("import", "a.bin", "-t", tokenizer_file, "--cache-dir", root, "--workers", 2)
    assert peak_memory(*command, "--memory", "192M") < 192 << 20
    cache = mmbpe.TokenCache.open(run_cli(*command).stdout.strip())
    assert (len(cache.tokens), cache[1].tolist()) == ((100 << 20) + 3, [6, END])
