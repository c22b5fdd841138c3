"""A cache is found again when content and options are the same, and never otherwise."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest
from cache.caches import documents, expected_ids, files_in, ids_of, segments_in, write_jsonl

import mmbpe
from mmbpe.corpus.corpus import Corpus
from mmbpe.corpus.options import ReadOptions
from mmbpe.corpus.sources import source
from mmbpe.jobs import run
from mmbpe.tokenizer.exporting import export_tokenizer


@pytest.fixture
def data(tmp_path):
    for seed, name in enumerate("ace"):
        write_jsonl(tmp_path / f"data/{name}.jsonl", documents(seed, 20))
    return tmp_path / "data"


def forget(touched):
    for names in touched.values():
        names.clear()


def test_a_hit_reads_no_input_and_starts_no_worker(encode, data, touched, monkeypatch):
    first = encode([data])
    forget(touched)
    monkeypatch.delattr(run, "start_workers")
    assert encode([data], memory="1G", workers=2).path == first.path
    assert touched == {"read": [], "digest": []}


def test_touched_and_moved_inputs_are_only_hashed(encode, data, touched):
    first = encode([data])
    forget(touched)
    (data / "c.jsonl").touch()
    assert encode([data]).path == first.path
    assert touched == {"read": [], "digest": ["c.jsonl"]}
    assert encode([data.rename(data.with_name("moved"))]).path == first.path
    assert not touched["read"]


def test_a_copied_or_saved_tokenizer_finds_the_cache(encode, data, tokenizer, tmp_path):
    tokenizer.save(tmp_path / "saved")
    assert encode([data], tokenizer=tmp_path / "saved").path == encode([data]).path


@pytest.mark.parametrize("name", ["0", "b", "z"])
def test_only_an_added_file_is_encoded(encode, oracle, data, touched, root, name):
    encode([data])
    before = segments_in(root)
    forget(touched)
    write_jsonl(data / f"{name}.jsonl", ["something new"])
    cache = encode([data])
    assert touched == {"read": [f"{name}.jsonl"], "digest": []}
    lines = [line for path in sorted(data.iterdir()) for line in path.read_text().splitlines()]
    assert ids_of(cache) == expected_ids(oracle, [json.loads(line)["text"] for line in lines])
    (new,) = set(segments_in(root)) - set(before)
    assert new.stat().st_size < 100


def test_reordered_files_reuse_their_ids(encode, oracle, data, touched):
    first = encode([data])
    forget(touched)
    cache = encode([data / "e.jsonl", data / "a.jsonl", data / "c.jsonl"])
    assert cache.path != first.path
    assert not touched["read"]
    assert ids_of(cache) == expected_ids(
        oracle, [text for n in (2, 0, 1) for text in documents(n, 20)]
    )


def test_the_same_texts_are_encoded_once(encode, touched):
    first = encode(texts=iter(documents(1)))
    forget(touched)
    assert encode(texts=iter(documents(1))).path == first.path
    assert not touched["read"]
    assert encode(texts=documents(2)).path != first.path


def test_a_byte_changed_at_once_with_the_old_time_makes_a_new_cache(encode, oracle, tmp_path):
    path = tmp_path / "a.txt"
    for letter in "abcde":
        path.write_text(letter)
        os.utime(path, ns=(10**18, 10**18))
        assert ids_of(encode([path])) == expected_ids(oracle, [letter])


def test_a_file_is_read_only_once_its_coarse_timestamp_has_passed(monkeypatch):
    naps, second = [], 10**9
    clock = SimpleNamespace(time_ns=lambda: 1000 * second + second // 2, sleep=naps.append)
    monkeypatch.setattr(source, "time", clock)
    for changed in (990 * second, 1000 * second + 1, 5000 * second, 1000 * second):
        file = source.LocalFile(name="a", location="a", size=1, version=(1, 0, changed, 1))
        file._wait_until_settled()
    assert naps == [pytest.approx(1.5, abs=0.05)]


def test_each_option_makes_a_new_cache(encode, data):
    choices = [
        {},
        {"add_eos": False},
        {"add_bos": True},
        {"eos_token": "<s>"},
        {"allow_special": True},
        {"allow_special": {"<s>"}},
        {"compress": True},
        {"max_docs": 5},
        {"max_doc_chars": 5},
        {"sample": 0.5},
        {"sample": 0.5, "seed": 1},
        {"shard": "0/2"},
    ]
    assert len({encode([data], **options).path for options in choices}) == len(choices)


@pytest.mark.parametrize(
    "change",
    [
        lambda file: file["model"]["merges"].pop(),
        lambda file: file["pre_tokenizer"].update(use_regex=False),
        lambda file: file["added_tokens"].append(
            {**file["added_tokens"][0], "id": 500, "content": "<new>"}
        ),
    ],
)
def test_a_changed_tokenizer_makes_a_new_cache(encode, data, tokenizer_file, tmp_path, change):
    file = json.loads(tokenizer_file.read_text(encoding="utf-8"))
    change(file)
    (tmp_path / "tokenizer.json").write_text(json.dumps(file))
    assert encode([data], tokenizer=tmp_path / "tokenizer.json").path != encode([data]).path


def test_a_file_that_changes_while_it_is_read_is_refused(encode, oracle, tmp_path, monkeypatch):
    path, read = tmp_path / "a.txt", source.LocalFile.read_small
    path.write_text("old")

    def change_then_read(*arguments):
        path.write_text("new")
        return read(*arguments)

    with monkeypatch.context() as patch, pytest.raises(mmbpe.Error, match="changed while"):
        patch.setattr(source.LocalFile, "read_small", change_then_read)
        encode([path])
    path.write_text("old")
    assert ids_of(encode([path])) == expected_ids(oracle, ["old"])


def test_losing_the_index_loses_no_cache(encode, data, touched, root):
    first = encode([data])
    forget(touched)
    for folder in [*root.glob("shared/*/journal"), *root.glob("shared/*/memos")]:
        shutil.rmtree(folder)
    assert encode([data]).path == first.path
    assert not touched["read"]


def test_a_cache_folder_among_the_inputs_is_not_read(encode, data):
    first = encode([data], cache_dir=data / "caches")
    assert encode([data], cache_dir=data / "caches").path == first.path


def test_a_read_only_folder_still_gives_hits(encode, data, root, monkeypatch):
    first = encode([data])
    before = files_in(root)
    monkeypatch.setattr(os, "access", lambda *_: False)  # permissions do not bind root
    assert encode([data]).path == first.path
    assert encode([shutil.copytree(data, data.with_name("copy"))]).path == first.path
    with pytest.raises(mmbpe.Error, match="cannot be written"):
        encode(texts=["new"])
    assert files_in(root) == before


def test_what_mmbpe_wrote_is_no_corpus(encode, tokenizer, tmp_path, caplog):
    work = tmp_path / "work"
    work.mkdir()
    (work / "a.txt").write_text("some text")
    mmbpe.ingest(work, work / "store", workers=1)
    tokenizer.save(work / "tok")
    export_tokenizer(tokenizer, "gpt2", work / "gpt2", inexact=True)
    (work / "tok" / "notes.txt").write_text("notes")
    encode(work, cache_dir=work / "caches")

    def found(name):
        return [os.path.basename(file.name) for file in Corpus(name, None, ReadOptions()).sources]

    for pattern in ["", "*", "**", "**/*", "**/*.*"]:
        assert found(work / pattern) == ["a.txt", "notes.txt"]
    assert found(work / "tok") == found(work / "tok" / "*") == ["notes.txt"]
    assert found(work / "store") == []
    assert found(work / "tok" / "vocab.json") == ["vocab.json"]
    with caplog.at_level("INFO"):
        encode(work)
    assert "of a store, a cache or a tokenizer" in caplog.text
    with pytest.raises(mmbpe.Error, match="never read as input"):
        encode(work, cache_dir=work)


def test_the_home_folder_is_expanded(encode, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("some text")
    cache = encode("~/a.txt", cache_dir="~/mine")
    assert cache.path.parent == tmp_path / "mine"
    assert mmbpe.TokenCache.open(f"~/mine/{cache.path.name}").path == cache.path
