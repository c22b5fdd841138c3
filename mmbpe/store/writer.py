"""Writes a store, or one for each group, and keeps the manifest true wherever it is stopped."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import groupby, islice, starmap
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from mmbpe.corpus.account import Account
from mmbpe.errors import Error, warn
from mmbpe.jobs import JOURNAL
from mmbpe.jobs.journal import Journal, Output
from mmbpe.runtime import files, progress
from mmbpe.runtime.integrity import Damaged, Json, checksum
from mmbpe.runtime.pool.pool import Pool
from mmbpe.store import layout
from mmbpe.store.chunks import Chunk
from mmbpe.store.contents import is_store, read_manifest
from mmbpe.store.sealing import seal
from mmbpe.store.settings import first_difference
from mmbpe.store.word_counting import refuse_too_many_groups
from mmbpe.store.words import WordSpill

_DIGEST_MODULUS = 1 << 128
_LATEST_INPUTS = "latest inputs"
# What every file system takes as it is, and no shell or option parser takes for something else.
_PLAIN_NAME = re.compile(r"\w([\w .+#@=-]*[\w+#@=-])?")
_DEVICE_NAME = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_LONGEST_NAME = 100  # bytes
_FOLDERS = "folders"  # the journal's note of each value's folder, written before that is made
# A file is given its name before its record is written, so only the name can tell a stopped run's.
_CHUNK = re.compile(r"\d+-\d{3}\.npy\.zst")
_SPILL = re.compile(r"([0-9a-f]{16}|\d+)\.spill")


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
        self._sealed: Json = journal.note(layout.SEALED) or {
            "generation": 0,
            "chunks": [],
            "read": {},
        }
        if self.generation < manifest.get("generation", 0):
            raise layout.STORE.damaged(journal.path, f"it is older than {layout.MANIFEST}")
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
                layout.STORE.check_file(
                    layout.spill_path(self.folder, output), output.size, output.checksum
                )
            except Damaged as damage:
                self.forget(output.task)
                warn(
                    f"{damage.fault} It held counts of {output.facts['name']}, and perhaps of the "
                    "inputs after it. Those that are given again are counted again."
                )

    def accept(self, output: Output, path: Path) -> None:
        if self.word_bytes + output.facts["word_bytes"] > layout.MOST_TEXT_BYTES:
            raise Error(
                f"{output.facts['name']}: the counts add up to more than 64 bits hold. "
                "Divide them all by a common factor."
            )
        self._mark_unfinished()
        (self.folder / layout.SPILLS).mkdir(exist_ok=True)
        files.move(path, layout.spill_path(self.folder, output))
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
        self.journal.write_note(layout.SEALED, self._sealed)
        spent = [layout.spill_path(self.folder.absolute(), each) for each in self.spills.values()]
        self.spills = {}
        # Freeing a file takes time in proportion to its size, so the workers share that too.
        list(pool.map(files.delete, spent))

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
            for folder, sealed in self._sealed_stores():
                remove_chunks(folder, keep=sealed["chunks"])
            remove_spills(self.folder)
            common = {"complete": True, "settings": self._settings, "shard_of": shard_of}
            common["unread"] = unread.to_json()
            self._write_manifests(common | {"generation": self.generation, "inputs": listing})
            self._is_complete = True
        if inputs:
            self.journal.write_note(_LATEST_INPUTS, inputs)

    def was_finished_with(self, inputs: str) -> bool:
        """Whether nothing is left to do for these inputs, without a look at any of their rows."""
        return (
            self._is_complete and self.journal.note(_LATEST_INPUTS) == inputs and self._is_indexed()
        )

    def _write_manifests(self, common: Json) -> None:
        layout.STORE.write(self.folder / layout.MANIFEST, common | self._sealed)

    def _sealed_stores(self) -> list[tuple[Path, Json]]:
        """Each folder that has chunks, with the record of them."""
        return [(self.folder, self._sealed)]

    def _seal_spills(self, pool: Pool, scratch: Path, show_progress: bool) -> Json:
        spills = [
            WordSpill(layout.spill_path(self.folder, each), 0, each.size)
            for each in self.spills.values()
        ]
        generation, older = self.generation + 1, [chunk for _, chunk in self._chunks()]
        return seal(
            self.folder, generation, spills, older, self.word_bytes, pool, scratch, show_progress
        )

    def _chunks(self) -> Iterator[tuple[Path, Chunk]]:
        for folder, sealed in self._sealed_stores():
            yield from ((folder / layout.CHUNKS, Chunk(**chunk)) for chunk in sealed["chunks"])

    def _is_indexed(self) -> bool:
        return self.generation > 0 and all(starmap(self._has_index, self._sealed_stores()))

    @staticmethod
    def _has_index(folder: Path, sealed: Json) -> bool:
        if index := sealed.get("index"):
            with suppress(Damaged):
                layout.STORE.check_file(folder / layout.DATABASE, index["size"], index["checksum"])
                return True
        return False

    def _listing(self) -> Json:
        listed = islice(self.inputs(), layout.MOST_FILES_LISTED)
        count = total = 0
        for output in self.journal.outputs():
            count += output.facts["files"]
            total = (total + output.facts["digests"]) % _DIGEST_MODULUS
        inputs = [
            {"path": path, "size": size, "digest": f"{digest:032x}"}
            for path, size, digest, _ in listed
        ]
        return {"count": count, "digest": f"{total:032x}", "files": inputs}

    def _mark_unfinished(self) -> None:
        if self._is_complete:
            write_unfinished(self.folder, self._settings, self.generation)
            self._is_complete = False


def write_unfinished(folder: Path, settings: Json, generation: int = 0, **more: object) -> Json:
    manifest = {"complete": False, "settings": settings, "generation": generation, **more}
    layout.STORE.write(folder / layout.MANIFEST, manifest)
    return manifest


@contextmanager
def writing(
    folder: Path, settings: Json, scratch: Path, kind: type[StoreWriter]
) -> Iterator[StoreWriter]:
    """Hold the store's lock. A new store in which nothing got counted is removed again."""
    files.make_folder(folder)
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

        remove_spills(folder)
        generation = migrate(folder, manifest, scratch)
        if not manifest["complete"]:  # sealing replaces the ledger
            manifest = write_unfinished(folder, manifest["settings"], generation)
    if manifest.get("generation") and not (folder / JOURNAL).exists():
        raise layout.STORE.damaged(folder / JOURNAL, "the file is missing")
    journal, is_empty = Journal(folder, layout.STORE), False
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


