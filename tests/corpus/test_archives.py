"""An archive gives the documents of the folder that it would unpack to."""

import gzip
import io
import lzma
import random
import tarfile
import zipfile

import pytest
from corpus_support import (
    COMPRESSORS,
    FORMS,
    as_jsonl,
    as_tar,
    as_zip,
    pieces,
    read,
    saved,
    shrink,
    write_form,
)

import mmbpe
from mmbpe.corpus.sources import decoding
from mmbpe.corpus.sources import tar as tar_members
from mmbpe.errors import DataWarning, Error

DOCUMENTS = [f"document {number} of many words" * (1 + number % 4) for number in range(25)]
SIDE_FILES = {"README.md": b"no", ".git/config": b"no", "__MACOSX/._a.txt": b"no", "a.png": b"no"}


PACKERS = {
    "a.tar": as_tar,
    "gnu.tgz": lambda files: gzip.compress(as_tar(files, format=tarfile.GNU_FORMAT)),
    "a.tar.zst": lambda files: COMPRESSORS[".zst"](as_tar(files)),
    "subset00_data.xz": lambda files: lzma.compress(as_tar(files), preset=0),
    "nameless": as_tar,
    "nested.tar": lambda files: as_tar({"in/part_data.xz": lzma.compress(as_tar(files), preset=0)}),
    "a.zip": as_zip,
    "stored.ZIP": lambda files: as_zip(files, zipfile.ZIP_STORED),
    "bzip2.zip": lambda files: as_zip(files, zipfile.ZIP_BZIP2),
    "lzma.zip": lambda files: as_zip(files, zipfile.ZIP_LZMA),
    "nested.zip": lambda files: as_zip({"a.tar.gz": gzip.compress(as_tar(files))}),
}


