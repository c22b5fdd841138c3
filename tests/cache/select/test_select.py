"""`select` keeps what plain Python keeps."""

import logging
import random
import signal
import struct
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import xxhash
from cache.caches import files_in, ids_of, padded_tokenizer
from click.testing import CliRunner
from faults import flip_a_byte, killed_at_every_point

import mmbpe
from mmbpe.cache.prune import prune
from mmbpe.cache.read.token_cache import manifest_of
from mmbpe.cache.select import duplicates, passes
from mmbpe.cli import commands


def texts_of(seed, count=400, distinct=150):
    """With many repeats, some that differ only in their last letter, and some that are long."""
    numbers = random.Random(seed).choices(range(distinct), k=count)
    return [
        f"{'long text ' * 40 * (n % 25 == 0)}{n // 3} {'xyz'[n % 3]}" * (n > 0) for n in numbers
    ]


def firsts(documents):
    return [*map(list, dict.fromkeys(map(tuple, documents)))]


def is_val(ids, fraction, seed=0):
    """As docs/selecting.md defines it."""
    mixed = xxhash.xxh3_64_intdigest(str(seed).encode())
    return xxhash.xxh3_64_intdigest(struct.pack(f"<{len(ids)}I", *ids), mixed) < fraction * 2**64


@pytest.fixture
def small(monkeypatch):
    """Several parts, of several stretches, of several blocks; and spills that are spilled again."""
    for name, value in {
        "passes._STRETCH_DOCUMENTS": 37,
        "passes._PART_TOKENS": 15_000,
        "hashes._BLOCK_TOKENS": 50,
        "grouping._MOST_ROWS": 16,
        "grouping._ROWS_AT_ONCE": 8,
        "grouping._LEAST_ROWS_IN_BLOCK": 4,
        "documents._AT_ONCE": 64,
    }.items():
        monkeypatch.setattr(f"mmbpe.cache.select.{name}", value)


@pytest.fixture
def caches(encode):
    """Without end tokens, so that some documents are empty."""
    return [encode(texts=texts_of(seed), add_eos=False, compress=seed == 1) for seed in range(2)]


@pytest.mark.parametrize("hash_bits", [64, 5])
def test_all_steps_and_their_summary(caches, small, monkeypatch, hash_bits):
    hashes_of = duplicates.hashes_of
    monkeypatch.setattr(duplicates, "hashes_of", lambda *a: hashes_of(*a) << 64 - hash_bits)
    stages = [everything := [ids for cache in caches for ids in ids_of(cache)]]
    assert ids_of(mmbpe.select(caches, dedup=True)) == firsts(everything)
    numbers = random.Random(0).choices(range(len(everything)), k=600)
    stages.append([everything[number] for number in numbers])
    stages.append([ids for ids in stages[-1] if len(ids) != 3])
    stages.append(firsts(stages[-1]))
    stages.append([ids for ids in stages[-1] if not is_val(ids, 0.3, 7)])
    options = {"dedup": True, "split": "train", "val_fraction": 0.3, "seed": 7}
    view = mmbpe.select(caches, documents=numbers, where="tokens != 3", **options)
    assert ids_of(view) == stages[-1]
    steps = manifest_of(view).view["selection"]["steps"]
    sizes = np.array([(len(stage), sum(map(len, stage))) for stage in stages])
    removed = [[step["documents_removed"], step["tokens_removed"]] for step in steps]
    assert removed == (-np.diff(sizes, axis=0)).tolist() and np.all(removed)


def test_views_of_views(caches, small):
    backwards = mmbpe.select(caches[0], documents=range(399, -1, -2))
    short = mmbpe.select([caches[1], backwards], where="tokens < 100")
    given = ids_of(caches[1]) + ids_of(caches[0])[::-2]
    expected = firsts([ids for ids in given if len(ids) < 100] + ids_of(caches[0]))
    assert ids_of(mmbpe.select([short.path, caches[0]], dedup=True)) == expected


def test_an_empty_shard_among_the_caches(caches, encode, tmp_path):
    (path := tmp_path / "one.txt").write_text("only")
    shards = [encode([path], shard=f"{n}/2", add_eos=False) for n in range(2)]
    empty, full = sorted(shards, key=len)
    given = [empty, caches[0], empty, full, full, empty]
    assert not len(empty)
    assert ids_of(mmbpe.select(given, dedup=True)) == firsts(ids_of(caches[0]) + ids_of(full))
    with pytest.raises(mmbpe.Error, match="There is no document in"):
        mmbpe.select(empty)


def test_one_document_that_is_repeated_more_than_a_table_holds(encode, small):
    cache = encode(texts=["rare", *["common"] * 3000, "rare", "last"])
    assert ids_of(mmbpe.select(cache, dedup=True)) == [cache[n].tolist() for n in (0, 1, -1)]


