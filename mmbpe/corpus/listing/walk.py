"""Turns the inputs that a user names into sources, in a fixed order, without reading their text."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmbpe.corpus.listing.data_files import Listed
from mmbpe.corpus.listing.file_types import kind_of
from mmbpe.corpus.listing.folders import Folder, Reached, reach_path
from mmbpe.corpus.listing.globs import WILDCARD, Glob, Nested, data_in, flattened, is_output
from mmbpe.corpus.listing.name_set import NameSet, name_set
from mmbpe.corpus.remote.addresses import protocol_of, shown
from mmbpe.corpus.source import STANDARD_INPUT, Source, Stream
from mmbpe.corpus.statistics import ReadStatistics
from mmbpe.errors import Error
from mmbpe.runtime.files import explained_os_errors, user_path

if TYPE_CHECKING:
    from mmbpe.corpus.remote.services import Services


def is_stream(name: str) -> bool:
    """Whether an input can be read only once: standard input, a pipe or a device."""
    if name == STANDARD_INPUT:
        return True
    return os.path.exists(name) and not os.path.isfile(name) and not os.path.isdir(name)


def list_sources(
    inputs: Sequence[str],
    ignore: Sequence[Path],
    notes: ReadStatistics,
    storage_options: Mapping[str, Any] | None = None,
) -> Iterator[Source]:
    """Each file once, however often it is named. `notes` gets what is passed over."""
    with name_set() as files, name_set() as folders:
        ignored = [folder.stat() for folder in ignore if os.path.isdir(folder)]
        walk = _Walk(files, folders, ignored, notes, storage_options)
        for name in inputs:
            with explained_os_errors(shown(name)):
                yield from flattened(walk.input(name))


@dataclass
class _Walk:
    files: NameSet  # the real paths met so far
    folders: NameSet  # likewise, which ends a loop of links
    ignore: list[os.stat_result]
    notes: ReadStatistics
    storage_options: Mapping[str, Any] | None
    # Until a file is named, matched or linked to, each is met only in its folder, and so only once.
    may_repeat: bool = False

    def input(self, name: str) -> Nested[Source]:
        if protocol_of(name):
            yield self._address(name)
        elif is_stream(name):
            if self.files.add(name):
                label = "standard input" if name == STANDARD_INPUT else name
                yield Stream(name=label, location=name)
        else:
            yield self._path(name)

    def _path(self, name: str) -> Nested[Source]:
        if name.startswith("~") and not os.path.exists(name):
            name = os.fspath(user_path(name))
        if os.path.exists(name):
            yield from (self._visit(*found) for found in reach_path(name, is_named=True))
        elif not WILDCARD.search(name):
            raise Error(f"{name}: no such file or folder. Check the path.")
        else:
            anchor, parts = Path(name).anchor, Path(name).parts
            yield self._matches(name, reach_path(anchor)[0], parts[bool(anchor) :])

    def _address(self, address: str) -> Nested[Source]:
        from mmbpe.corpus.remote.client import NotFound
        from mmbpe.corpus.remote.objects import RemoteFolder

        place = RemoteFolder.at(self._services.of(address), address)
        parts = place.parts_from_wildcard()
        try:
            if not re.search(r"[*?]", "".join(parts)):  # brackets may be part of a name
                found = place.found(is_named=True)
                yield self._visit(*found)
                return
        except NotFound:
            if not parts:
                raise
        folder = place.ancestor(len(parts))
        yield self._matches(place.name, (folder, folder.real), parts)

    @cached_property
    def _services(self) -> "Services":
        from mmbpe.corpus.remote.services import Services

        return Services(self.storage_options)

    def _matches(self, name: str, start: Reached, parts: Sequence[str]) -> Nested[Source]:
        matched = False
        for match in flattened(Glob(self._is_ignored, self.notes.pass_over).matches(start, parts)):
            matched = True
            yield self._visit(*match)
        if not matched:
            raise Error(f"{shown(name)} matches no data file. Check the pattern.")

    def _visit(
        self, node: Source | Folder, real: str, listed: Listed = None, *, is_nested: bool = False
    ) -> Nested[Source]:
        if isinstance(node, Folder):
            yield self._folder(node, listed, is_nested=is_nested)
            return
        self.may_repeat = True
        file_type = kind_of(node.name).type
        if not self.files.add(real):
            self.notes.pass_over(f"{node.name} (already read)")
        elif file_type and file_type.name == "zip":
            from mmbpe.corpus.archives.zip import folder_in

            yield self._folder(folder_in(node, real), listed, is_nested=False)
        elif node.is_named or not file_type or file_type.role not in ("container", "binary"):
            yield node
        else:
            self.notes.pass_over(node.name)

    def _folder(self, folder: Folder, listed: Listed, *, is_nested: bool) -> Nested[Source]:
        if self._is_ignored(folder):
            self.notes.pass_over(f"{folder.name} (this job's output)")
            return
        with data_in(folder, listed) as (listing, data):
            if is_nested and is_output(folder, data):
                self.notes.pass_over(folder.name)
                return
            if not self.folders.add(folder.real):
                self.notes.pass_over(f"{folder.name} (already read)")
                return
            for entry in listing.names:
                found = listing.reach(entry) if data.takes(entry) else ()
                if not found:
                    self.notes.pass_over(folder.path_of(entry))
                for node, real in found:
                    is_usual = not self.may_repeat and real == folder.real + entry
                    if is_usual and not kind_of(entry).is_unreadable:  # so it takes no call
                        self.files.add_later(real)
                        yield node  # type: ignore[misc]  # a folder's real path ends otherwise
                    else:
                        yield self._visit(node, real, data.below(entry), is_nested=True)

    def _is_ignored(self, folder: Folder) -> bool:
        status = folder.status
        return bool(status and any(os.path.samestat(status, ignored) for ignored in self.ignore))
