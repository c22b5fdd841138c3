"""The one writer of a store. It keeps the manifest true wherever it is stopped."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from itertools import groupby, islice, starmap
from pathlib import Path
from typing import NamedTuple

from mmbpe.corpus.account import Account
from mmbpe.errors import Error, warn
from mmbpe.jobs import JOURNAL
from mmbpe.jobs.journal import Journal, Output
from mmbpe.runtime.files import make_folder, move
from mmbpe.runtime.integrity import Damaged, Json
from mmbpe.runtime.pool.pool import Pool
from mmbpe.store.chunks import Chunk
from mmbpe.store.contents import is_store, read_manifest
from mmbpe.store.removal import remove_chunks, remove_spills, remove_store
from mmbpe.store.sealing import seal
from mmbpe.store.store_layout import (
    CHUNKS,
    DATABASE,
    MANIFEST,
    MOST_FILES_LISTED,
    MOST_TEXT_BYTES,
    SEALED,
    SPILLS,
    STORE,
    spill_path,
)
from mmbpe.store.store_settings import first_difference
from mmbpe.store.word_spills import WordSpill

_DIGEST_MODULUS = 1 << 128
_LATEST_INPUTS = "latest inputs"


class Input(NamedTuple):
    path: str  # for a part of a stream, the stream's name
    size: int
    digest: int  # the sum of its pieces' digests
    is_stream: bool


class StoreWriter:
    """A task's counts lie in a spill until sealing sums them into the next generation of chunks."""

    def __init__(self, folder: Path, settings: Json, journal: Journal, manifest: Json) -> None:
        self.folder, self.journal, self._settings = folder, journal, settings
        self._is_complete: bool = manifest["complete"]
        self._sealed: Json = journal.note(SEALED) or {"generation": 0, "chunks": [], "read": {}}
        if self.generation < manifest.get("generation", 0):
            raise STORE.damaged(journal.path, f"it is older than {MANIFEST}")
        self._listed = manifest.get("inputs")
        self.spills = {
            output.task: output
            for output in journal.outputs()
            if output.facts["generation"] == self.generation
        }
        self.word_bytes = sum(chunk.word_bytes for _, chunk in self._chunks())
        self.word_bytes += sum(output.facts["word_bytes"] for output in self.spills.values())

    @property
    def generation(self) -> int:
        """How many times the store has been sealed."""
        return int(self._sealed["generation"])

    def check_files(self) -> None:
        """Refuse a damaged chunk. What a damaged spill held can be counted again."""
        for folder, chunk in self._chunks():
            chunk.check(folder)
        for output in list(self.spills.values()):
            try:
                STORE.check_file(spill_path(self.folder, output), output.size, output.checksum)
            except Damaged as damage:
                self.forget(output.task)
                warn(
                    f"{damage.fault} It held counts of {output.facts['name']}, and perhaps of the "
                    "inputs after it. Those that are given again are counted again."
                )

    def accept(self, output: Output, path: Path) -> None:
        if self.word_bytes + output.facts["word_bytes"] > MOST_TEXT_BYTES:
            raise Error(
                f"{output.facts['name']}: the counts add up to more than 64 bits hold. "
                "Divide them all by a common factor."
            )
        self._mark_unfinished()
        (self.folder / SPILLS).mkdir(exist_ok=True)
        move(path, spill_path(self.folder, output))
        self.spills[output.task] = output
        self.word_bytes += output.facts["word_bytes"]

    def forget(self, task: str) -> None:
        self.journal.forget(task)
        self.word_bytes -= self.spills.pop(task).facts["word_bytes"]

    def inputs(self) -> Iterator[Input]:
        for location, group in groupby(self.journal.entries(), lambda entry: entry.location):
            digest = 0
            for entry in group:
                digest = (digest + int(entry.digest, 16)) % _DIGEST_MODULUS
            yield Input(entry.result or location, entry.source_size, digest, bool(entry.result))

    def seal(self, pool: Pool, scratch: Path, *, show_progress: bool) -> None:
        """Sum any spills into new chunks. That also replaces a damaged word index."""
        if not self.spills and self._is_indexed():
            return
        self._mark_unfinished()
        sealed = self._seal_spills(pool, scratch, show_progress)
        (read := self.unsealed_account()).add(self._sealed["read"])
        self._sealed = {"generation": self.generation + 1, "read": read.to_json(), **sealed}
        self.journal.write_note(SEALED, self._sealed)
        self.spills = {}

    def unsealed_account(self) -> Account:
        read = Account()
        for output in self.spills.values():
            read.add(output.facts["read"])
        return read

    def finish(self, shard_of: str | None, inputs: str | None, unread: Account) -> None:
        """`shard_of` identifies a sharded corpus, and `inputs` the versions of this run's.

        `unread` has the files that this run passed over.
        """
        listing = self._listing()
        if not self._is_complete or listing != self._listed:  # an input may have moved
            self._describe(shard_of, listing, unread)
        if inputs:
            self.journal.write_note(_LATEST_INPUTS, inputs)

    def was_finished_with(self, inputs: str) -> bool:
        """Whether nothing is left to do for these inputs, without a look at any of their rows."""
        return (
            self._is_complete and self.journal.note(_LATEST_INPUTS) == inputs and self._is_indexed()
        )

    def _describe(self, shard_of: str | None, listing: Json, unread: Account) -> None:
        for folder, sealed in self._sealed_stores():
            remove_chunks(folder, keep=sealed["chunks"])
        remove_spills(self.folder)
        common = {"complete": True, "settings": self._settings, "shard_of": shard_of}
        common["unread"] = unread.to_json()
        self._write_manifests(common | {"generation": self.generation, "inputs": listing})
        self._is_complete = True

    def _write_manifests(self, common: Json) -> None:
        STORE.write(self.folder / MANIFEST, common | self._sealed)

    def _sealed_stores(self) -> list[tuple[Path, Json]]:
        """Each folder that has chunks, with the record of them."""
        return [(self.folder, self._sealed)]

    def _seal_spills(self, pool: Pool, scratch: Path, show_progress: bool) -> Json:
        spills = [
            WordSpill(spill_path(self.folder, each), 0, each.size) for each in self.spills.values()
        ]
        sums = (
            self.generation + 1,
            spills,
            [chunk for _, chunk in self._chunks()],
            self.word_bytes,
        )
        return asdict(seal(self.folder, *sums, pool, scratch, show_progress=show_progress))

    def _chunks(self) -> Iterator[tuple[Path, Chunk]]:
        for folder, sealed in self._sealed_stores():
            yield from ((folder / CHUNKS, Chunk(**chunk)) for chunk in sealed["chunks"])

    def _is_indexed(self) -> bool:
        return self.generation > 0 and all(starmap(self._has_index, self._sealed_stores()))

    @staticmethod
    def _has_index(folder: Path, sealed: Json) -> bool:
        if index := sealed.get("index"):
            with suppress(Damaged):
                STORE.check_file(folder / DATABASE, index["size"], index["checksum"])
                return True
        return False

    def _listing(self) -> Json:
        listed = islice(self.inputs(), MOST_FILES_LISTED)
        count = total = 0
        for output in self.journal.outputs():
            count += output.facts["files"]
            total = (total + output.facts["digests"]) % _DIGEST_MODULUS
        files = [
            {"path": path, "size": size, "digest": f"{digest:032x}"}
            for path, size, digest, _ in listed
        ]
        return {"count": count, "digest": f"{total:032x}", "files": files}

    def _mark_unfinished(self) -> None:
        if self._is_complete:
            write_unfinished(self.folder, self._settings, self.generation)
            self._is_complete = False


