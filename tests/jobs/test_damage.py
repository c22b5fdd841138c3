"""Damage to each kind of file, at each stage of each job: the right result, or a named error."""

import json
import random
import shutil
import warnings
from pathlib import Path

import pytest
from faults import forked, status_of
from stores import counts_in, expected_counts
from support import real_texts

import mmbpe

RELEASED = Path(__file__).parents[1] / "released/1"
TEXTS = [text[:900] for text in real_texts(9)]
TRIALS_OF_A_DATABASE, TRIALS_OF_ANOTHER_FILE = 8, 2
RIGHT, NAMED, WRONG = 0, 1, 2


def write_lines(path, texts, ending=""):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts) + ending)
    return path


def damage(path, rng):
    """Mostly one bit, and in a database mostly where LMDB keeps its pointers and keys."""
    data = bytearray(path.read_bytes())
    if (roll := rng.random()) < 0.1:
        return path.unlink()
    if roll < 0.2:
        return path.write_bytes(data[: rng.randrange(len(data))])
    at = rng.choice([at for at, byte in enumerate(data) if byte])
    if path.suffix == ".lmdb" and roll < 0.6:
        at = at // 4096 * 4096 + rng.randrange(48)
    data[at] ^= 1 << rng.randrange(8)
    return path.write_bytes(data)


def outcomes(template, work, is_right, seed):
    """Damage a copy of the folder `template` at `work`, and call `is_right` there in a child."""

    def trial():
        with warnings.catch_warnings(action="ignore"):
            try:
                return RIGHT if is_right() else WRONG
            except mmbpe.Error as error:
                return NAMED if str(work) in str(error) else WRONG

    rng, kinds = random.Random(seed), {}
    for path in sorted(template.rglob("*")):
        if path.is_file() and path.stat().st_size:
            kinds.setdefault((path.suffix, path.name[:3] * (len(path.name) < 30)), []).append(path)
    found = {}
    for (suffix, _), paths in kinds.items():
        for number in range(TRIALS_OF_A_DATABASE if suffix == ".lmdb" else TRIALS_OF_ANOTHER_FILE):
            shutil.rmtree(work, ignore_errors=True)
            name = rng.choice(paths).relative_to(template)
            damage(shutil.copytree(template, work) / name, rng)
            found[str(name), number] = status_of(forked(trial))
    return found


def assert_sound(found):
    assert {trial: status for trial, status in found.items() if status not in (RIGHT, NAMED)} == {}
    assert RIGHT in found.values()


@pytest.fixture
def staged(tmp_path, small_tasks):
    def stage(name, job):
        """Leaves the job's folder at that stage, and returns the whole of its inputs."""
        a, b, c = (write_lines(tmp_path / f"{n}.jsonl", TEXTS[n : n + 3]) for n in (0, 3, 6))
        if name != "stopped":
            job([a, b, c] if name == "finished" else [a])
        if name != "finished":
            write_lines(c, TEXTS[6:], "{broken\n")
            with pytest.raises(mmbpe.Error, match="line 4"):
                job([a, b, c])
            write_lines(c, TEXTS[6:])
        (tmp_path / "work").rename(tmp_path / "template")
        return [a, b, c]

    return stage


STAGES = ["stopped", "finished", "being added to"]


@pytest.mark.parametrize("stage", STAGES)
def test_ingest(tmp_path, staged, stage):
    def job(inputs):
        return mmbpe.ingest(inputs, tmp_path / "work", pattern="gpt2", on_error="fail")

    def is_right():
        store = job(inputs)
        return counts_in(store) == expected and store.count(" the") == expected[" the"]

    inputs, expected = staged(stage, job), expected_counts(TEXTS)
    assert_sound(outcomes(tmp_path / "template", tmp_path / "work", is_right, stage))


@pytest.mark.parametrize("stage", STAGES)
def test_encode(tmp_path, staged, stage):
    tokenizer = mmbpe.Tokenizer.load(RELEASED / "tokenizer")

    def job(inputs):
        return mmbpe.encode(inputs, tokenizer, cache_dir=tmp_path / "work", on_error="fail")

    def is_right():
        inputs[0].touch()  # so that the journal is used, and not only a memo
        return [ids.tolist() for ids in job(inputs)] == expected

    inputs, expected = staged(stage, job), [[*tokenizer.encode(text), 0] for text in TEXTS]
    assert_sound(outcomes(tmp_path / "template", tmp_path / "work", is_right, stage))


def test_a_stopped_ingest_of_the_first_release(tmp_path, small_tasks):
    corpus = RELEASED / "from-files/corpus"
    expected = counts_in(mmbpe.ingest(corpus, tmp_path / "calm", pattern="gpt2"))

    def is_right():
        return counts_in(mmbpe.ingest(corpus, tmp_path / "work", pattern="gpt2")) == expected

    template = RELEASED / "from-files/stopped.store"
    assert_sound(outcomes(template, tmp_path / "work", is_right, 0))


def test_train(tmp_path):
    store = shutil.copytree(RELEASED / "store", tmp_path / "store")
    expected = mmbpe.train(store, vocab_size=280).fingerprint

    def job():
        return mmbpe.train(store, vocab_size=280, work_dir=tmp_path / "work", hot_pairs=4)

    def stop(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("mmbpe.training.outcome.Outcome.tokenizer", stop)
        job()
    template = (tmp_path / "work").rename(tmp_path / "template")
    found = outcomes(template, tmp_path / "work", lambda: job().fingerprint == expected, 0)
    assert found
    assert set(found.values()) <= {RIGHT, NAMED}
