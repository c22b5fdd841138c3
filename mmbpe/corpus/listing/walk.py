"""Turns the inputs that a user names into files, in a fixed order, without reading any."""

import fnmatch
import os
import re
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mmbpe.corpus.listing.file_names import is_side_file, kind_of
from mmbpe.corpus.listing.name_set import NameSet, name_set
from mmbpe.corpus.listing.outputs import is_output, output_entries
from mmbpe.corpus.statistics import ReadStatistics
from mmbpe.errors import Error
from mmbpe.runtime.files import explained_os_errors, user_path

STANDARD_INPUT = "-"

_SAMPLE_BYTES = 4096
_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class SourceFile:
    path: Path  # absolute
    name: str  # for messages
    size: int
    stamp: tuple[int, ...]  # size, mtime, ctime and inode: it changes when the content may have
    is_stream: bool = False
    is_named: bool = True  # by the user, rather than found in a folder or by a glob

    def sample(self) -> bytes:
        """A little of the start, the middle and the end. A stream has none to spare."""
        if self.is_stream:
            return b""
        last = max(self.size - _SAMPLE_BYTES, 0)
        with explained_os_errors(self.name), self.path.open("rb") as file:
            sample = b""
            for start in (0, last // 2, last):
                file.seek(start)
                sample += file.read(_SAMPLE_BYTES)
        return sample

    def require_unchanged(self) -> None:
        """Call after reading: what was read belongs to `stamp` only if that is still true."""
        with explained_os_errors(self.name):
            if not self.is_stream and _stamp_of(self.path.stat()) != self.stamp:
                raise Error(f"{self.name} changed while it was read. Wait until it is complete.")


def source_file(name: str, status: os.stat_result, *, is_named: bool = True) -> SourceFile:
    path = Path(os.path.abspath(name))
    return SourceFile(path, name, status.st_size, _stamp_of(status), is_named=is_named)


def _stamp_of(status: os.stat_result) -> tuple[int, ...]:
    return (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def is_stream(name: str) -> bool:
    """Whether an input can be read only once: standard input, a pipe or a device."""
    if name == STANDARD_INPUT:
        return True
    return os.path.exists(name) and not os.path.isfile(name) and not os.path.isdir(name)


def list_files(
    inputs: Sequence[str], ignore: Sequence[Path], notes: ReadStatistics
) -> Iterator[SourceFile]:
    """Each file once, however often it is named. `notes` gets what is passed over."""
    with name_set() as seen:
        walk = _Walk(seen, {os.path.realpath(folder) for folder in ignore}, notes)
        for name in inputs:
            with explained_os_errors(name):
                yield from walk.input(name)


@dataclass
class _Walk:
    seen: NameSet  # real paths, of folders too, which ends a loop of links
    ignore: set[str]
    notes: ReadStatistics

    def input(self, name: str) -> Iterator[SourceFile]:
        if is_stream(name):
            if self.seen.add(name):
                label = "standard input" if name == STANDARD_INPUT else name
                yield SourceFile(Path(name), label, 0, (), is_stream=True)
            return
        if name.startswith("~") and not os.path.exists(name):
            name = os.fspath(user_path(name))
        if os.path.exists(name):
            yield from self._visit(name, os.path.realpath(name), is_named=True)
        elif not _WILDCARD.search(name):
            raise Error(f"{name}: no such file or folder. Check the path.")
        else:
            matched = False
            for match in self._matches("", Path(name).parts):
                matched = True
                yield from self._visit(match, os.path.realpath(match))
            if not matched:
                raise Error(f"{name} matches no data file. Check the pattern.")

    def _visit(
        self, name: str, real: str, *, is_named: bool = False, is_nested: bool = False
    ) -> Iterator[SourceFile]:
        if real in self.ignore:
            self.notes.pass_over(f"{name} (this job's output)")
            return
        status = os.stat(name)
        if is_nested and stat.S_ISDIR(status.st_mode) and is_output(name):
            self.notes.pass_over(name)
        elif not self.seen.add(real):
            self.notes.pass_over(f"{name} (already read)")
        elif stat.S_ISDIR(status.st_mode):
            outputs = output_entries(name)
            for entry in _sorted_entries(name):
                path = os.path.join(name, entry)
                if is_side_file(entry) or entry in outputs:
                    self.notes.pass_over(path)
                elif os.path.islink(path):
                    yield from self._visit(path, os.path.realpath(path), is_nested=True)
                else:
                    yield from self._visit(path, os.path.join(real, entry), is_nested=True)
        elif is_named or (stat.S_ISREG(status.st_mode) and not kind_of(name).is_unreadable):
            yield source_file(name, status, is_named=is_named)
        else:
            self.notes.pass_over(name)

    def _matches(self, folder: str, parts: Sequence[str]) -> Iterator[str]:
        """As `glob`, which holds a whole folder in memory and gives no fixed order."""
        if not parts or list(parts) == ["**"]:
            if os.path.exists(folder or os.curdir):
                yield folder or os.curdir
            return
        part, rest = parts[0], parts[1:]
        if not _WILDCARD.search(part) or os.path.exists(os.path.join(folder, part)):
            yield from self._matches(os.path.join(folder, part), rest)
            return
        if not os.path.isdir(folder or os.curdir) or os.path.realpath(folder) in self.ignore:
            return
        if part == "**":
            yield from self._matches(folder, rest)
        outputs = output_entries(folder)
        for entry in _sorted_entries(folder or os.curdir):
            path = os.path.join(folder, entry)
            if part == "**":
                # A last part of * has already taken each folder here, with all that is in it.
                if list(rest) != ["*"] and not is_side_file(entry) and not os.path.islink(path):
                    yield from self._matches_unless_output(path, parts, outputs)
            elif fnmatch.fnmatch(entry, part):
                if not is_side_file(entry) or (entry[0] == part[0] == "."):
                    yield from self._matches_unless_output(path, rest, outputs)
                elif not rest:
                    self.notes.pass_over(path)

    def _matches_unless_output(
        self, path: str, parts: Sequence[str], outputs: frozenset[str]
    ) -> Iterator[str]:
        """For a `path` that a wildcard found. `outputs` are the `output_entries` beside it."""
        is_folder = os.path.isdir(path)
        if parts and not is_folder:
            return
        if os.path.basename(path) in outputs or (is_folder and is_output(path)):
            self.notes.pass_over(path)
        else:
            yield from self._matches(path, parts)


def _sorted_entries(folder: str) -> Iterator[str]:
    with name_set() as names:
        with os.scandir(folder) as entries:
            for entry in entries:
                names.add(entry.name)
        yield from names