def write_unfinished(folder: Path, settings: Json, generation: int = 0, **more: object) -> Json:
    manifest = {"complete": False, "settings": settings, "generation": generation, **more}
    STORE.write(folder / MANIFEST, manifest)
    return manifest


@contextmanager
def writing(
    folder: Path, settings: Json, scratch: Path, kind: type[StoreWriter]
) -> Iterator[StoreWriter]:
    """Hold the store's lock. A new store in which nothing got counted is removed again."""
    make_folder(folder)
    manifest = read_manifest(folder) if is_store(folder) else write_unfinished(folder, settings)
    if "group" in manifest:
        raise Error(f"{folder} was made by --group-by. To add to it, give -o {folder.parent}.")
    if difference := first_difference(manifest["settings"], settings):
        raise Error(
            f"{folder} was made with other settings: {difference}. "
            "Use the same ones, or pass --overwrite."
        )
    if manifest.get("format_version") == 1:
        from mmbpe.store.migration import migrate

        manifest = migrate(folder, manifest, scratch)
    if manifest.get("generation") and not (folder / JOURNAL).exists():
        raise STORE.damaged(folder / JOURNAL, "the file is missing")
    journal, is_empty = Journal(folder, STORE), False
    try:
        is_empty = not journal.path.exists()
        with journal.in_use(), journal.opened():
            writer = kind(folder, settings, journal, manifest)
            try:
                writer.check_files()
                yield writer
            finally:
                is_empty = not writer.generation and not writer.word_bytes
    except BaseException:
        if is_empty:
            remove_store(folder)
        raise
