"""The data folder: each corpus in each form, built on first use, and answers worth remembering."""

import gzip
import hashlib
import json
import logging
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import BinaryIO, cast

from bench import corpora
from bench.jobs.common import SEPARATOR, batches, documents
from mmbpe.runtime.files import atomic_write
from mmbpe.runtime.integrity import Json, json_checksum

log = logging.getLogger(__name__)

_SLICED_TAIL = 20
_ROWS_IN_A_GROUP = 1000


class Data:
    def __init__(self, root: Path, megabytes: float | None = None) -> None:
        """With `megabytes`, each corpus is cut short, and kept in a folder of its own."""
        self.root = root
        self.folder = root / f"first-{megabytes:g}-MB" if megabytes else root
        self.megabytes = megabytes
        (self.folder / "remembered").mkdir(parents=True, exist_ok=True)

    def file(self, name: str) -> Path:
        """A corpus (prose, code, cjk, tailN) in one of the forms of `_write`."""
        path = self.folder / name
        if not path.exists():
            log.info("Building %s", name)
            corpus, _, form = name.partition(".")
            texts = self._source(corpus) if form == "txt" else documents(self.file(f"{corpus}.txt"))
            with atomic_write(path) as file:
                _write(texts, form, file)
        return path

    def languages(self) -> list[Path]:
        """The documents of prose, in a file for each language."""
        folder = self.folder / "prose-languages"
        if not folder.exists():
            log.info("Building %s", folder.name)
            kept = sum(1 for _ in documents(self.file("prose.txt")))
            by_language = defaultdict(list)
            for language, text in corpora.tagged_prose(self.root)[:kept]:
                by_language[language].append(text)
            with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
                (draft := Path(scratch, "draft")).mkdir()
                for language, texts in by_language.items():
                    with (draft / f"{language}.txt").open("wb") as file:
                        _write(texts, "txt", file)
                draft.rename(folder)
        return sorted(folder.iterdir())

    def identity(self, path: Path) -> Json:
        def read() -> Json:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256")
            return {"bytes": status.st_size, "sha256": digest.hexdigest()}

        status = path.stat()
        return self.remembered([str(path), status.st_size, status.st_mtime_ns], read)

    def remembered(self, key: object, compute: Callable[[], Json]) -> Json:
        return self.recall(key) or self.remember(key, compute())

    def recall(self, key: object) -> Json | None:
        path = self._memo(key)
        return json.loads(path.read_bytes()) if path.exists() else None

    def remember(self, key: object, answer: Json) -> Json:
        with atomic_write(self._memo(key)) as file:
            file.write(json.dumps(answer).encode())
        return answer

    def _memo(self, key: object) -> Path:
        return self.folder / "remembered" / f"{json_checksum(key)}.json"

    def _source(self, corpus: str) -> Iterable[str]:
        millions = int(corpus.removeprefix("tail")) if corpus.startswith("tail") else None
        if self.megabytes:
            whole = Data(self.root).file(f"tail{_SLICED_TAIL}.txt" if millions else f"{corpus}.txt")
            share = millions / _SLICED_TAIL if millions else 1
            return next(batches(documents(whole), int(self.megabytes * share * 1e6)))
        if millions:
            return corpora.tail(self.file("prose.txt").read_bytes().decode(), millions * 10**6)
        if corpus == "cjk":
            files = (path for path in self.languages() if path.stem in ("ja", "zh"))
            return (text for path in files for text in documents(path))
        return corpora.prose(self.root) if corpus == "prose" else corpora.code(self.root)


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
        case "zstd.parquet":
            _write_parquet(texts, _ROWS_IN_A_GROUP, file, "zstd")
        case "parquet":
            _write_parquet(texts, _ROWS_IN_A_GROUP, file)
        case "group.parquet":
            _write_parquet(texts, None, file)
        case _:
            raise ValueError(f"no corpus has the form {form}")


def _write_parquet(
    texts: Iterable[str], rows_in_a_group: int | None, file: BinaryIO, compression: str = "snappy"
) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    remaining = iter(texts)
    with pq.ParquetWriter(
        file, pa.schema({"text": pa.string()}), compression=compression
    ) as writer:
        while group := list(islice(remaining, rows_in_a_group)):
            writer.write_table(pa.table({"text": group}), row_group_size=len(group))
