"""The budget, or the option, that a refusal names does for what it was refused for."""

import json
import re
import shutil
import subprocess

import pytest
import zstandard
from support import MMBPE, peak_memory, run_cli

import mmbpe
from mmbpe.corpus.memory import SPARE_BYTES
from mmbpe.runtime.sizes import MIB


def named_by(*arguments, option="--memory"):
    return re.search(rf"{option} (\d+)", run_cli(*arguments, status=1).stderr)[1]


def said_by(*arguments):
    return subprocess.run([*MMBPE, *map(str, arguments)], capture_output=True, text=True).stderr


def words(size):
    return "some words " * (size * MIB // 11)


def records(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in ["short", *texts]).encode()


def with_window(log):
    parameters = zstandard.ZstdCompressionParameters(window_log=log, compression_level=1)
    frame = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    return frame.compress(b"some text") + frame.flush()


LINE = b"ab cd " * 170 + b"\n"
CORPORA = {
    "words in one file": lambda: {"a.txt": f"{'a' * 3 * MIB} b {'c' * 5 * MIB} d".encode()},
    "words in two files": lambda: {"a.txt": b"a" * 3 * MIB, "b.txt": b"b" * 5 * MIB},
    "a word in a record": lambda: {"a.jsonl": records(words(12), words(9) + "a" * 9 * MIB)},
    "rows": lambda: {"a.csv": b'id,text\n1,a\n2,%b\n3,"%b"\n' % (b"a " * 2 * MIB, LINE * 6000)},
    "windows": lambda: {"a.txt.zst": with_window(26), "b.txt.zst": with_window(27)},
}


@pytest.mark.parametrize(
    ("command", "corpus"),
    [*(("ingest", name) for name in CORPORA), ("encode", "words in one file")],
)
def test_several_large_things_in_a_corpus(tmp_path, command, corpus):
    (tmp_path / "in").mkdir()
    for name, data in CORPORA[corpus]().items():
        (tmp_path / "in" / name).write_bytes(data)
    job = ["ingest", tmp_path / "in", "-o", tmp_path / "store"]
    if command == "encode":
        mmbpe.Trainer().tokenizer().save(tmp_path / "tok")
        job = ["encode", tmp_path / "in", "-t", tmp_path / "tok", "--cache-dir", tmp_path / "cache"]
    job = [*job, "--workers", 8, "--memory"]
    named = named_by(*job, "125M")
    # That covers the first large thing, and may not cover the second.
    if refusal := re.search(r"would do is --memory (\d+)", said_by(*job, f"{named}M")):
        named = refusal[1]
    for made in ("store", "cache"):
        shutil.rmtree(tmp_path / made, ignore_errors=True)
    assert peak_memory(*job, f"{named}M") < int(named) * MIB


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_word_past_the_limit_is_named_though_it_does_not_fit(tmp_path, name):
    text = "b and " + "a" * 18 * MIB + " more"
    (tmp_path / name).write_bytes(text.encode() if name == "a.txt" else records(text))
    with pytest.raises(mmbpe.Error, match=r"a word with 'aaa.*limit of 16"):
        mmbpe.ingest([tmp_path / name], tmp_path / "store", memory="200M")


def test_two_words_under_the_limit_are_not_taken_for_one(tmp_path):
    (tmp_path / "a.txt").write_text("a" * 9 * MIB + "." * 9 * MIB)
    with pytest.raises(mmbpe.Error, match="least that would do"):
        mmbpe.ingest([tmp_path / "a.txt"], tmp_path / "store", memory="110M")


def test_very_long_tokens_are_refused_with_a_limit_that_works(tmp_path):
    mmbpe.ingest(
        texts=[chr(0x4E00 + 65 * n) * 2**14 for n in range(150)], output=tmp_path / "store"
    )
    job = ["train", tmp_path / "store", "-o", tmp_path / "tok", "--vocab-size", 3000]
    job += ["--memory", named_by(*job, "--memory", "1M") + "M"]
    most = named_by(*job, option="--max-token-bytes")
    assert peak_memory(*job, "--max-token-bytes", most) < int(job[-1][:-1]) * MIB


def test_a_large_tokenizer_is_refused_before_it_is_loaded(tmp_path):
    start = mmbpe.Trainer().tokenizer()._model
    pairs = [(left, right) for left in range(1, 257) for right in range(1, 257)]
    pairs += [(left, right) for left in range(257, 1024) for right in range(1, 257)]
    mmbpe.Tokenizer(start.with_merges(pairs[: 2**18 - 257])).save(tmp_path / "tok")
    (tmp_path / "a.txt").write_text(words(1))
    job = ["encode", tmp_path / "a.txt", "-t", tmp_path / "tok", "--cache-dir"]
    assert peak_memory(*job, tmp_path / "a", "--memory", "64M", status=1) < 64 * MIB
    for size in (192, int(named_by(*job, tmp_path / "a", "--memory", "64M"))):
        assert peak_memory(*job, tmp_path / str(size), "--memory", f"{size}M") < size * MIB


@pytest.mark.parametrize("command", ["ingest", "encode"])
def test_large_batches_fit_in_the_spare_memory(tmp_path, command):
    """Each byte is a word and an id, and the words are too few to fill a table."""
    path = tmp_path / "a.txt"
    path.write_text(("a1" * 500 + "\n") * 24_000)
    patterns = [r"\d", r"\w+|\s"]  # with two stages, all of a batch's words are listed
    mmbpe.Trainer(pattern=patterns).tokenizer().save(tmp_path / "tok")
    options = ["-t", tmp_path / "tok", "--cache-dir"]
    if command == "ingest":
        options = ["--template", tmp_path / "tok", "-o"]
    tight, ample = (
        peak_memory(command, path, *options, tmp_path / size, "--workers", 1, "--memory", size)
        for size in ("200M", "2G")
    )
    assert tight < ample < tight + SPARE_BYTES
