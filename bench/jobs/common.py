"""What the jobs share. It imports only the standard library, to run in every environment."""

import hashlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

SEPARATOR = "<|endoftext|>"
Answer = dict[str, Any]
_BLOCK_BYTES = 1 << 20


def run(job: Callable[..., Answer]) -> None:
    print(json.dumps(job(**json.loads(sys.argv[1]))))


def files_of(corpus: str | PathLike[str]) -> list[Path]:
    """A corpus is a file, or a folder of them."""
    return sorted(filter(Path.is_file, [Path(corpus), *Path(corpus).rglob("*")]))


def documents(path: str | PathLike[str]) -> Iterator[str]:
    """The documents of a text corpus, which is quicker than parsing them from JSON Lines."""
    separator, rest = SEPARATOR.encode(), b""
    with open(path, "rb") as file:
        while block := file.read(max(_BLOCK_BYTES, len(rest))):
            *complete, rest = (rest + block).split(separator)
            yield from map(bytes.decode, complete)


def batches(texts: Iterable[str], characters: int = 8_000_000) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        size += len(text)
        if size >= characters:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def hash_ids(encoded: Iterable[Any]) -> Answer:
    """`encoded` holds each document's ids without its end token, in 16 bits if all ids fit."""
    digest, count, tokens = hashlib.sha256(), 0, 0
    for ids in encoded:
        digest.update(len(ids).to_bytes(8, "little") + ids.tobytes())
        count += 1
        tokens += len(ids)
    return {"documents": count, "tokens": tokens, "ids_sha256": digest.hexdigest()}


def byte_spellings() -> dict[int, str]:
    """The character that stands for each byte in GPT-2's files."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = sorted({*range(256)} - {*printable})
    return {b: chr(b) for b in printable} | {b: chr(256 + n) for n, b in enumerate(others)}