def test_long_documents_of_one_hash_that_differ_at_the_end(encode, small, monkeypatch):
    hashes_of = duplicates.hashes_of
    monkeypatch.setattr(duplicates, "hashes_of", lambda *a: hashes_of(*a) & 0)
    cache = encode(texts=["long text " * 100 + end for end in "xyxzy"])
    assert ids_of(mmbpe.select(cache, dedup=True)) == [cache[n].tolist() for n in (0, 1, 3)]


def test_chats_that_learn_other_turns_are_no_duplicates_but_share_a_side(encode, tmp_path):
    (template := tmp_path / "chat.jinja").write_text(
        "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}<|endoftext|>{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
    )

    def chat(number, learns_first):
        turns = [("user", f"{number}?"), ("assistant", "a"), ("user", "b"), ("assistant", "c")]
        messages = [{"role": role, "content": content} for role, content in turns]
        messages[1]["loss"] = learns_first
        return {"messages": messages}

    chats = [chat(number, learns) for number in range(12) for learns in (True, False, True)]
    cache = encode(texts=chats, chat=True, chat_template=template)
    view = mmbpe.select(cache, dedup=True, split="val", val_fraction=0.5)
    expected = [n for n in range(36) if n % 3 < 2 and is_val(cache[n].tolist(), 0.5)]
    assert [view.source(n).record for n in range(len(view))] == expected


def test_a_split_never_changes(tmp_path, root):
    """Neither with a release, nor with the width of the stored ids."""
    for vocab_size in (300, 70_000):
        padded_tokenizer(path := tmp_path / f"{vocab_size}.json", vocab_size)
        texts = [str(number) for number in range(30)]
        cache = mmbpe.encode(texts=texts, tokenizer=path, cache_dir=root, add_eos=False)
        val = mmbpe.select(cache, split="val", val_fraction=0.25)
        train = mmbpe.select(cache, split="train", val_fraction=0.25)
        assert ids_of(val) == [ids for ids in ids_of(cache) if is_val(ids, 0.25)]
        records = [val.source(n).record for n in range(len(val))]
        assert records == [2, 4, 5, 10, 12, 19, 23, 25, 26, 29]
        assert sorted(ids_of(val) + ids_of(train)) == sorted(ids_of(cache))


def test_documents_come_in_many_forms(caches, small):
    numbers = range(3, 400, 5)
    mask = [number in numbers for number in range(400)]
    with_nulls = pa.chunked_array([[keeps or None for keeps in mask[:90]], mask[90:]])
    forms = [numbers, [*numbers], iter(numbers), np.array(numbers, np.uint16), pa.array(numbers)]
    forms += [mask, np.array(mask), [*np.array(mask)], pa.array(mask), with_nulls]
    (path,) = {mmbpe.select(caches[0], documents=form).path for form in forms}
    assert ids_of(mmbpe.TokenCache.open(path)) == ids_of(caches[0])[3::5]


def test_what_is_refused(encode, tmp_path, root):
    cache = encode(texts=["one", "two", "one"])
    for options, message in [
        ({"documents": [0, 3]}, "has 3, but the 3 documents have the numbers from 0 to 2"),
        ({"documents": np.array([-1])}, "has -1, but"),
        ({"documents": [2**70]}, f"has {2**70}, but"),
        ({"documents": [0, 1.0]}, "has 1.0, not a whole number"),
        ({"documents": np.array([0.5])}, "has 0.5, not a whole number"),
        ({"documents": pa.array([0, None])}, "has None, not a whole number"),
        ({"documents": [True, False]}, "a mask of 2 bools, for 3 documents"),
        ({"documents": [True, 2, False]}, "both bools and numbers"),
        ({"documents": np.zeros((3, 1), int)}, r"of the shape \(3, 1\)"),
        ({"documents": 2}, "of type int"),
        ({"documents": {0, 1}}, "a set, which has no order"),
        ({"documents": []}, "documents= chooses no document"),
        ({"documents": [False] * 3}, "documents= chooses no document"),
        ({"val_fraction": 0.1}, "--val-fraction does nothing without --split"),
        ({"seed": 0}, "--seed does nothing without --split"),
        ({"split": "test"}, "train or val, not 'test'"),
        ({"split": "val", "val_fraction": 1}, "between 0 and 1, not 1"),
        ({"where": ""}, "cannot be parsed"),
        ({"where": "score > 1"}, "score.*--keep"),
        ({"where": "tokens > 'many'"}, "cannot compare . with 'many'"),
        ({"where": "tokens > 9", "dedup": True}, "'tokens > 9' keeps none of the 3 documents, "),
        ({"dedup": True, "split": "val"}, "--split val .* none of the 2 documents left by --dedup"),
        ({"dedup": True, "memory": "20M"}, "The least that would do is --memory"),
    ]:
        before = files_in(root)
        with pytest.raises(mmbpe.Error, match=message):
            mmbpe.select(cache, **options)
        assert files_in(root) == before
    padded_tokenizer(other := tmp_path / "other.json", 300)
    with pytest.raises(mmbpe.Error, match="different tokenizers"):
        mmbpe.select([cache, encode(texts=["one"], tokenizer=other)])


