"""The inputs of what tests/released holds. Change none of them, since caches are named by them."""

import gzip
import io
import json
import sys

import pyarrow as pa

import mmbpe


def long_texts():
    """Over 18 MiB, so several pieces, with one document that no batch holds."""
    texts = [f"{n} the cät sat on the mat {n * n}\n" * (n % 97) for n in range(10_000)]
    return [*texts[:5000], "a long day " * 200_000, *texts[5000:]]


def write_long_files(folder):
    lines = "".join(json.dumps({"id": n, "text": t}) + "\n" for n, t in enumerate(long_texts()))
    (folder / "long.jsonl").write_bytes(lines.encode())
    (folder / "long.txt").write_bytes("<|endoftext|>".join(long_texts()).encode())


def rows_in(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def texts_in(folder):
    files = [path.read_text(encoding="utf-8") for path in sorted(folder.glob("*.txt"))]
    return files + [row["text"] for row in rows_in(next(folder.glob("*.jsonl")))]


TEXTS = {
    "strings": lambda folder: [row["text"] for row in rows_in(folder / "a.jsonl")],
    "rows": lambda folder: [*rows_in(folder / "a.jsonl"), {"text": None}, {"text": "last"}],
    "table": lambda folder: pa.Table.from_pylist([{"text": None}, *rows_in(folder / "a.jsonl")]),
    "chats": lambda folder: rows_in(folder / "chats.jsonl"),
    "long": lambda _: long_texts(),
    "long table": lambda _: pa.table({"text": long_texts()}),
    "many": lambda _: map(str, range(70_000)),
}


def encode(call, folder, tokenizer, cache_dir, monkeypatch):
    """`call` has the keywords, with names in `folder` for `inputs` and `stdin`."""
    call = dict(call)
    if name := call.pop("stdin", None):
        data = (folder / name).read_bytes()
        data = gzip.compress(data) if call.pop("gzip", False) else data
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    inputs = [name if name == "-" else folder / name for name in call.pop("inputs", [])]
    texts = TEXTS[call.pop("texts")](folder) if "texts" in call else None
    return mmbpe.encode(inputs, tokenizer, texts=texts, cache_dir=cache_dir, workers=1, **call)
