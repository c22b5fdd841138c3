"""A finished store, as training and the other readers see it: a manifest over chunks."""

import os
from collections.abc import Iterator
from pathlib import Path

from mmbpe.errors import Error
from mmbpe.pretokenize.rules import SplitRules
from mmbpe.runtime.files import StrPath, explained_os_errors, user_path
from mmbpe.runtime.integrity import Json
from mmbpe.store.chunks import Chunk
from mmbpe.store.layout import CHUNKS, DATABASE, MANIFEST, STORE
from mmbpe.store.words import WordList


class Store:
    """The word counts of a corpus, as `mmbpe.ingest` leaves them on disk.

    >>> store = Store.open("corpus.store")
    >>> store.documents, store.distinct_words
    (22901, 2316292)
    """

    def __init__(self, path: Path, manifest: Json) -> None:
        self.path = path
        self.documents: int = manifest["read"]["documents"]
        self.bytes: int = manifest["read"]["bytes"]
        self.skipped: int = manifest["read"]["skipped"]
        self._settings: Json = manifest["settings"]
        self._shard_of: str | None = manifest["shard_of"]
        self._cutoff: int | None = manifest["read"]["cutoff"]
        self._folder = path.absolute()
        self._rules = SplitRules.from_json(manifest["settings"]["rules"])
        self._chunks = [Chunk(**chunk) for chunk in manifest["chunks"]]
        self._chunk_folder = self._folder / CHUNKS
        self.words = sum(chunk.words for chunk in self._chunks)
        self.distinct_words = sum(chunk.distinct_words for chunk in self._chunks)

    @classmethod
    def open(cls, path: StrPath) -> "Store":
        """Open a store for reading. Nothing in it is written or locked."""
        folder = user_path(path)
        with explained_os_errors(folder):
            if not folder.exists():
                raise Error(f"{folder} does not exist. Make a store with `mmbpe ingest`.")
            if not is_store(folder):
                raise Error(f"{folder} is not an mmbpe store. Make one with `mmbpe ingest`.")
            manifest = read_manifest(folder)
        if not manifest["complete"]:
            raise Error(
                f"{folder} is not finished: an ingest is still running or was stopped. "
                "Wait for it, or run `mmbpe ingest` again, with any bad file mended or left out."
            )
        return cls(folder, manifest)

    def __fspath__(self) -> str:
        return os.fspath(self._folder)

    def __repr__(self) -> str:
        return f"Store.open({str(self.path)!r})"


def is_store(path: Path) -> bool:
    """Whether `path` is a store, whole or not."""
    manifest = path / MANIFEST
    if (path / DATABASE).exists():
        return True
    if not manifest.is_file():
        return False
    with manifest.open("rb") as file:
        return f'"{STORE.name}"'.encode() in file.read(100)


def read_manifest(folder: Path) -> Json:
    if not (folder / MANIFEST).is_file():
        raise STORE.damaged(folder / MANIFEST, "the file is missing")
    return STORE.read(folder / MANIFEST)


def pages_of(store: Store) -> Iterator[WordList]:
    for chunk in store._chunks:
        yield from chunk.read(store._chunk_folder)


def describe_store(store: Store) -> Json:
    manifest = read_manifest(store._folder)
    return {
        "kind": "store",
        "format_version": STORE.version,
        "documents": store.documents,
        "bytes": store.bytes,
        "words": store.words,
        "distinct_words": store.distinct_words,
        "skipped": store.skipped,
        "replaced": manifest["read"]["replaced"],
        "longest_word": max((chunk.longest_word for chunk in store._chunks), default=0),
        "splitting": store._rules.describe(),
        "special_tokens": [token.content for token in store._rules.added_tokens if token.special],
        "files": manifest["inputs"]["count"],
        "reading": manifest["settings"]["reading"],
        "inputs": manifest["inputs"]["files"],
        "disk_bytes": manifest["database"]["size"] + sum(chunk.size for chunk in store._chunks),
    }


def verify_store(path: Path) -> list[Error]:
    """An error for each damaged file."""
    manifest = read_manifest(Store.open(path).path)
    files = [(path / DATABASE, manifest["database"])]
    files += [(path / CHUNKS / chunk["name"], chunk) for chunk in manifest["chunks"]]
    faults = []
    for file, expected in files:
        try:
            STORE.check_file(file, expected["size"], expected["checksum"])
        except Error as fault:
            faults.append(fault)
    return faults
