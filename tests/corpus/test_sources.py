import logging
import os

import pytest
from corpus_support import as_parquet, pieces, read, saved

from mmbpe.corpus.corpus import Corpus
from mmbpe.corpus.options import ReadOptions
from mmbpe.corpus.piece import PieceReader
from mmbpe.corpus.sources import name_set
from mmbpe.errors import Error

SIDE_FILES = ["README.md", "dataset_info.json", "state.json", ".hidden", ".git/config", "a.png"]


@pytest.fixture
def folder(tmp_path):
    for name in ["b.txt", "a/z.py", "a/deep/y.txt", "c[1].txt", *SIDE_FILES]:
        saved(tmp_path / name, name)
    saved(tmp_path / "empty.txt", "")
    saved(tmp_path / "program", b"\x7fELF\0\0\0")
    return tmp_path


def test_a_folder_is_walked_in_order_without_its_side_files(folder, caplog):
    with caplog.at_level(logging.INFO):
        assert read(folder) == ["a/deep/y.txt", "a/z.py", "b.txt", "c[1].txt"]
    assert "Passed over 7 files" in caplog.text
    assert "README.md" in caplog.text
    assert read(folder / "README.md") == ["README.md"]


def test_globs(folder):
    assert read(folder / "*.txt") == ["b.txt", "c[1].txt"]
    assert read(folder / "c[1].txt") == ["c[1].txt"]
    assert read(folder / "**" / "*.txt") == ["b.txt", "c[1].txt", "a/deep/y.txt"]
    assert read(folder / "*") == read(folder / "**") == read(folder / "**" / "*") == read(folder)


def test_a_file_is_read_once_however_it_is_reached(folder):
    (folder / "a" / "loop").symlink_to(folder)
    (folder / "link.txt").symlink_to(folder / "b.txt")
    inputs = [folder / "b.txt", folder, folder / "a" / ".." / "b.txt"]
    assert read(inputs) == ["b.txt", "a/deep/y.txt", "a/z.py", "c[1].txt"]


def test_the_job_s_own_output_is_no_input(folder):
    corpus = Corpus(folder, None, ReadOptions(), ignore=[folder / "a"])
    assert [os.path.basename(source.name) for source in corpus.sources][:2] == ["b.txt", "c[1].txt"]


def test_a_listing_too_long_for_memory_keeps_its_order(tmp_path, monkeypatch):
    monkeypatch.setattr(name_set, "MOST_IN_MEMORY", 5)
    names = sorted(f"{letter}{index}.txt" for letter in "aZé😀\uffee" for index in range(12))
    for name in names:
        saved(tmp_path / name, name)
    assert read([tmp_path, tmp_path / names[3]]) == names


def test_many_files_with_few_descriptors(tmp_path):
    resource = pytest.importorskip("resource")
    for index in range(150):
        saved(tmp_path / f"{index}.jsonl", '{"text": "a"}')
        saved(tmp_path / f"{index}.parquet", as_parquet([{"text": "a"}]))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 20, limits[1]))
    try:
        assert read(tmp_path) == ["a"] * 300
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(
    ("name", "message"),
    [("gone", "no such file"), ("*.csv", "matches no"), ("a.png", "does not read .png")],
)
def test_an_input_that_gives_nothing_is_an_error(folder, name, message):
    with pytest.raises(Error, match=message):
        read(folder / name)


def test_a_file_that_changes_under_the_job_is_an_error(folder):
    (piece,) = pieces(folder / "b.txt")
    saved(folder / "b.txt", "something else")
    with pytest.raises(Error, match="changed"):
        list(PieceReader([piece], None))


@pytest.mark.parametrize("pattern", ["", "**/*.txt"])
def test_a_tree_of_any_depth_is_read(tmp_path, pattern):
    folders = [str(tmp_path) + "/d" * depth for depth in range(1, 1101)]
    for folder in folders:
        os.mkdir(folder)
    with open(f"{folders[-1]}/a.txt", "w") as file:
        file.write("deep")
    try:
        assert read(tmp_path / pattern) == ["deep"]
    finally:  # pytest's own clearing up is recursive
        os.remove(file.name)
        for folder in reversed(folders):
            os.rmdir(folder)
