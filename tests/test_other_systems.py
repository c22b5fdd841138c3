"""What Windows and macOS do differently, forced here."""

import errno
import fcntl
import ntpath
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import lmdb
import psutil
import pytest
from click.testing import CliRunner
from support import run_cli

import mmbpe
from mmbpe.cli import commands, main
from mmbpe.jobs.database import Database
from mmbpe.jobs.lmdb_files import is_disk_full
from mmbpe.runtime.files import atomic_write
from mmbpe.runtime.profiling import MemoryGauge
from mmbpe.store.layout import STORE
from mmbpe.training.mix import _ends_in_weight


@pytest.fixture
def pretend(monkeypatch):
    def pretend(platform, module):
        monkeypatch.setattr(f"mmbpe.{module}.sys", SimpleNamespace(platform=platform))

    return pretend


@pytest.fixture
def store(tmp_path):
    (tmp_path / "a.txt").write_text("語語 語語 café café", encoding="utf-8")
    return mmbpe.ingest([tmp_path / "a.txt"], tmp_path / "a.store", workers=1).path


def test_the_check_of_a_wheel_passes():
    script = Path(__file__).parents[1] / "tools/smoke_test.py"
    subprocess.run([sys.executable, script], check=True)


def test_a_database_is_not_left_as_long_as_its_map(tmp_path, pretend):
    pretend("win32", "jobs.lmdb_files")
    path, contents = tmp_path / "data", []
    for changes, map_size in ([[(b"key", b"value")]], 64 << 20), ([], 80 << 20):
        with Database(path, STORE, writable=True) as database:
            os.truncate(path, map_size)
            database.write(changes)
        contents.append(path.read_bytes())
    assert len(contents[0]) < 1 << 20 and contents[0] == contents[1]
    with Database(path, STORE) as database:
        assert database.get(b"key") == b"value"


@pytest.mark.parametrize(("code", "is_full"), [(5, False), (112, True)])
def test_denied_access_is_not_taken_for_a_full_disk(pretend, code, is_full):
    pretend("win32", "jobs.lmdb_files")
    error = lmdb.Error("refused")
    error.code = code
    assert is_disk_full(error) == is_full


@pytest.mark.parametrize(("refusals", "outcome"), [(2, b"new"), (100, b"old")])
def test_replacing_a_file_waits_for_its_reader(tmp_path, pretend, monkeypatch, refusals, outcome):
    pretend("win32", "runtime.files")
    monkeypatch.setattr("mmbpe.runtime.files._SECONDS_BEFORE_RETRIES", (0, 0, 0))
    (path := tmp_path / "file").write_bytes(b"old")
    replace, left = Path.replace, [*range(refusals)]

    def refusing(source, target):
        if left:
            left.pop()
            raise PermissionError(13, "Access is denied", os.fspath(source))
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", refusing)
    try:
        with atomic_write(path) as file:
            file.write(b"new")
    except mmbpe.Error as error:
        assert outcome == b"old" and "Access is denied" in str(error)
    assert path.read_bytes() == outcome and os.listdir(tmp_path) == ["file"]


def test_deleting_a_file_waits_for_its_reader(store, tmp_path, pretend, monkeypatch):
    old, new = (mmbpe.train(store, vocab_size=size, workers=1) for size in (258, 260))
    old.save(tmp_path / "tok")
    pretend("win32", "runtime.files")
    unlink, refused = Path.unlink, set()

    def refusing_once(path, **options):
        if path.name == "tokenizer.json" and not refused:
            refused.add(path)
            raise PermissionError(13, "The file is being used by another process", os.fspath(path))
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", refusing_once)
    new.save(tmp_path / "tok")
    assert refused and mmbpe.Tokenizer.load(tmp_path / "tok").vocab_size == 260


@pytest.mark.parametrize(
    ("fault", "expected"),
    [(0, ["full"] * 2), (errno.ENOTSUP, ["full", "plain"] * 2), (errno.EIO, ["full", "error"])],
)
def test_macos_empties_the_drives_cache(tmp_path, pretend, monkeypatch, fault, expected):
    pretend("darwin", "runtime.files")
    events = []

    def full_sync(_descriptor, command):
        events.append(command)
        if fault:
            raise OSError(fault, os.strerror(fault))

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", "full", raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full_sync)
    monkeypatch.setattr(os, "fsync", lambda _: events.append("plain"))
    try:
        with atomic_write(tmp_path / "file") as file:  # syncs the file, and then its folder
            file.write(b"new")
    except mmbpe.Error:
        events.append("error")
    assert events == expected


def test_memory_is_traced_where_there_is_no_pss(pretend, monkeypatch):
    def refused(process):
        raise psutil.AccessDenied(process.pid)

    pretend("darwin", "runtime.profiling")
    monkeypatch.setattr(psutil.Process, "memory_full_info", refused)
    samples = []
    with MemoryGauge(samples.append):
        own = samples[0][0]
    assert own.pid == os.getpid() and own.pss == own.rss > 0


def test_a_drive_is_not_a_weight(monkeypatch):
    monkeypatch.setattr("mmbpe.training.mix.os", SimpleNamespace(path=ntpath))
    assert not any(map(_ends_in_weight, [r"C:\a.store", "C:2", r"\\?\C:\a.store"]))
    assert all(map(_ends_in_weight, [r"C:\a.store:2", "a.store:0.5"]))


def test_output_that_a_code_page_lacks_is_escaped(store):
    variables = os.environ | {"PYTHONIOENCODING": "cp1252"}
    shown = run_cli("info", store, "--top", 9, env=variables, encoding="cp1252").stdout
    assert r"\u8a9e\u8a9e" in shown and "café" in shown


def test_wildcards_are_expanded_for_stores_and_not_for_text(store, pretend, monkeypatch, capsys):
    monkeypatch.chdir(store.parent)
    pretend("win32", "cli.train")
    result = CliRunner().invoke(commands, ["train", "*.store", "-o", "tok", "--vocab-size", "260"])
    assert result.exit_code == 0, result.output

    class WindowsOs:
        name = "nt"

        def __getattr__(self, name):
            return getattr(os, name)

    monkeypatch.setattr("click.core.os", WindowsOs())
    monkeypatch.setattr("mmbpe.runtime.interpreter.take_over", lambda: None)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    monkeypatch.setattr(sys, "argv", ["mmbpe", "show", "-t", "tok", "*"])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert capsys.readouterr().out.split() == ["*", str(*mmbpe.Tokenizer.load("tok").encode("*"))]
