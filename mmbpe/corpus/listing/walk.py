"""Turns the inputs that a user names into sources, in a fixed order, without reading any."""

import fnmatch
import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import GeneratorType
from typing import TypeAlias, TypeVar, Union

from mmbpe.corpus.listing.data_files import DataFiles, Listed, is_side_file
from mmbpe.corpus.listing.file_types import kind_of
from mmbpe.corpus.listing.name_set import NameSet, name_set
from mmbpe.corpus.source import STANDARD_INPUT, LocalFile, Source, Stream
from mmbpe.corpus.statistics import ReadStatistics
from mmbpe.errors import Error
from mmbpe.runtime.files import explained_os_errors, user_path

_WILDCARD = re.compile(r"[*?[]")

Item = TypeVar("Item")
# A generator that yields another in place of calling it, so that a tree may be of any depth.
_Nested: TypeAlias = Iterator[Union[Item, "_Nested[Item]"]]


def is_stream(name: str) -> bool:
    """Whether an input can be read only once: standard input, a pipe or a device."""
    if name == STANDARD_INPUT:
        return True
    return os.path.exists(name) and not os.path.isfile(name) and not os.path.isdir(name)


def list_sources(
    inputs: Sequence[str], ignore: Sequence[Path], notes: ReadStatistics
) -> Iterator[Source]:
    """Each file once, however often it is named. `notes` gets what is passed over."""
    with name_set() as seen:
        walk = _Walk(seen, [folder.stat() for folder in ignore if os.path.isdir(folder)], notes)
        for name in inputs:
            with explained_os_errors(name):
                yield from _flattened(walk.input(name))


def _flattened(nested: _Nested[Item]) -> Iterator[Item]:
    stack = [nested]
    while stack:
        for item in stack[-1]:
            if isinstance(item, GeneratorType):
                stack.append(item)
                break
            yield item  # type: ignore[misc]
        else:
            stack.pop()


@dataclass
class _Walk:
    seen: NameSet  # real paths, of folders too, which ends a loop of links
    ignore: list[os.stat_result]
    notes: ReadStatistics

    def input(self, name: str) -> _Nested[Source]:
        if is_stream(name):
            if self.seen.add(name):
                label = "standard input" if name == STANDARD_INPUT else name
                yield Stream(name=label, location=name)
            return
        if name.startswith("~") and not os.path.exists(name):
            name = os.fspath(user_path(name))
        if os.path.exists(name):
            yield self._visit(name, os.path.realpath(name), os.stat(name), is_named=True)
        elif not _WILDCARD.search(name):
            raise Error(f"{name}: no such file or folder. Check the path.")
        else:
            matched = False
            for match in _flattened(self._matches("", Path(name).parts)):
                matched = True
                yield self._visit(match, os.path.realpath(match), os.stat(match))
            if not matched:
                raise Error(f"{name} matches no data file. Check the pattern.")

    def _visit(
        self,
        name: str,
        real: str,
        status: os.stat_result,
        *,
        is_named: bool = False,
        is_nested: bool = False,
        listed: Listed = None,
    ) -> _Nested[Source]:
        is_folder = stat.S_ISDIR(status.st_mode)
        if is_folder and self._is_ignored(status):
            self.notes.pass_over(f"{name} (this job's output)")
        elif is_nested and is_folder and _is_output(name):
            self.notes.pass_over(name)
        elif not self.seen.add(real):
            self.notes.pass_over(f"{name} (already read)")
        elif is_folder:
            yield self._entries(name, real, listed)
        elif is_named or (stat.S_ISREG(status.st_mode) and not kind_of(name).is_unreadable):
            yield LocalFile.of(name, status, is_named=is_named)
        else:
            self.notes.pass_over(name)

    def _entries(self, name: str, real: str, listed: Listed) -> _Nested[Source]:
        folder, real_folder = os.path.join(name, ""), os.path.join(real, "")
        absolute = os.path.join(os.path.abspath(name), "")
        with _listing(name, listed) as (entries, data):
            for entry in entries:
                path = folder + entry
                if not data.takes(entry):
                    self.notes.pass_over(path)
                elif stat.S_ISLNK((status := os.lstat(path)).st_mode):
                    target, below = os.path.realpath(path), data.below(entry)
                    yield self._visit(path, target, os.stat(path), is_nested=True, listed=below)
                elif not stat.S_ISREG(status.st_mode) or kind_of(entry).is_unreadable:
                    target, below = real_folder + entry, data.below(entry)
                    yield self._visit(path, target, status, is_nested=True, listed=below)
                elif self.seen.add(real_folder + entry):  # the usual case, so it takes no call
                    yield LocalFile.of(path, status, is_named=False, location=absolute + entry)
                else:
                    self.notes.pass_over(f"{path} (already read)")

    def _is_ignored(self, folder: os.stat_result) -> bool:
        return any(os.path.samestat(folder, ignored) for ignored in self.ignore)

    def _matches(self, folder: str, parts: Sequence[str]) -> _Nested[str]:
        """As `glob`, which holds a whole folder in memory and gives no fixed order."""
        if not parts or list(parts) == ["**"]:
            if os.path.exists(folder or os.curdir):
                yield folder or os.curdir
            return
        part, rest = parts[0], parts[1:]
        if not _WILDCARD.search(part) or os.path.exists(os.path.join(folder, part)):
            yield self._matches(os.path.join(folder, part), rest)
            return
        if not os.path.isdir(folder or os.curdir) or self._is_ignored(os.stat(folder or os.curdir)):
            return
        if part == "**":
            yield self._matches(folder, rest)
        with _listing(folder or os.curdir) as (entries, data):
            for entry in entries:
                path = os.path.join(folder, entry)
                if part == "**":
                    # A last part of * has already taken each folder here, with all that is in it.
                    if list(rest) != ["*"] and data.takes(entry) and not os.path.islink(path):
                        yield self._matches_unless_output(path, parts, data.outputs)
                elif fnmatch.fnmatch(entry, part):
                    if not is_side_file(entry) or (entry[0] == part[0] == "."):
                        yield self._matches_unless_output(path, rest, data.outputs)
                    elif not rest:
                        self.notes.pass_over(path)

    def _matches_unless_output(
        self, path: str, parts: Sequence[str], outputs: frozenset[str]
    ) -> _Nested[str]:
        """For a `path` that a wildcard found. `outputs` are the `output_entries` beside it."""
        is_folder = os.path.isdir(path)
        if parts and not is_folder:
            return
        if os.path.basename(path) in outputs or (is_folder and _is_output(path)):
            self.notes.pass_over(path)
        else:
            yield self._matches(path, parts)


@contextmanager
def _listing(folder: str, listed: Listed = None) -> Iterator[tuple[NameSet, DataFiles]]:
    def source_of(name: str) -> Source | None:
        path = os.path.join(folder, name)
        return LocalFile.of(path, os.stat(path)) if os.path.isfile(path) else None

    with name_set() as names:
        with os.scandir(folder) as entries:
            for entry in entries:
                names.add(entry.name)
        yield names, DataFiles.among(names, source_of, listed)


def _is_output(folder: str) -> bool:
    with _listing(folder) as (_, data):
        return data.is_output(os.path.basename(folder))
