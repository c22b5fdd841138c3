import os
from pathlib import Path

import pytest

import mmbpe
from mmbpe.runtime.files import atomic_write, require_writable_file, user_path


def write(path):
    with atomic_write(path) as file:
        file.write(b"new")


def test_only_the_home_folder_is_expanded(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert user_path("~/a") == tmp_path / "a"
    assert user_path("$HOME/../~") == Path("$HOME/../~")


@pytest.mark.parametrize("attempt", [write, require_writable_file])
def test_a_path_that_cannot_be_a_file_is_refused_by_its_own_name(attempt, tmp_path):
    for folder in (Path(), tmp_path):
        with pytest.raises(mmbpe.Error, match="is a folder"):
            attempt(folder)
    with pytest.raises(mmbpe.Error, match="absent/file: "):
        attempt(tmp_path / "absent" / "file")


def test_a_link_is_followed(tmp_path):
    (tmp_path / "link").symlink_to("file")
    write(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "file").read_bytes() == b"new"


def test_a_pipe_is_written_through(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write(tmp_path / "pipe")
        assert reader.read() == b"new"
