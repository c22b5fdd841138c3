"""What the walk sees of a folder, be it on a disk, on a server or in an archive."""

import json
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from mmbpe.corpus.listing.name_set import NameSet, name_set
from mmbpe.corpus.source import LocalFile, Source

# A file or a folder, and its real path, which is the same however it was reached.
Reached: TypeAlias = "tuple[Source | Folder, str]"


class Listing(NamedTuple):
    names: NameSet
    # What a name stands for: nothing for a device, and in a bucket maybe a file and a folder.
    reach: Callable[[str], list[Reached]]


class Folder(ABC):
    name: str  # for messages
    real: str  # ends with a separator
    status: os.stat_result | None = None

    @abstractmethod
    def listing(self) -> AbstractContextManager[Listing]: ...

    def child(self, entry: str) -> list[Reached]:
        """As `Listing.reach`, for a name that may not be there."""
        with self.listing() as listing:
            return listing.reach(entry)

    def path_of(self, entry: str) -> str:
        return self.name + entry if self.name.endswith("/") else f"{self.name}/{entry}"


class LocalFolder(Folder):
    def __init__(self, name: str, real: str, status: os.stat_result) -> None:
        """An empty `name` is the working folder."""
        self.name, self.real, self.status = name, os.path.join(real, ""), status
        self._prefix = os.path.join(name, "")
        self._absolute = os.path.join(os.path.abspath(name), "")

    @contextmanager
    def listing(self) -> Iterator[Listing]:
        with name_set() as names:
            with os.scandir(self.name or os.curdir) as entries:
                names.update(map(attrgetter("name"), entries))
            yield Listing(names, self._reach)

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
            folder = LocalFolder(path, self.real + entry, status)
            return [(folder, folder.real)]
        return reach_path(path)


def reach_path(path: str, *, is_named: bool = False) -> list[Reached]:
    """Through any links."""
    status, real = os.stat(path or os.curdir), os.path.realpath(path)
    if stat.S_ISDIR(status.st_mode):
        folder = LocalFolder(path, real, status)
        return [(folder, folder.real)]
    is_file = stat.S_ISREG(status.st_mode)
    return [(LocalFile.of(path, status, is_named=is_named), real)] if is_file else []


@contextmanager
def noted_listing(
    entries: Iterable[tuple[str, Any]], reached: Callable[[str, Any], Reached]
) -> Iterator[Listing]:
    """For a folder that tells all about its entries as it lists them, in notes that fit JSON.

    A folder's entry may end with a slash, to tell it from a file of the same name.
    """
    with name_set() as names:
        for entry, note in entries:
            names.add_note(entry.removesuffix("/") or "/", json.dumps([entry, note]) + "\n")

        def reach(name: str) -> list[Reached]:
            notes = sorted({*(names.note(name) or "").splitlines()})  # a page may come twice
            return [reached(*json.loads(note)) for note in notes]

        yield Listing(names, reach)
