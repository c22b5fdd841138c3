"""`mmbpe cache list` and `mmbpe cache prune`."""

import json
import os
import time

import pytest
from cache.caches import documents, expected_ids, files_in, ids_of, segments_in, write_jsonl
from click.testing import CliRunner

import mmbpe
from mmbpe.cache.info import verify_cache
from mmbpe.cli import commands

DAY = 86400


@pytest.fixture
def cache_command(root):
    def run(*arguments, status=0):
        done = CliRunner().invoke(
            commands, ["cache", *map(str, arguments), "--cache-dir", str(root)]
        )
        assert done.exit_code == status, done.output
        return done.stdout if status == 0 else done.stderr

    return run


@pytest.fixture
def three(encode, tmp_path):
    """Caches last used 30, 20 and 10 days ago. The second shares the first one's segment."""
    a, b, c = (write_jsonl(tmp_path / f"{n}.jsonl", documents(n, 20)) for n in range(3))
    paths = [encode(inputs).path for inputs in ([a], [a, b], [c])]
    for path, days in zip(paths, (30, 20, 10), strict=True):
        os.utime(path / "manifest.json", (time.time() - days * DAY,) * 2)
    return paths


def test_list_shows_origin_size_and_use(three, cache_command, tmp_path, root):
    listed = json.loads(cache_command("list", "--json"))
    assert [entry["path"] for entry in listed] == [str(path) for path in three[::-1]]
    assert listed[0]["inputs"] == [str(tmp_path / "2.jsonl")]
    assert listed[0]["disk_bytes"] > 2 * listed[0]["tokens"] > 0
    mmbpe.TokenCache.open(three[0])
    text = cache_command("list")
    assert text.startswith(str(three[0]))
    assert f"from {tmp_path / '0.jsonl'}, {tmp_path / '1.jsonl'}" in text


def test_age_spares_shared_segments(three, cache_command, root):
    before = files_in(root)
    assert cache_command("prune", "--older-than", "25d", "--dry-run").split() == [str(three[0])]
    assert files_in(root) == before
    assert cache_command("prune", "--older-than", "25d").split() == [str(three[0])]
    assert not three[0].exists()
    assert len(segments_in(root)) == 3
    assert not verify_cache(three[1])


def test_size_takes_the_least_recently_used(three, cache_command, root):
    newest = json.loads(cache_command("list", "--json"))[0]["disk_bytes"]
    cache_command("prune", "--max-size", newest)
    assert [path.exists() for path in three] == [False, False, True]
    assert len(segments_in(root)) == 1


def test_a_pruned_cache_says_so_and_is_built_again(three, cache_command, encode, oracle, tmp_path):
    opened = mmbpe.TokenCache.open(three[2])
    cache_command("prune", three[2])
    with pytest.raises(mmbpe.Error, match="pruned"):
        opened[0]
    assert ids_of(encode([tmp_path / "2.jsonl"])) == expected_ids(oracle, documents(2, 20))


def test_only_its_own_files_go(three, cache_command, root):
    segments = segments_in(root)[0].parent
    theirs = [root / "a.txt", three[0] / "notes", segments / "my.segment", root / "x/manifest.json"]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("{}")
    cache_command("prune", "--all")
    left = {root / name for name in files_in(root)}
    assert {
        path for path in left if path.name not in ("lock", "journal.lmdb", "journal.seal")
    } == set(theirs)


def test_all_leaves_nothing(three, cache_command, root):
    cache_command("prune", "--all")
    assert files_in(root) <= {"shared/lock"}


def test_a_running_build_is_spared(cache_command, encode, oracle, root, small_tasks):
    texts = [str(number) * 200 for number in range(20_000)]

    def pruning_midway():
        yield from texts[:-1]
        before = segments_in(root)
        cache_command("prune", "--all")
        assert segments_in(root) == before != []
        yield texts[-1]

    cache = encode(texts=pruning_midway())
    assert cache[0].tolist() == expected_ids(oracle, texts[:1])[0]
    assert not verify_cache(cache.path)


def test_with_no_choice_only_unfinished_work_goes(three, cache_command, encode, tmp_path, root):
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n{"text": null}\n')
    large = write_jsonl(tmp_path / "good.jsonl", ["word " * 1_000_000])
    with pytest.raises(mmbpe.Error):
        encode([large, tmp_path / "bad.jsonl"], on_error="fail")
    assert "unfinished build" in cache_command("list")
    cache_command("prune")
    assert len(segments_in(root)) == 3
    assert not any(map(verify_cache, three))


def test_a_newer_cache_keeps_its_family(three, cache_command, root):
    manifest = three[0] / "manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format_version": 99}))
    assert cache_command("prune", "--all") == ""
    assert len(segments_in(root)) == 3


def test_bad_calls_and_an_absent_folder(cache_command, root):
    assert cache_command("list") == cache_command("prune", "--all") == ""
    assert not root.exists()
    assert "not an age" in cache_command("prune", "--older-than", "soon", status=2)
    assert "no cache" in cache_command("prune", "nothing", status=1)