def folder_name(value: str, taken: set[str]) -> str:
    """The value if it is a harmless name, else an escaped start of it with a hash: `..` gives
    `%2E%2E~8e5a3f0c`. `taken` has names as a file system that ignores letter case sees them."""
    data = value.encode(errors="surrogatepass")
    is_plain = _PLAIN_NAME.fullmatch(value) and not _DEVICE_NAME.fullmatch(value)
    name = value if is_plain and len(data) <= _LONGEST_NAME else None
    while name is None or _folded(name) in taken:
        start = quote(value[:20], safe="", errors="replace").replace(".", "%2E")[:60].lstrip("-~")
        name = f"{start or '_'}~{checksum(data := data + b'~')[:8]}"
    taken.add(_folded(name))
    return name


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKD", name).casefold()


class GroupWriter(StoreWriter):
    """For `--group-by`: a store for each value, and one journal for them all."""

    def accept(self, output: Output, path: Path) -> None:
        self._values |= output.facts["groups"].keys()
        refuse_too_many_groups(len(self._values), output.facts["name"])
        super().accept(output, path)

    def forget(self, task: str) -> None:
        super().forget(task)
        vars(self).pop("_values", None)

    def folder_names(self) -> dict[str, str]:
        return {value: group["folder"] for value, group in self._groups.items()}

    def on_record(self) -> dict[str, Json]:
        """By value, each store that was sealed or begun, or that the spills call for."""
        names = (self.journal.note(_FOLDERS) or {}) | self.folder_names()
        taken = {*map(_folded, names.values())}
        names |= {value: folder_name(value, taken) for value in sorted(self._values - {*names})}
        new: Json = {"chunks": [], "read": {}}
        return {value: {"folder": name, **new} for value, name in names.items()} | self._groups

    def dropped_from(self, root: Path, old: dict[str, Json]) -> list[str]:
        """The `old` stores that this replacement has none for. Refuses any other in its way."""
        by_name = {_folded(group["folder"]): (value, group) for value, group in old.items()}
        for value, group in self._groups.items():
            path, before = root / group["folder"], by_name.get(_folded(group["folder"]))
            if not (before and _is_own(path, *before)):
                _require_free(path, value, group)
        kept = {*self.folder_names().values()}
        return [
            group["folder"]
            for value, group in old.items()
            if group["folder"] not in kept and _is_own(root / group["folder"], value, group)
        ]

    @cached_property
    def _values(self) -> set[str]:
        return {*self._groups}.union(*(output.facts["groups"] for output in self.spills.values()))

    @property
    def _root(self) -> Path:
        """Where the stores lie. Those of a replacement are moved out of it once all are whole."""
        return (
            self.folder.parent
            if self.folder.name == layout.GROUPS
            else self.folder / layout.NEW_GROUPS
        )

    @property
    def _groups(self) -> dict[str, Json]:
        groups: dict[str, Json] = self._sealed.get("groups", {})
        return groups

    def _sealed_stores(self) -> list[tuple[Path, Json]]:
        return [(self._root / group["folder"], group) for group in self._groups.values()]

    def _seal_spills(self, pool: Pool, scratch: Path, show_progress: bool) -> Json:
        on_record, groups = self.on_record(), {}
        for value in self._values - self._groups.keys():
            _require_free(self._root / on_record[value]["folder"], value, on_record[value])
        self.journal.write_note(
            _FOLDERS, {value: each["folder"] for value, each in on_record.items()}
        )
        with progress.show_progress("Sealing", len(self._values), "stores", enabled=show_progress):
            for value in sorted(self._values):
                groups[value] = self._seal_group(value, on_record[value], pool, scratch)
                progress.advance(1)
        return {"groups": groups}

    def _seal_group(self, value: str, old: Json, pool: Pool, scratch: Path) -> Json:
        folder, older = self._root / old["folder"], [Chunk(**chunk) for chunk in old["chunks"]]
        spills, read = [], Account.from_json(old["read"])
        word_bytes = sum(chunk.word_bytes for chunk in older)
        for output in self.spills.values():
            if section := output.facts["groups"].get(value):
                start, end, more_word_bytes, documents, size = section
                spills.append(WordSpill(layout.spill_path(self.folder, output), start, end))
                word_bytes += more_word_bytes
                read.add(Account(records=documents, documents=documents, bytes=size))
        if not spills and self._has_index(folder, old):
            return old
        files.make_folder(folder)
        write_unfinished(folder, self._settings, group=value)
        sealed = seal(folder, self.generation + 1, spills, older, word_bytes, pool, scratch)
        return old | {"read": read.to_json(), **sealed}

    def _write_manifests(self, common: Json) -> None:
        for value, group in self.on_record().items():
            path = self._root / group["folder"]
            if value not in self._groups and _is_own(path, value, group):  # its input was left out
                remove_store(path)
                files.remove_if_empty(path)
        self.journal.write_note(_FOLDERS, {})
        # A shard may lack a value, so the stores of one value cannot be checked for a missing one.
        settings = self._settings | {"reading": self._settings["reading"] | {"shard": None}}
        for value, group in self._groups.items():
            own = {"group": value, "settings": settings, "shard_of": None}
            layout.STORE.write(self._root / group["folder"] / layout.MANIFEST, common | group | own)
        layout.STORE.write(self.folder / layout.MANIFEST, common)


