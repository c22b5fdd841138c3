"""Every kind of output: beside rival writers, after a kill or a power cut, and under odd names."""

import os
import pty
import signal
import subprocess
from pathlib import Path

import pytest
from faults import forked, status_of
from support import MMBPE, real_texts, run_cli

import mmbpe
from mmbpe.cache.export import token_files
from mmbpe.store.contents import Contents
from mmbpe.store.store import export_store
from mmbpe.tokenizer.exporting import export_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::mmbpe.DataWarning")

FORMATS = ["hf", "gpt2", "tiktoken", "json", "tsv", *token_files.CACHE_FORMATS]
ESCAPE, SHOWN = "\x1b[2J\x9b", r"\x1b[2J\x9b"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Two different sets of a store, a tokenizer and a cache of three llm.c shards."""
    sets = []
    for text in real_texts(9)[-2:]:
        folder = tmp_path_factory.mktemp("made")
        store = mmbpe.ingest(texts=[text], output=folder / "store", pattern="gpt2", workers=1)
        tokenizer = mmbpe.train(store, vocab_size=300, output=folder / "tok", workers=1)
        cache = mmbpe.encode(texts=[text], tokenizer=tokenizer, cache_dir=folder, workers=1)
        sets.append((store, tokenizer, cache))
    return sets


@pytest.fixture
def export(made, monkeypatch):
    def export(format, which, folder):
        store, tokenizer, cache = made[which]
        monkeypatch.setattr(token_files, "_LLMC_SHARD_TOKENS", len(cache.tokens) // 3 + 1)
        if format in token_files.CACHE_FORMATS:
            token_files.export_cache(cache, format, folder / "out")
        elif format in ("json", "tsv"):
            export_store(Contents.of(store.path), format, folder / "out", inexact=True)
        else:
            export_tokenizer(tokenizer, format, folder / "out")

    return export


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.mark.parametrize("format", FORMATS)
def test_rivals_all_succeed_and_leave_the_whole_output_of_one(format, export, tmp_path):
    def rival(which):
        for _ in range(3):
            export(format, which, tmp_path / "shared")

    for which in (0, 1):
        export(format, which, tmp_path / str(which))
    rivals = [forked(rival, which) for which in (0, 1, 0, 1)]
    assert [status_of(child) for child in rivals] == [0] * 4
    assert contents(tmp_path / "shared") in [contents(tmp_path / name) for name in "01"]


def test_ranks_that_save_one_tokenizer_can_each_load_it(made, tmp_path):
    def rank():
        for _ in range(10):
            made[0][1].save(tmp_path)
            assert mmbpe.Tokenizer.load(tmp_path).fingerprint == made[0][1].fingerprint

    assert [status_of(child) for child in [forked(rank) for _ in range(3)]] == [0] * 3


def killed_before_a_rename(job, *arguments):
    def run():
        Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        job(*arguments)

    assert status_of(forked(run)) == -signal.SIGKILL


@pytest.mark.parametrize("format", FORMATS)
def test_what_killed_writers_leave_goes_with_the_next_one(format, export, tmp_path):
    for _ in range(2):
        killed_before_a_rename(export, format, 0, tmp_path / "killed")
    assert contents(tmp_path / "killed")
    for name in ("killed", "clean"):
        export(format, 1, tmp_path / name)
    assert contents(tmp_path / "killed") == contents(tmp_path / "clean")


def test_a_killed_first_manifest_does_not_make_a_store_foreign(tmp_path):
    def ingest():
        return mmbpe.ingest(texts=["a b"], output=tmp_path, workers=1)

    killed_before_a_rename(ingest)
    assert list(tmp_path.glob(".*"))
    assert ingest().words == 2
    assert not list(tmp_path.glob(".*"))


@pytest.fixture
def unsynced(monkeypatch, tmp_path):  # after pytest has made its folder
    """The names made since their folder was last synced. A file must be synced before a rename."""
    names, synced = set(), set()
    fsync, replace, mkdir = os.fsync, Path.replace, Path.mkdir

    def syncing(descriptor):
        fsync(descriptor)
        status = os.fstat(descriptor)
        synced.add((status.st_ino, status.st_size))
        folders = {name.parent for name in names if name.parent.exists()}
        for folder in (folder for folder in folders if os.path.samestat(folder.stat(), status)):
            names.difference_update([name for name in names if name.parent == folder])

    def replacing(draft, target):
        if "scratch" not in draft.parts:
            synced.remove((draft.stat().st_ino, draft.stat().st_size))
            names.add(target)
        return replace(draft, target)

    def making(folder, *arguments, **options):
        if not folder.exists() and "scratch" not in folder.parts:
            names.add(folder)
        mkdir(folder, *arguments, **options)

    monkeypatch.setattr(os, "fsync", syncing)
    monkeypatch.setattr(Path, "replace", replacing)
    monkeypatch.setattr(Path, "mkdir", making)
    return names


@pytest.mark.parametrize("format", FORMATS)
def test_a_finished_export_is_on_the_disk(format, export, unsynced, tmp_path):
    for which in (0, 1):
        export(format, which, tmp_path / "new" / "folders")
        assert contents(tmp_path) and not unsynced


def test_each_checkpoint_and_what_training_saves_is_on_the_disk(
    made, unsynced, monkeypatch, tmp_path
):
    write, checkpoints = mmbpe.runtime.integrity.StoredFormat.write, []

    def writing(format, path, fields):
        write(format, path, fields)
        checkpoints.append(set(unsynced))

    monkeypatch.setattr(mmbpe.runtime.integrity.StoredFormat, "write", writing)
    places = {"output": "new/tok", "work_dir": "other/work", "report": "report.json"}
    places = {option: tmp_path / path for option, path in places.items()}
    mmbpe.train(made[0][0], vocab_size=300, workers=1, **places)
    assert checkpoints and not any(checkpoints) and not unsynced


def on_a_terminal(*arguments):
    """All that a command writes, since click drops some escapes from a pipe by itself."""
    screen, terminal = pty.openpty()
    subprocess.run([*MMBPE, *map(str, arguments)], stdout=terminal, stderr=terminal, timeout=60)
    os.write(terminal, b"<end>")
    shown = b""
    while not shown.endswith(b"<end>"):
        shown += os.read(screen, 1 << 16)
    os.close(terminal)
    os.close(screen)
    return shown.decode()


@pytest.mark.parametrize("call", [["info", "a", ESCAPE], [f"--{ESCAPE}"], ["info", ESCAPE]])
def test_an_error_shows_an_escape_sequence_as_text(call):
    shown = on_a_terminal(*call)
    assert SHOWN in shown and "\x1b" not in shown


def test_so_do_the_errors_and_warnings_of_the_library(tmp_path):
    with pytest.raises(mmbpe.Error) as error:
        mmbpe.Tokenizer.load(tmp_path / ESCAPE)
    with pytest.warns(mmbpe.DataWarning) as warnings:
        mmbpe.errors.warn(ESCAPE)
    assert SHOWN in str(error.value) and str(warnings[0].message) == SHOWN


def test_odd_names_are_text_for_people_and_exact_for_scripts(made, tmp_path):
    text, tokenizer, page = tmp_path / f"{ESCAPE}.txt", tmp_path / ESCAPE, tmp_path / "page.html"
    text.write_text("some words")
    made[0][1].save(tokenizer)
    printed = run_cli("eval", text, "-t", tokenizer, "--json", "--html", page).stdout
    assert r"\u001b[2J\u009b" in printed
    assert SHOWN in page.read_text() and not {"\x1b", "\x9b"} & set(page.read_text())

    encode = ["encode", text, "-t", tokenizer, "--cache-dir", tmp_path / f"in{ESCAPE}", "--quiet"]
    assert len(mmbpe.TokenCache.open(run_cli(*encode).stdout.removesuffix("\n"))) == 1
    shown = on_a_terminal(*encode)
    assert SHOWN in shown and "\x1b" not in shown
