"""The tables that loading keeps on disk: they give the same tokenizer, and are never relied on."""

import json
import os
import pickle
import random
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tokenizers
from tokenizers import models, pre_tokenizers, trainers

import mmbpe
from mmbpe import Tokenizer
from mmbpe.runtime.budget import RunOptions
from mmbpe.tokenizer import loading, tables
from mmbpe.tokenizer.loading_budget import LoadingBudget
from mmbpe.tokenizer.tokenizer import as_tokenizer, model_of

RNG = random.Random(3)
WORDS = ["".join(RNG.choices("abcdé文", k=RNG.randint(1, 7))) for _ in range(3000)]
TEXT = " ".join(WORDS[:400]) + " unmerged <s>\0"


@pytest.fixture(autouse=True)
def small_files_too(monkeypatch):
    monkeypatch.setattr(tables, "_LEAST_SOURCE_BYTES", 0)


@pytest.fixture
def parses(monkeypatch):
    """The files that were parsed, and not recalled."""
    paths, parse = [], loading._parse
    monkeypatch.setattr(loading, "_parse", lambda *given: paths.append(given[0]) or parse(*given))
    return paths


def trained(kind):
    if kind == "unigram":
        theirs = tokenizers.Tokenizer(models.Unigram())
        trainer = trainers.UnigramTrainer(
            vocab_size=300, special_tokens=["<unk>", "<s>"], unk_token="<unk>"
        )
    else:
        theirs = tokenizers.Tokenizer(models.BPE(unk_token="<unk>", ignore_merges=True))
        alphabet = pre_tokenizers.ByteLevel.alphabet() * (kind == "byte")
        trainer = trainers.BpeTrainer(
            vocab_size=500, special_tokens=["<unk>", "<s>"], initial_alphabet=alphabet
        )
    is_byte = kind == "byte"
    theirs.pre_tokenizer = pre_tokenizers.ByteLevel() if is_byte else pre_tokenizers.Metaspace()
    theirs.train_from_iterator([" ".join(WORDS)], trainer)
    document = json.loads(theirs.to_str())
    if kind != "unigram":  # after an id that is not in use, a token that no merge makes
        document["model"]["vocab"]["Ġunmerged" if is_byte else "▁unmerged"] = 501
    return document


def written(folder, document, **config):
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(document))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<s>", **config}))
    return folder


@pytest.fixture
def folder(tmp_path):
    return written(tmp_path / "tok", trained("byte"))


def kept():
    return sorted(Path(os.environ["MMBPE_HOME"]).glob("*/*"))


def described(tokenizer, folder):
    names = [tokenizer.id_to_token(id_) for id_ in range(tokenizer.vocab_size)]
    ids = tokenizer.encode(TEXT, allow_special=True)
    tokenizer.save(folder)
    return {
        "ids": ids,
        "text": tokenizer.decode(ids),
        "names": (names, list(tokenizer.get_vocab().items())),
        "facts": (tokenizer.fingerprint, tokenizer.eos_id, tokenizer.token_byte_lengths.tolist()),
        "saved": {path.name: path.read_bytes() for path in folder.iterdir()},
    }


@pytest.mark.filterwarnings("ignore:The tokenizer has no token")
@pytest.mark.parametrize("kind", ["byte", "unicode", "unigram"])
def test_the_tokenizer_is_the_same(kind, tmp_path, parses, monkeypatch):
    folder = written(tmp_path / "tok", trained(kind), chat_template="{{ é }}", model_max_length=9)
    first, second = Tokenizer.load(folder), Tokenizer.load(shutil.copytree(folder, tmp_path / "b"))
    assert len(parses) == 1
    pickled = pickle.dumps(first)
    monkeypatch.setattr(tables, "_MOST_SOURCE_BYTES", 0)
    expected = described(Tokenizer.load(folder), tmp_path / "plain")
    theirs = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert expected["ids"] == theirs.encode(TEXT).ids
    shutil.rmtree(kept()[0].parent)  # while it is mapped
    for number, tokenizer in enumerate([first, second, pickle.loads(pickled)]):
        assert described(tokenizer, tmp_path / str(number)) == expected
    assert pickle.dumps(second) == pickled


def test_encoding_makes_no_string_for_each_token(folder):
    Tokenizer.load(folder)
    tokenizer = Tokenizer.load(folder)
    assert mmbpe.encode(texts=["unmerged"], tokenizer=tokenizer)[0].tolist() == [501, 1]
    assert "ids" not in vars(model_of(tokenizer))
    assert "_strings" not in vars(model_of(tokenizer).names)