@pytest.fixture(scope="module")
def every_form(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forms")
    paths = {name: write_form(folder, name, DOCUMENTS) for name in sorted(FORMS)}
    return {f"{'long é' * 30}/{name}": path.read_bytes() for name, path in paths.items()}


@pytest.mark.filterwarnings("ignore:The files disagree")
@pytest.mark.parametrize("name", PACKERS)
def test_members_of_every_format(tmp_path, monkeypatch, every_form, name):
    path = saved(tmp_path / name, PACKERS[name](SIDE_FILES | every_form | {"z/empty.txt": b""}))
    assert read(path) == DOCUMENTS * len(FORMS)
    shrink(monkeypatch, block=1024, piece=900)
    monkeypatch.setattr(tar_members, "BLOCK_BYTES", 1024)
    assert read(tmp_path) == DOCUMENTS * len(FORMS)


@pytest.mark.parametrize("name", PACKERS)
def test_options_reach_the_members(tmp_path, name):
    rows = as_jsonl({"text": "no", "body": text} for text in DOCUMENTS)
    path = saved(tmp_path / name, PACKERS[name]({"a.jsonl": rows, "b.txt": b"one\ntwo"}))
    whole = [*DOCUMENTS, "one", "two"]
    options = {"column": "body", "lines": True}
    assert read(path, **options) == read(tmp_path, **options) == whole
    assert read(path, max_docs=7, **options) == whole[:7]
    assert [text for i in range(3) for text in read(path, shard=(i, 3), **options)] == whole
    if name != "nameless":
        saved(path, PACKERS[name]({"a.dat": b'"one"\n"two"'}))
        assert read(path, format="jsonl") == ["one", "two"]


def test_a_plain_tar_is_shared_among_workers(tmp_path, monkeypatch):
    shrink(monkeypatch, piece=3000)
    files = {f"{number}.txt": text.encode() for number, text in enumerate(DOCUMENTS)}
    path = saved(tmp_path / "a.tar", as_tar(files) * 2)  # as `cat` joins them
    assert len(pieces(path)) > 10
    assert read(path) == DOCUMENTS * 2


def test_a_compressed_tar_is_inflated_once(tmp_path, monkeypatch):
    rng, inflated, inflate = random.Random(0), [], decoding.inflate
    files = {f"{n}.jsonl": as_jsonl([{"text": rng.randbytes(9999).hex()}] * 60) for n in range(6)}

    def counting(*arguments):
        for block in inflate(*arguments):
            inflated.append(len(block))
            yield block

    monkeypatch.setattr(decoding, "inflate", counting)
    monkeypatch.setattr(tar_members, "KEPT_BYTES", 1 << 20)
    assert len(read(saved(tmp_path / "a.tgz", gzip.compress(tar := as_tar(files), 1)))) == 360
    assert sum(inflated) == len(tar)


def test_a_tar_from_a_pipe(monkeypatch):
    data = gzip.compress(as_tar({"a.txt": b"one", "b.jsonl": b'{"text": "two"}\n{broken'}))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    with pytest.warns(DataWarning, match="standard input/b.jsonl, line 2"):
        assert read("-") == ["one", "two"]


def test_a_zip_is_sorted_and_follows_a_dataset_s_conventions(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 2)
    state = b'{"_data_files": [{"filename": "new.txt"}]}'
    files = {"z.txt": b"zzz", "d/old.txt": b"old", "d/new.txt": b"new", "d/state.json": state}
    path = saved(tmp_path / "a.zip", b"a program that unpacks it" + as_zip(files))
    assert read([path, tmp_path]) == ["new", "zzz"]


def test_a_backslash_may_be_half_of_a_character(tmp_path):
    data = as_zip({"AAAA.txt": b"one", "d\\b.txt": b"two", "d\\.hidden": b"no"})
    path = saved(tmp_path / "a.zip", data.replace(b"AAAA", "性能".encode("cp932")))
    assert sorted(read(path)) == ["one", "two"]


TWO = {"a.txt": b"word " * 300, "b.txt": b"other " * 300}


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("cut in a member.tar", as_tar(TWO)[:3000]),
        ("cut between members.tar", as_tar(TWO)[:2048]),
        ("cut in a header.tar", as_tar(TWO)[:2100]),
        ("bad header.tar", flipped(as_tar(TWO), 2050)),
        ("no tar.tar", b"just text" * 100),
        ("bad checksum.tgz", flipped(gzip.compress(as_tar(TWO)), -6)),
        ("cut.zip", as_zip(TWO)[:-30]),
        ("bad byte.zip", flipped(as_zip(TWO, zipfile.ZIP_STORED), 100)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_an_error(tmp_path, name, data):
    with pytest.raises(Error, match=f"{name}.* is truncated or corrupt"):
        read(saved(tmp_path / name, data))


def test_what_is_refused(tmp_path):
    deep = as_tar({"b.tar": as_tar({"c.tar": as_tar(TWO)})})
    with pytest.raises(Error, match=r"a\.tar/b\.tar/c\.tar is a tar inside two others"):
        read(saved(tmp_path / "a.tar", deep))
    encrypted = flipped(data := as_zip(TWO), data.index(b"PK\1\2") + 8)
    with pytest.raises(Error, match=r"a\.zip/a\.txt is encrypted"):
        read(saved(tmp_path / "a.zip", encrypted))
    with pytest.raises(Error, match=r"b\.tar/a\.jsonl has no usable record"):
        read(saved(tmp_path / "b.tar", as_tar({"a.jsonl": b"{broken", **TWO})))
    with pytest.warns(DataWarning, match=r"c\.tar/a\.zip"):
        assert len(read(saved(tmp_path / "c.tar", as_tar({"a.zip": as_zip(TWO), **TWO})))) == 2


@pytest.mark.parametrize("name", ["a.tar", "subset00_data.xz", "a.zip"])
def test_jobs_resume_and_know_where_a_document_is_from(tmp_path, small_tasks, name):
    files = {f"{number:02}.txt": text.encode() for number, text in enumerate(DOCUMENTS)}
    path = saved(tmp_path / "in" / name, PACKERS[name](files))
    broken = saved(tmp_path / "in" / "z.jsonl", "{broken")
    with pytest.raises(Error, match="no usable record"):
        mmbpe.ingest(path.parent, tmp_path / "store")
    broken.unlink()
    mmbpe.ingest(path.parent, tmp_path / "store")
    moved = path.parent.rename(tmp_path / "moved")
    store = mmbpe.ingest(moved, tmp_path / "store")
    expected = mmbpe.ingest(texts=DOCUMENTS, output=tmp_path / "expected")
    assert store.most_common(99) == expected.most_common(99)
    tokenizer = mmbpe.train(store, vocab_size=270)
    cache = mmbpe.encode(moved, tokenizer, add_eos=False)
    assert [tokenizer.decode(ids) for ids in cache] == DOCUMENTS
    where = (f"{moved / name}/17.txt", 0) if name == "a.zip" else (str(moved / name), 17)
    assert cache.source(17) == where
