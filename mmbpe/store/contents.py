"""What a finished store holds, as its manifest says."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mmbpe.corpus.account import Account
from mmbpe.errors import Error
from mmbpe.jobs import JOURNAL
from mmbpe.pretokenize.rules import SplitRules
from mmbpe.runtime.files import StrPath, explained_os_errors, user_path
from mmbpe.runtime.integrity import Json
from mmbpe.store.chunks import Chunk
from mmbpe.store.layout import CHUNKS, DATABASE, GROUPS, MANIFEST, MOST_FILES_LISTED, STORE
from mmbpe.store.words import WordList


@dataclass(frozen=True)
class Contents:
    folder: Path  # absolute
    rules: SplitRules
    settings: Json
    shard_of: str | None
    read: Account  # of all its inputs, with the files that the latest ingest passed over
    inputs: Json
    database: Json | None  # the size and checksum of the word index, which version 1 has not
    ledger: Json | None  # those of what it has in that place
    chunks: list[Chunk]
    group: str | None  # its value, if `--group-by` made it

    @classmethod
    def of(cls, path: StrPath, most_files: int = MOST_FILES_LISTED) -> "Contents":
        folder = user_path(path)
        with explained_os_errors(folder):
            if not folder.exists():
                raise Error(f"{folder} does not exist. Make a store with `mmbpe ingest`.")
            if (folder / GROUPS).is_dir():
                raise Error(
                    f"{folder} holds a store for each value. Name one, or all as {folder / '*'}."
                )
            if not is_store(folder):
                raise Error(f"{folder} is not an mmbpe store. Make one with `mmbpe ingest`.")
            manifest = read_manifest(folder)
        if not manifest["complete"]:
            raise Error(
                f"{folder} is not finished: an ingest is still running or was stopped. "
                "Wait for it, or run `mmbpe ingest` again, with any bad file mended or left out."
            )
        (read := Account.from_json(manifest["read"])).add(manifest.get("unread", {}))
        return cls(
            folder=folder.absolute(),
            rules=SplitRules.from_json(manifest["settings"]["rules"]),
            settings=manifest["settings"],
            shard_of=manifest["shard_of"],
            read=read,
            inputs=manifest["inputs"] | {"files": manifest["inputs"]["files"][:most_files]},
            database=manifest.get("index"),
            ledger=manifest.get("database"),
            group=manifest.get("group"),
            chunks=[Chunk(**chunk) for chunk in manifest["chunks"]],
        )

    @property
    def totals(self) -> dict[str, int]:
        return {
            "documents": self.read.documents,
            "bytes": self.read.bytes,
            "words": sum(chunk.words for chunk in self.chunks),
            "distinct_words": sum(chunk.distinct_words for chunk in self.chunks),
            "skipped": self.read.skipped,
        }

    def pages(self) -> Iterator[WordList]:
        for chunk in self.chunks:
            yield from chunk.read(self.folder / CHUNKS)


def is_store(path: Path) -> bool:
    """Whether `path` is a store, whole or not."""
    has_database = any((path / name).exists() for name in (DATABASE, JOURNAL))
    return has_database or STORE.is_named_in(path / MANIFEST)


def read_manifest(folder: Path) -> Json:
    if not (folder / MANIFEST).is_file():
        raise STORE.damaged(folder / MANIFEST, "the file is missing")
    return STORE.read(folder / MANIFEST, with_version=True)
