"""What the walk sees of a folder, be it on a disk, on a server or in an archive."""

import json
import os
import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from mmbpe.corpus.sources.name_set import NameSet, name_set
from mmbpe.corpus.sources.source import LocalFile, Source

WILDCARD = re.compile(r"[*?[]")

# A file or a folder, and its real path, which is the same however it was reached.
Reached: TypeAlias = "tuple[Source | Folder, str]"


class Entries(NamedTuple):
    names: NameSet
    # What a name stands for: nothing for a device, and in a bucket maybe a file and a folder.
    reach: Callable[[str], list[Reached]]

    def reach_if_there(self, name: str) -> list[Reached]:
        try:
            return self.reach(name)
        except OSError:  # a link that leads nowhere
            return []

    def file(self, name: str) -> Source | None:
        return next((n for n, _ in self.reach_if_there(name) if isinstance(n, Source)), None)


class Folder(ABC):
    name: str  # for messages
    real: str  # ends with a separator

    @abstractmethod
    def entries(self) -> AbstractContextManager[Entries]: ...

    def child(self, entry: str) -> list[Reached]:
        """As `Entries.reach`, for a name that may not be there."""
        with self.entries() as entries:
            return entries.reach(entry)

    def path_of(self, entry: str) -> str:
        return self.name + entry if self.name.endswith("/") else f"{self.name}/{entry}"


class LocalFolder(Folder):
    def __init__(self, name: str, real: str) -> None:
        """An empty `name` is the working folder."""
        self.name, self.real = name, os.path.join(real, "")
        self._prefix = os.path.join(name, "")
        self._absolute = os.path.join(os.path.abspath(name), "")

    @contextmanager
    def entries(self) -> Iterator[Entries]:
        with name_set() as names:
            with os.scandir(self.name or os.curdir) as entries:
                names.update(map(attrgetter("name"), entries))
            yield Entries(names, self._reach)

    def child(self, entry: str) -> list[Reached]:
        return reach_path(path) if os.path.exists(path := self.path_of(entry)) else []

    def path_of(self, entry: str) -> str:
        return self._prefix + entry

    def _reach(self, entry: str) -> list[Reached]:
        path = self._prefix + entry
        status = os.lstat(path)
        if stat.S_ISREG(status.st_mode):
            file = LocalFile.of(path, status, is_named=False, location=self._absolute + entry)
            return [(file, self.real + entry)]
        if stat.S_ISDIR(status.st_mode):
            folder = LocalFolder(path, self.real + entry)
            return [(folder, folder.real)]
        return reach_path(path)


def reach_path(path: str, *, is_named: bool = False) -> list[Reached]:
    """Through any links."""
    status, real = os.stat(path or os.curdir), os.path.realpath(path)
    if stat.S_ISDIR(status.st_mode):
        folder = LocalFolder(path, real)
        return [(folder, folder.real)]
    is_file = stat.S_ISREG(status.st_mode)
    return [(LocalFile.of(path, status, is_named=is_named), real)] if is_file else []


@contextmanager
def noted_entries(
    entries: Iterable[tuple[str, Any]], reached: Callable[[str, Any], Reached]
) -> Iterator[Entries]:
    """For a folder that tells all about its entries as it lists them, in notes that fit JSON.

    A folder's entry may end with a slash, to tell it from a file of the same name.
    """
    with name_set() as names:
        for entry, note in entries:
            names.add_note(entry.removesuffix("/") or "/", json.dumps([entry, note]) + "\n")

        def reach(name: str) -> list[Reached]:
            notes = sorted({*(names.note(name) or "").splitlines()})  # a page may come twice
            return [reached(*json.loads(note)) for note in notes]

        yield Entries(names, reach)
