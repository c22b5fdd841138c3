"""The writer of `ingest --group-by`: a store for each value, and one journal for them all."""

import re
import shutil
import unicodedata
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from urllib.parse import quote

from mmbpe.corpus.statistics import ReadStatistics
from mmbpe.errors import Error
from mmbpe.jobs.journal import Output
from mmbpe.runtime import progress
from mmbpe.runtime.files import make_folder
from mmbpe.runtime.integrity import Json, checksum
from mmbpe.runtime.pool.pool import Pool
from mmbpe.store.chunks import Chunk
from mmbpe.store.contents import is_store, read_manifest
from mmbpe.store.group_counting import refuse_too_many_groups
from mmbpe.store.sealing import seal
from mmbpe.store.store_layout import GROUPS, MANIFEST, STORE, spill_path
from mmbpe.store.word_spills import WordSpill
from mmbpe.store.writer import StoreWriter, write_unfinished

# What every file system takes as it is, and no shell or option parser takes for something else.
_PLAIN_NAME = re.compile(r"\w([\w .+#@=-]*[\w+#@=-])?")
_DEVICE_NAME = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_LONGEST_NAME = 100  # bytes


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

    def folder_names(self) -> dict[str, str]:
        return {value: group["folder"] for value, group in self._groups.items()}

    @cached_property
    def _values(self) -> set[str]:
        return {*self._groups}.union(*(output.facts["groups"] for output in self.spills.values()))

    @property
    def _root(self) -> Path:
        """A replacement lies one folder deeper."""
        return next(
            path.parent for path in (self.folder, self.folder.parent) if path.name == GROUPS
        )

    @property
    def _groups(self) -> dict[str, Json]:
        groups: dict[str, Json] = self._sealed.get("groups", {})
        return groups

    def _sealed_stores(self) -> list[tuple[Path, Json]]:
        return [(self._root / group["folder"], group) for group in self._groups.values()]

    def _seal_spills(self, pool: Pool, scratch: Path, show_progress: bool) -> Json:
        groups = dict(self._groups)
        names = (path.name for path in self._root.iterdir() if not _is_group_store(path))
        taken = {*map(_folded, (*names, *(group["folder"] for group in groups.values())))}
        with progress.show_progress("Sealing", len(self._values), "stores", enabled=show_progress):
            for value in sorted(self._values):
                new: Json = {"chunks": [], "read": {}}
                old = groups.get(value) or {"folder": folder_name(value, taken), **new}
                groups[value] = self._seal_group(value, old, pool, scratch)
                progress.advance(1)
        return {"groups": dict(sorted(groups.items()))}

    def _seal_group(self, value: str, old: Json, pool: Pool, scratch: Path) -> Json:
        folder, older = self._root / old["folder"], [Chunk(**chunk) for chunk in old["chunks"]]
        spills, read = [], ReadStatistics.from_json(old["read"])
        word_bytes = sum(chunk.word_bytes for chunk in older)
        for output in self.spills.values():
            if section := output.facts["groups"].get(value):
                start, end, more_word_bytes, documents, size = section
                spills.append(WordSpill(spill_path(self.folder, output), start, end))
                word_bytes += more_word_bytes
                read.add(ReadStatistics(documents=documents, bytes=size))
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
        # A shard may lack a value, so the stores of one value cannot be checked for a missing one.
        settings = self._settings | {"reading": self._settings["reading"] | {"shard": None}}
        for value, group in self._groups.items():
            own = {"group": value, "settings": settings, "shard_of": None}
            STORE.write(self._root / group["folder"] / MANIFEST, common | group | own)
        folders = {group["folder"] for group in self._groups.values()}
        for path in self._root.iterdir():
            if path.name not in folders and _is_group_store(path):  # of what was overwritten
                shutil.rmtree(path)
        STORE.write(self.folder / MANIFEST, common)


def _is_group_store(path: Path) -> bool:
    with suppress(Error):
        return not path.is_symlink() and is_store(path) and "group" in read_manifest(path)
    return False