def test_a_change_to_any_file_or_option_counts(folder, tmp_path, parses, monkeypatch):
    assert Tokenizer.load(folder).eos_id == 1
    config, before = folder / "tokenizer_config.json", (folder / "tokenizer_config.json").stat()
    config.write_text(config.read_text().replace("eos", "bos"))
    os.utime(config, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert Tokenizer.load(folder).eos_id is None
    (folder / "chat_template.jinja").write_text("new")
    assert model_of(Tokenizer.load(folder)).conventions.chat_template() == "new"
    with pytest.raises(mmbpe.UsageError, match="--pattern does not apply"):
        Tokenizer.load(folder, pattern="o200k")
    parses.clear()
    monkeypatch.setattr(tables, "_code_checksum", lambda: "another mmbpe")
    Tokenizer.load(folder).save(tmp_path / "saved")
    assert len(parses) == 1

    # A pair of files by any names, of which only one is given.
    vocab = shutil.copy(tmp_path / "saved/vocab.json", tmp_path / "own.json")
    merges = (tmp_path / "saved/merges.txt").read_bytes().splitlines(keepends=True)
    fingerprints = set()
    for count in (100, 200):
        (tmp_path / "own.txt").write_bytes(b"".join(merges[:count]))
        fingerprints.add(Tokenizer.load(vocab).fingerprint)
    assert len(fingerprints) == 2


def test_a_file_that_changes_while_it_is_read_gets_no_tables(folder, monkeypatch):
    parse = loading._parse

    def after_an_edit(*given):
        (folder / "tokenizer_config.json").write_text("{}")
        return parse(*given)

    monkeypatch.setattr(loading, "_parse", after_an_edit)
    Tokenizer.load(folder)
    assert not kept()


def test_warnings_and_notes_come_each_time(tmp_path, parses):
    truncation = {"max_length": 5, "strategy": "LongestFirst", "stride": 0}
    document = trained("byte") | {"truncation": truncation}
    for name in "aab":
        folder = written(tmp_path / name, document, tokenizer_class="Qwen2Tokenizer")
        notes = []
        with warnings.catch_warnings(record=True) as given:
            warnings.simplefilter("always")
            as_tokenizer(folder, tell=notes.append)
        (warning,), (note,) = given, notes
        assert str(warning.message).startswith(f"{folder / 'tokenizer.json'} sets truncation")
        assert warning.filename == __file__
        assert "Qwen2Tokenizer gives other ids" in note
    assert [path.parent.name for path in parses] == ["a", "b"]


def test_the_budget_refuses_alike(tmp_path):
    document = trained("byte")
    document["model"]["vocab"] |= {f"x{id_}": id_ for id_ in range(502, 150_000)}
    folder, messages = written(tmp_path / "tok", document), set()
    for _ in range(2):
        with pytest.raises(mmbpe.Error, match="is too small to load") as refusal:
            as_tokenizer(folder, budget=LoadingBudget(RunOptions(memory="50M")))
        messages.add(str(refusal.value))
        as_tokenizer(folder, budget=LoadingBudget(RunOptions(memory="200M")))
    assert len(messages) == len(kept()) == 1


def test_damaged_tables_are_rebuilt(folder, tmp_path):
    Tokenizer.load(written(tmp_path / "other", trained("unicode")))
    others = kept()[0].read_bytes()
    kept()[0].unlink()
    ids = Tokenizer.load(folder).encode(TEXT)
    (path,) = kept()
    sound = path.read_bytes()
    flipped = [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in (0, 39, 50, 9000)]
    for damaged in [b"", sound[:20], sound[:-1], sound + b"\0", others, *flipped]:
        path.unlink()
        path.write_bytes(damaged)
        assert Tokenizer.load(folder).encode(TEXT) == ids
        assert path.read_bytes() == sound


def test_a_home_that_takes_no_files_costs_only_time(folder, tmp_path, monkeypatch):
    ids = Tokenizer.load(folder).encode(TEXT)
    (tmp_path / "file").touch()  # which stops root too
    for home in (tmp_path / "file/home", "s3://bucket/home"):
        monkeypatch.setenv("MMBPE_HOME", str(home))
        assert Tokenizer.load(folder).encode(TEXT) == ids


def test_writers_at_once(folder, parses):
    with ThreadPoolExecutor(6) as pool:
        loaded = list(pool.map(Tokenizer.load, [folder] * 12))
    assert len({tuple(tokenizer.encode(TEXT)) for tokenizer in loaded}) == len(kept()) == 1
    parses.clear()
    Tokenizer.load(folder)
    assert not parses


def test_the_least_recently_used_go(tmp_path, parses, monkeypatch):
    document = trained("byte")
    a, b, c = (written(tmp_path / str(n), document, model_max_length=n) for n in (1, 2, 3))
    Tokenizer.load(a), Tokenizer.load(b)
    monkeypatch.setattr(tables, "_MOST_BYTES_KEPT", sum(path.stat().st_size for path in kept()))
    (foreign := kept()[0].with_name("notes.txt")).write_text("not ours")
    kept()[0].with_name(f".{'0' * 32}.tables.{'0' * 16}.partial").write_text("a killed writer's")
    for path in kept():
        os.utime(path, (1, 1) if path.suffix == ".tables" else (0, 0))
    for folder in (a, c, a, c):
        Tokenizer.load(folder)
    assert [path.parent for path in parses] == [a, b, c]
    assert len(kept()) == 3
    assert foreign.exists()


def test_tables_are_never_input(folder, tmp_path, monkeypatch):
    (data := tmp_path / "data").mkdir()
    (data / "a.txt").write_text("abc")
    monkeypatch.setenv("MMBPE_HOME", str(data))
    assert len(mmbpe.encode(data, folder)) == 1
