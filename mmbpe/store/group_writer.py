"""The writer of `ingest --group-by`: a store for each value, and one journal for them all."""

import re
import unicodedata
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from urllib.parse import quote

from mmbpe.corpus.account import Account
from mmbpe.errors import Error
from mmbpe.jobs.journal import Journal, Output
from mmbpe.runtime import progress
from mmbpe.runtime.files import make_folder, remove_if_empty
from mmbpe.runtime.integrity import Damaged, Json, checksum
from mmbpe.runtime.pool.pool import Pool
from mmbpe.store.chunks import Chunk
from mmbpe.store.contents import is_store, read_manifest
from mmbpe.store.group_counting import refuse_too_many_groups
from mmbpe.store.removal import remove_store
from mmbpe.store.sealing import seal
from mmbpe.store.store_layout import GROUPS, MANIFEST, NEW_GROUPS, STORE, spill_path
from mmbpe.store.word_spills import WordSpill
from mmbpe.store.writer import StoreWriter, write_unfinished

# What every file system takes as it is, and no shell or option parser takes for something else.
_PLAIN_NAME = re.compile(r"\w([\w .+#@=-]*[\w+#@=-])?")
_DEVICE_NAME = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_LONGEST_NAME = 100  # bytes
_FOLDERS = "folders"  # the journal's note of each value's folder, written before that is made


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
        return self.folder.parent if self.folder.name == GROUPS else self.folder / NEW_GROUPS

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
                spills.append(WordSpill(spill_path(self.folder, output), start, end))
                word_bytes += more_word_bytes
                read.add(Account(records=documents, documents=documents, bytes=size))
        if not spills and self._has_index(folder, old):
            return old
        make_folder(folder)
        write_unfinished(folder, self._settings, group=value)
        generation = self.generation + 1
        sealed = seal(
            folder, generation, spills, older, word_bytes, pool, scratch, show_progress=False
        )
        return old | {"read": read.to_json(), **asdict(sealed)}

    def _write_manifests(self, common: Json) -> None:
        for value, group in self.on_record().items():
            path = self._root / group["folder"]
            if value not in self._groups and _is_own(path, value, group):  # its input was left out
                remove_store(path)
                remove_if_empty(path)
        self.journal.write_note(_FOLDERS, {})
        # A shard may lack a value, so the stores of one value cannot be checked for a missing one.
        settings = self._settings | {"reading": self._settings["reading"] | {"shard": None}}
        for value, group in self._groups.items():
            own = {"group": value, "settings": settings, "shard_of": None}
            STORE.write(self._root / group["folder"] / MANIFEST, common | group | own)
        STORE.write(self.folder / MANIFEST, common)


def groups_on_record(folder: Path) -> dict[str, Json]:
    """The stores of the job whose journal is in `folder`, however damaged they are."""
    journal = Journal(folder, STORE)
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
        return is_on_record or not (is_store(path) or (path / MANIFEST).exists())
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
