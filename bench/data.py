"""The data folder: each corpus in each form, built on first use, and answers worth remembering."""

import gzip
import hashlib
import json
import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import BinaryIO, cast

import zstandard

from bench import corpora
from bench.jobs.common import SEPARATOR, documents, files_of
from mmbpe.runtime.files import atomic_write
from mmbpe.runtime.integrity import Json, json_checksum

log = logging.getLogger(__name__)

_CORPORA: dict[str, Callable[[Path], Iterable[str]]] = {
    "english": corpora.english,
    "prose": corpora.prose,
    "code": corpora.code,
}
_SHARDS = 4
_RARE_WORDS = 20_000_000
_ROWS_IN_A_GROUP = 1000


class Data:
    def __init__(self, root: Path, megabytes: float | None = None) -> None:
        """With `megabytes`, each corpus is cut short, and kept in a folder of its own."""
        self.root = root
        self.folder = root / f"first-{megabytes:g}-MB" if megabytes else root
        self.megabytes = megabytes
        (self.folder / "remembered").mkdir(parents=True, exist_ok=True)

    def file(self, name: str) -> Path:
        """A corpus in a form of `_write`, as in prose.jsonl.gz, or its start: prose-100MB.txt."""
        path = self.folder / name
        if not path.exists():
            log.info("Building %s", name)
            corpus, _, form = name.partition(".")
            texts = self._source(corpus) if form == "txt" else documents(self.file(f"{corpus}.txt"))
            if form == "shards":
                self._write_shards(list(texts), path)
            else:
                with atomic_write(path) as file:
                    _write(texts, form, file)
        return path

    def _write_shards(self, texts: list[str], folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            size = -(-len(texts) // _SHARDS)
            for number in range(_SHARDS):
                with (draft / f"{number}.jsonl.zst").open("wb") as file:
                    _write(texts[number * size :][:size], "jsonl.zst", file)
            draft.rename(folder)

    def text_of(self, corpus: Path) -> Path:
        """The same documents as plain text."""
        return self.file(f"{corpus.name.partition('.')[0]}.txt")

    def identity(self, path: Path) -> Json:
        def read() -> Json:
            digest = hashlib.sha256()
            for file in files_of(path):
                with file.open("rb") as content:
                    hashlib.file_digest(content, lambda: digest)
            return {"bytes": size, "sha256": digest.hexdigest()}

        size = sum(file.stat().st_size for file in files_of(path))
        return self.remembered([str(path), size, path.stat().st_mtime_ns], read)

    def remembered(self, key: object, compute: Callable[[], Json]) -> Json:
        path = self.folder / "remembered" / f"{json_checksum(key)}.json"
        if not path.exists():
            answer = compute()
            with atomic_write(path) as file:
                file.write(json.dumps(answer).encode())
        return cast(Json, json.loads(path.read_bytes()))

    def _source(self, corpus: str) -> Iterable[str]:
        whole, _, part = corpus.partition("-")
        if part:
            return _start(self.file(f"{whole}.txt"), float(part.removesuffix("MB")))
        if self.megabytes:
            return _start(Data(self.root).file(f"{corpus}.txt"), self.megabytes)
        if corpus == "tail":
            return corpora.tail(self.file("prose.txt").read_bytes().decode(), _RARE_WORDS)
        return _CORPORA[corpus](self.root)


def _start(corpus: Path, megabytes: float) -> Iterator[str]:
    left = megabytes * 1e6
    for text in documents(corpus):
        yield text
        if (left := left - len(text.encode())) <= 0:
            return


def _write(texts: Iterable[str], form: str, file: BinaryIO) -> None:
    match form:
        case "txt":
            file.writelines((text + SEPARATOR).encode() for text in texts)
        case "lines":
            file.writelines(f"{text}\n".encode() for text in texts)
        case "jsonl":
            records = (json.dumps({"text": text}, ensure_ascii=False) for text in texts)
            _write(records, "lines", file)
        case "jsonl.gz":
            with gzip.GzipFile("", "wb", 6, file, mtime=0) as compressed:
                _write(texts, "jsonl", cast(BinaryIO, compressed))
        case "jsonl.zst":
            _write(texts, "jsonl", lines := BytesIO())
            file.write(zstandard.compress(lines.getbuffer()))
        case "zstd.parquet":
            _write_parquet(texts, file)
        case _:
            raise ValueError(f"no corpus has the form {form}")


def _write_parquet(texts: Iterable[str], file: BinaryIO) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    remaining = iter(texts)
    with pq.ParquetWriter(file, pa.schema({"text": pa.string()}), compression="zstd") as writer:
        while group := list(islice(remaining, _ROWS_IN_A_GROUP)):
            writer.write_table(pa.table({"text": group}), row_group_size=len(group))
