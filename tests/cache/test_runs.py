"""A cache has few segments and runs, whatever it is made of and whatever was built before it."""

import json
import random
from itertools import repeat
from types import SimpleNamespace

import pytest
from cache.caches import documents, expected_ids, ids_of, segments_in, write_jsonl
from support import real_texts

import mmbpe
from mmbpe.cache.build import find, reusing
from mmbpe.cache.info import verify_cache
from mmbpe.cache.read.token_cache import manifest_of
from mmbpe.corpus import plan
from mmbpe.jobs.journal import Journal

TEXTS = [f"{number} {'the cat sat ' * 20}" for number in range(2000)]


@pytest.fixture
def small_parts(monkeypatch):
    """A stream has a part for each 1 KB or so, and opening one counts for nothing."""
    monkeypatch.setattr("mmbpe.corpus.formats.format.PIECE_BYTES", 1000)
    monkeypatch.setattr("mmbpe.corpus.spool.BATCH_DOCUMENTS", 16)
    monkeypatch.setattr(plan, "BYTES_TO_OPEN", 0)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(plan, "MOST_PIECES", 50)
    monkeypatch.setattr(reusing, "_SPARE_RUNS", 10)
    monkeypatch.setattr(reusing, "_SHORT_TASKS_OF_A_WORKER", 0)


def runs_in(cache):
    return len(manifest_of(cache).runs)


def contents(cache):
    return cache.path.name, ids_of(cache), [*map(cache.source, range(len(cache)))]


def write_files(folder, numbers, word):
    folder.mkdir(exist_ok=True)
    for number in numbers:
        (folder / f"{number:03}.txt").write_text(f"the {word} {number}")
    return folder


@pytest.mark.parametrize("workers", [1, 8, 1000])
def test_a_stream_of_10_tb_has_about_as_many_tasks_as_files_have(workers):
    part = SimpleNamespace(size=1 << 26, source=SimpleNamespace(is_stream=True))
    passed, count, sizes = 0, 10**13 // part.size, []
    tasks = plan.group_pieces(repeat(part, count), None, workers, passed=lambda: passed)
    for task in tasks:
        sizes.append(len(task) * part.size)
        assert sizes[-1] <= passed / 8 + part.size  # what waits on disk, or a kill loses
        passed += sizes[-1]
    assert passed == count * part.size and len(sizes) < 1.02 * 10**13 / 2**28


@pytest.mark.usefixtures("small_parts", "quick_recovery")
def test_a_stream_has_few_segments_resumes_and_is_found_again(
    encode, oracle, root, tmp_path, touched, monkeypatch
):
    rows = [{"text": text, "n": number} for number, text in enumerate(TEXTS)]
    with monkeypatch.context() as patch:
        patch.setattr(plan, "MOST_PIECES", 1)
        apart = encode(texts=rows, cache_dir=tmp_path / "apart")
    parts = len(touched["read"])

    def breaking():
        yield from rows[:1500]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        encode(texts=breaking())
    touched["read"].clear()
    cache = encode(texts=iter(rows), keep="n")
    assert parts / 4 <= len(touched["read"]) < parts * 0.3
    assert runs_in(cache) == len(segments_in(root)) < 0.6 * parts
    assert contents(cache) == contents(apart) and ids_of(cache) == expected_ids(oracle, TEXTS)
    assert cache.column("n").to_pylist() == [*range(len(rows))]
    touched["read"].clear()
    assert encode(texts=iter(rows)).path == cache.path and not touched["read"]


@pytest.mark.usefixtures("small_parts")
def test_files_of_several_pieces_share_a_segment(encode, oracle, tmp_path):
    """Long documents are cut, and a rebuild leaves out the pieces on one side of a cut."""
    texts = [text[:5000] for text in real_texts(6)]
    for edit in ("", "X"):
        texts = [text[:1500] + edit + text[1500 + len(edit) :] for text in texts]
        for number, text in enumerate(texts):
            (tmp_path / f"{number}.txt").write_bytes(text.encode())
        files = [*sorted(tmp_path.glob("*.txt")), write_jsonl(tmp_path / "z.jsonl", documents(1))]
        cache = encode(files)
        assert ids_of(cache) == expected_ids(oracle, texts + documents(1))
        assert len(manifest_of(cache).segments) == 1 + len(edit)


@pytest.mark.usefixtures("small_blocks")
def test_no_history_leaves_many_runs(encode, tmp_path):
    data, rng = write_files(tmp_path / "data", range(300), "cat"), random.Random(0)
    fresh_runs = runs_in(encode(data))
    for turn, changed in enumerate([150, 3, 3, 3, 20, 3, 8, 8]):
        write_files(data, rng.sample(range(300), changed), f"dog{turn}")
        assert runs_in(cache := encode(data)) <= (fresh_runs if changed == 150 else 9 * fresh_runs)
    assert contents(cache) == contents(encode(data, cache_dir=tmp_path / "fresh"))
    files = sorted(data.iterdir())
    copies = [tmp_path / f"copy{number}.txt" for number in range(300)]
    for copy in copies:
        copy.write_bytes(files[0].read_bytes())
    for inputs in (files[::-1], copies):
        assert runs_in(cache := encode(inputs)) == fresh_runs
        assert contents(cache) == contents(encode(inputs, cache_dir=tmp_path / inputs[0].stem))


@pytest.mark.usefixtures("small_blocks")
def test_only_the_scattered_part_is_encoded_again(encode, tmp_path, touched):
    encode(data := write_files(tmp_path / "data", range(300), "cat"))
    touched["read"].clear()
    encode(write_files(data, [*range(100, 150, 2), 222], "dog"))
    assert touched["read"] == [f"{number}.txt" for number in (*range(100, 150), 222)]


@pytest.mark.usefixtures("small_blocks")
def test_a_rebuild_of_tiny_files_does_little_beside_encoding(
    encode, root, tmp_path, touched, monkeypatch
):
    monkeypatch.setattr(find, "_MANY_FILES", 100)
    encode(data := write_files(tmp_path / "data", range(300), "cat"))
    asked, entry = [], Journal.entry
    monkeypatch.setattr(Journal, "entry", lambda *given: asked.append(0) or entry(*given))
    cache = encode(write_files(data, range(0, 300, 2), "dog"))
    assert len(asked) < 150 and not touched["digest"]
    segments = segments_in(root)
    assert encode(data.rename(tmp_path / "moved")).path == cache.path
    assert segments_in(root) == segments


def test_runs_are_claimed_from_the_budget(encode, tmp_path, touched, monkeypatch):
    encode(data := write_files(tmp_path / "data", range(1200), "cat"))
    monkeypatch.setattr(find, "_BYTES_OF_A_RUN", 1 << 20)
    with pytest.raises(mmbpe.Error, match=r"for a cache of 1,... runs") as refusal:
        encode(write_files(data, range(0, 1200, 2), "dog"), memory="256M")
    touched["read"].clear()
    monkeypatch.setattr(reusing, "_SPARE_RUNS", 2000)
    cache = encode(data, memory=str(refusal.value).split()[-1].rstrip("."))
    assert not touched["read"] and not verify_cache(cache.path)
    assert len(json.loads((cache.path / "manifest.json").read_text())["runs"]) > 1000