def groups_on_record(folder: Path) -> dict[str, Json]:
    """The stores of the job whose journal is in `folder`, however damaged they are."""
    journal = Journal(folder, layout.STORE)
    if journal.path.exists():
        with suppress(Damaged), journal.in_use(), journal.opened():
            return GroupWriter(folder, {}, journal, {"complete": False}).on_record()
    if any(is_store(path) for path in folder.parent.iterdir() if path != folder):
        raise Error(
            f"{journal.path} is damaged or missing, and only it says which stores in "
            f"{folder.parent} are to be replaced. Move or delete them, or choose another --output."
        )
    return {}


def _is_own(path: Path, value: str, group: Json, *, is_on_record: bool = True) -> bool:
    """Whether `path` holds no store, or this one: as it was sealed, or as a stopped run left it."""
    if path.is_symlink() or path.is_file():
        return False
    try:
        manifest = read_manifest(path)
    except Damaged:
        return is_on_record or not (is_store(path) or (path / layout.MANIFEST).exists())
    except Error:
        return False
    is_as_sealed = not manifest["complete"] or manifest["chunks"] == group["chunks"]
    return manifest.get("group") == value and is_as_sealed


def _require_free(path: Path, value: str, group: Json) -> None:
    if not _is_own(path, value, group, is_on_record=False):
        raise Error(
            f"{path} is in the way of the store for {value!r}, and this job did not write it. "
            "Move it away and run the same command again; what was counted is kept."
        )


def remove_chunks(folder: Path, keep: Iterable[Json] = ()) -> None:
    files.delete_named(folder / layout.CHUNKS, _CHUNK, {chunk["name"] for chunk in keep})


def remove_spills(folder: Path) -> None:
    files.delete_named(folder / layout.SPILLS, _SPILL)


def remove_store(folder: Path) -> None:
    """All but the lock, the scratch folder and a user's own files. The manifest goes last."""
    remove_chunks(folder)
    remove_spills(folder)
    for path in Journal(folder, layout.STORE).files:
        files.delete(path)
    for name in (layout.DATABASE, f".{layout.MANIFEST}{files.PARTIAL_SUFFIX}", layout.MANIFEST):
        files.delete(folder / name)
