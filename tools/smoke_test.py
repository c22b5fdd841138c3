"""Runs the main job on the mmbpe that this interpreter has installed, in a temporary folder.

It needs only mmbpe and its dependencies, so it can check a wheel on any system.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import mmbpe

# Line ends and Ctrl-Z are what a file opened as text would change on Windows.
PIECES = [*"abcdefgh   ", "é", "語", "😀", "\r\n", "\n", "\x1a"]


def run(*arguments: str) -> bytes:
    print("mmbpe", ascii(" ".join(arguments)), flush=True)
    command = [sys.executable, "-m", "mmbpe", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout


def write_corpus(folder: Path) -> list[str]:
    choose = random.Random(0).choices
    documents = ["".join(choose(PIECES, k=200)) for _ in range(600)]
    folder.mkdir()
    for part in range(3):
        rows = [json.dumps({"text": text}) for text in documents[200 * part : 200 * (part + 1)]]
        (folder / f"{part}.jsonl").write_text("\n".join(rows), encoding="utf-8")
    return documents


def main_job() -> None:
    documents = write_corpus(Path("données"))
    run("ingest", "données", "-o", "語.store", "--workers", "2")
    run("train", f"{Path('語.store').absolute()}:2", "-o", "tok", "--vocab-size", "500")
    printed = run("encode", "données/*.jsonl", "-t", "tok", "--cache-dir", "語", "--no-add-eos")
    run("info", "語.store", "--top", "50")
    run("eval", "données", "-t", "tok", "--html", "page.html")

    tokenizer = mmbpe.Tokenizer.load("tok")
    cache = mmbpe.TokenCache.open(os.fsdecode(printed.strip()))
    assert tokenizer.vocab_size == 500
    assert [tokenizer.decode(cache[row]) for row in range(len(cache))] == documents
    inputs, targets = next(mmbpe.Loader([cache], batch_size=2, block_size=64, seed=0))
    assert inputs.shape == (2, 64) and (inputs[:, 1:] == targets[:, :-1]).all()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MMBPE_HOME"] = scratch
        os.chdir(scratch)
        try:
            main_job()
        finally:
            os.chdir(Path(scratch).parent)  # Windows cannot delete the working folder
    print(f"The main job ran on {os.path.dirname(mmbpe.__file__)!a}.")