def test_a_view_is_found_again_with_its_summary(caches, monkeypatch):
    def run(*options):
        arguments = ["select", *(str(cache.path) for cache in caches), "--dedup", *options]
        result = CliRunner().invoke(commands, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return result.stdout, result.stderr.splitlines()

    path, said = run("--where", "tokens>2")
    assert run("--where", "tokens > 3")[0] != path
    monkeypatch.setattr(passes.Parts, "__init__", None)
    same, again = run("--where", " ( tokens  > 2 )", "--workers", "2", "--memory", "1G")
    assert same == path and again[:3] == said[:3] and again[3].startswith("Found the view: ")
    assert CliRunner().invoke(commands, ["info", path.strip()]).stdout.splitlines()[-3:] == said[:3]
    left = [ids for cache in caches for ids in ids_of(cache) if len(ids) > 2]
    assert said[2].startswith(f"  --dedup removed {len(left) - len(firsts(left))} documents (")


def test_a_damaged_view_is_made_again(caches):
    expected = ids_of(view := mmbpe.select(caches, dedup=True))
    flip_a_byte(view.path / "documents.bin")
    with pytest.warns(mmbpe.DataWarning, match="documents.bin is damaged"):
        assert ids_of(mmbpe.select(caches, dedup=True)) == expected


def test_a_view_whose_base_has_moved_is_made_again(caches, encode, tmp_path):
    far = encode(texts=["far"], add_eos=False, cache_dir=tmp_path / "old")
    expected = ids_of(mmbpe.select([caches[0], far], dedup=True))
    moved = (tmp_path / "old").rename(tmp_path / "new") / far.path.name
    assert ids_of(mmbpe.select([caches[0], moved], dedup=True)) == expected


def test_caches_with_the_same_ids_share_no_view(encode, tmp_path):
    for score in (1, 2):
        rows = [{"text": "same", "score": score}] * 2
        cache = encode(texts=rows, keep="score", cache_dir=tmp_path / str(score))
        view = mmbpe.select(cache, dedup=True, cache_dir=tmp_path / "views")
        assert view.column("score").to_pylist() == [score]


def test_a_killed_select_redoes_no_finished_task(caches, tmp_path, monkeypatch, quick_recovery):
    monkeypatch.setattr(passes, "_PART_TOKENS", 30_000)

    def job(folder):
        return mmbpe.select(caches, dedup=True, split="train", val_fraction=0.2, cache_dir=folder)

    written, dumps = [], type(passes.PROGRESS).dumps

    def noting(kind, fields):
        written.extend([fields] * (kind is passes.PROGRESS))
        return dumps(kind, fields)

    monkeypatch.setattr(type(passes.PROGRESS), "dumps", noting)
    expected, tasks, seen = ids_of(job(tmp_path / "calm")), len(written), set()
    for number, folder in enumerate(killed_at_every_point(job, tmp_path, signal.SIGKILL, stride=7)):
        done, is_whole = len([*folder.glob("*/selecting/*/*.json")]), any(folder.glob("*-*"))
        if done and not is_whole and number % 4 == 0:
            assert prune(folder).freed and not any(folder.glob("*/selecting/*"))
            done = 0
        elif done and number % 4 == 1:  # as a power cut may leave it
            next(folder.glob("*/selecting/*/*.json")).with_suffix(".rows").write_bytes(b"torn")
            done -= 1
        written.clear()
        assert ids_of(job(folder)) == expected
        assert len(written) == (0 if is_whole else tasks - done)
        assert files_in(folder) == files_in(tmp_path / "calm")
        seen.add(done)
    assert len(seen) > 4


def test_a_small_job_starts_no_worker(caches, caplog):
    caplog.set_level(logging.INFO, "mmbpe")
    mmbpe.select(caches, dedup=True, workers=2)
    assert "Running 1 worker of 2: the input is too small" in caplog.text


def test_the_commands_workers_give_the_same_view(caches):
    """On Linux they are forks of a driver that has the segments open."""
    code = """
import os
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as `main` would, before numpy is imported
from mmbpe.cache.select import passes, select
from mmbpe.cli import main
passes._PART_TOKENS, select._SECONDS_WORTH_A_WORKER = 15_000, 1e-9
main()
"""
    options = ["--where", "tokens > 0", "--dedup", "--split", "train", "--workers", "2"]
    command = [sys.executable, "-c", code, "select", *caches, *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stderr.startswith("From 800 documents") and not done.returncode, done.stderr
    given = firsts(ids for cache in caches for ids in ids_of(cache) if ids)
    view = mmbpe.TokenCache.open(done.stdout.strip())
    assert ids_of(view) == [ids for ids in given if not is_val(ids, 0.01)]
