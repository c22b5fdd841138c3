"""Turns the inputs that a user names into sources, in a fixed order, without reading their text.

Libraries for globs hold all matches in memory, or give them in no fixed order, so the walk is ours.
"""

import fnmatch
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from types import GeneratorType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar, Union

from mmbpe.corpus.account import SPLIT, Account
from mmbpe.corpus.context import pass_over_type
from mmbpe.corpus.copies import first_name_in, is_packed_copy
from mmbpe.corpus.data_files import SIDE_FILE, DataFiles, Listed, listed_below
from mmbpe.corpus.formats.registry import FORMATS, kind_of
from mmbpe.corpus.layout import HELD_OUT, TRAIN, Layout, chosen_splits, is_among, split_of
from mmbpe.corpus.options import ReadOptions
from mmbpe.corpus.sources.folders import WILDCARD, Entries, Folder, Reached, reach_path
from mmbpe.corpus.sources.name_set import NameSet, name_set
from mmbpe.corpus.sources.remote.addresses import protocol_of, shown
from mmbpe.corpus.sources.source import STANDARD_INPUT, Source, Stream
from mmbpe.errors import Error
from mmbpe.runtime.files import explained_os_errors, user_path
from mmbpe.runtime.replay import Replay

if TYPE_CHECKING:
    from mmbpe.corpus.sources.remote.services import Services

Item = TypeVar("Item")
# A generator that yields another in place of calling it, so that a tree may be of any depth.
_Nested: TypeAlias = Iterator[Union[Item, "_Nested[Item]"]]

_READ = "already read"


def is_stream(name: str) -> bool:
    """Whether an input can be read only once: standard input, a pipe or a device."""
    if name == STANDARD_INPUT:
        return True
    return os.path.exists(name) and not os.path.isfile(name) and not os.path.isdir(name)


@dataclass
class _Input:
    """What one name stands for."""

    layout: Layout | None = None  # none for a file
    root: int = 0  # the length of what its sources' names have before their paths inside it
    sources: int = 0


class Listing:
    """The sources of all inputs. Each file is there once, however often it is named."""

    def __init__(
        self,
        names: Sequence[str],
        options: ReadOptions,
        ignore: Sequence[Path] = (),
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """`ignore` names the job's own outputs, which may lie among the inputs."""
        self.account = Account()  # of what is passed over
        self.inputs: list[_Input] = []
        self._options = options
        self._found = Replay(self._walk(names, ignore, storage_options)).drawn()
        if not all(each.layout is None or each.layout.takes_all for each in self.inputs):
            self._found = Replay(self._taken(self._found)).drawn()

    def __iter__(self) -> Iterator[Source]:
        return iter(self._found)

    def lacks_split(self, split: str) -> bool:
        """Inputs without splits count as `train`, as in `datasets`."""
        layouts = (each.layout for each in self.inputs)
        return not any(is_among(split, (each and each.splits) or {TRAIN}) for each in layouts)

    def _walk(
        self, names: Sequence[str], ignore: Sequence[Path], storage: Mapping[str, Any] | None
    ) -> Iterator[Source]:
        with name_set() as files, name_set() as folders:
            ignored = [os.path.realpath(path) for path in ignore]
            walk = _Walk(files, folders, ignored, self.account, self._options, storage)
            for name in names:
                with explained_os_errors(shown(name)):
                    walk.current = found = _Input()
                    self.inputs.append(found)
                    first_tar = None
                    for source in _flattened(walk.input(name)):
                        found.sources += 1
                        if found.layout:
                            role = found.layout.see(_inside(source.name, found.root), source.size)
                            if role == "archive" and not first_tar and kind_of(source.name).is_tar:
                                first_tar = source
                        yield source
                    if found.layout:
                        self._decide(found.layout, first_tar)

    def _decide(self, layout: Layout, tar: Source | None) -> None:
        if tar:
            from mmbpe.corpus.formats.tar import holds_samples
        layout.decide(has_sample_shards=bool(tar and holds_samples(tar, self._options)))
        if layout.warning:
            self.account.warn("splits", layout.warning)

    def _taken(self, found: Replay[Source]) -> Iterator[Source]:
        sources = iter(found)
        for each in self.inputs:
            for source in islice(sources, each.sources):
                if each.layout is None or each.layout.takes_all:
                    yield source
                    continue
                reason, is_document = each.layout.verdict(_inside(source.name, each.root))
                if reason:
                    self.account.pass_over(source.name, reason)
                else:
                    yield replace(source, is_document=True) if is_document else source


def _inside(name: str, root: int) -> str:
    return name[root:].replace(os.sep, "/")


def _flattened(nested: _Nested[Item]) -> Iterator[Item]:
    stack = [nested]
    while stack:
        for item in stack[-1]:
            if type(item) is GeneratorType:
                stack.append(item)
                break
            yield item  # type: ignore[misc]
        else:
            stack.pop()


@contextmanager
def _data_in(folder: Folder) -> Iterator[tuple[Entries, DataFiles]]:
    with folder.entries() as entries:
        yield entries, DataFiles.among(entries.names, entries.file)


class _Card(NamedTuple):
    """What a dataset lists inside a folder, and the splits of it that are read."""

    listed: Listed
    chosen: set[str]

    def reason_against(self, entry: str, *, is_file: bool = False) -> str | None:
        splits = listed_below(self.listed, entry, is_file=is_file)
        if self.chosen.intersection(splits):
            return None
        return SPLIT + min(splits) if splits else "not in the dataset's card"

    def below(self, entry: str) -> "_Card":
        return _Card(listed_below(self.listed, entry), self.chosen)


@dataclass
class _Walk:
    files: NameSet  # the real paths met so far
    folders: NameSet  # likewise, which ends a loop of links
    ignore: list[str]
    account: Account
    options: ReadOptions
    storage_options: Mapping[str, Any] | None
    current: _Input = field(default_factory=_Input)
    # Until a file is named, matched or linked to, each is met only in its folder, and so only once.
    may_repeat: bool = False

    def input(self, name: str) -> _Nested[Source]:
        if protocol_of(name):
            yield self._address(name)
        elif not is_stream(name):
            yield self._path(name)
        elif self.files.add(name):
            yield Stream(name="standard input" if name == STANDARD_INPUT else name, location=name)

    def _path(self, name: str) -> _Nested[Source]:
        path = user_path(name)  # which refuses an address that pathlib has folded
        name = os.fspath(path) if name.startswith("~") and not os.path.exists(name) else name
        if os.path.exists(name):
            yield from (self._named(*found) for found in reach_path(name, is_named=True))
        elif not WILDCARD.search(name):
            raise Error(f"{name}: no such file or folder. Check the path.")
        else:
            anchor, parts = Path(name).anchor, Path(name).parts
            yield self._glob(name, reach_path(anchor)[0], parts[bool(anchor) :])

    def _address(self, address: str) -> _Nested[Source]:
        from mmbpe.corpus.sources.remote.client import NotFound
        from mmbpe.corpus.sources.remote.objects import RemoteFolder

        place = RemoteFolder.at(self._services.of(address), address)
        parts = place.parts_from_wildcard()
        try:
            if not re.search(r"[*?]", "".join(parts)):  # brackets may be part of a name
                found = place.found(is_named=True)
                yield self._named(*found)
                return
        except NotFound:
            if not parts:
                raise
        folder = place.ancestor(len(parts))
        yield self._glob(place.name, (folder, folder.real), parts)

    @cached_property
    def _services(self) -> "Services":
        from mmbpe.corpus.sources.remote.services import Services

        return Services(self.storage_options)

    @property
    def _names_splits(self) -> bool:
        return self.options.splits not in ((), (HELD_OUT,))

    def _lay_out(self, name: str, root: str) -> None:
        options = self.options
        has_columns = options.format and "column" in FORMATS[options.format].options
        asks_columns = options.columns or options.records or options.where or options.group_by
        wants = "records" if has_columns or asks_columns else "text" if options.format else None
        self.current.layout = Layout(name, options.splits, wants)  # type: ignore[arg-type]
        self.current.root = len(root)

    def _named(self, node: Source | Folder, real: str) -> _Nested[Source]:
        if isinstance(node, Folder) or kind_of(node.name).is_zip:
            root = node.path_of("") if isinstance(node, Folder) else f"{node.name}/"
            self._lay_out(node.name, root)
        elif self._names_splits and (split := split_of(os.path.basename(node.name))):
            self._lay_out(node.name, os.path.dirname(node.name))  # as a shell expands `data/*`
            assert self.current.layout
            self.current.layout.splits.add(split)
            self.current.layout.cards = ("",)
            if not any(asked == "all" or is_among(asked, [split]) for asked in self.options.splits):
                self.account.pass_over(node.name, SPLIT + split)
                return
        yield self._visit(node, real)

    def _glob(self, name: str, start: Reached, parts: Sequence[str]) -> _Nested[Source]:
        fixed = next(at for at, part in enumerate(parts) if WILDCARD.search(part))
        assert isinstance(start[0], Folder)
        self._lay_out(shown(name), start[0].path_of("".join(f"{part}/" for part in parts[:fixed])))
        matched = False
        for match in _flattened(self._matches(start, parts)):
            matched = True
            yield self._visit(*match)
        if not matched:
            raise Error(f"{shown(name)} matches no data file. Check the pattern.")

    def _matches(self, reached: Reached, parts: Sequence[str]) -> _Nested[Reached]:
        folder = reached[0]
        if not parts or (list(parts) == ["**"] and isinstance(folder, Folder)):
            yield reached
            return
        if not isinstance(folder, Folder):
            return
        part, rest = parts[0], parts[1:]
        if not WILDCARD.search(part):
            yield from (self._matches(child, rest) for child in folder.child(part))
            return
        if self._is_ignored(folder.real):
            return
        if part == "**":
            yield self._matches(reached, rest)
        with _data_in(folder) as (entries, data):
            if part in entries.names:  # the name only looks like a pattern
                yield from (self._matches(child, rest) for child in entries.reach(part))
                return
            for entry in entries.names:
                if part == "**":
                    # A last part of * has already taken each folder here, with all that is in it.
                    if list(rest) != ["*"] and not data.reason_against(entry):
                        for child in entries.reach_if_there(entry):
                            is_link = not child[1].startswith(folder.real + entry)
                            if isinstance(child[0], Folder) and not is_link:
                                yield self._matches(child, parts)
                elif fnmatch.fnmatch(entry, part):
                    reason = data.reason_against(entry)
                    is_asked = entry[0] == part[0] in "._" and not entry.startswith(".mmbpe-")
                    is_packed = not rest and not reason and kind_of(entry).is_packed
                    if is_packed and self._is_copy(folder, entries, entry, part, None):
                        continue
                    if not reason or (reason == SIDE_FILE and is_asked):
                        yield from (self._matches(c, rest) for c in entries.reach_if_there(entry))
                    elif not rest:
                        self.account.pass_over(folder.path_of(entry), reason)

    def _visit(
        self, node: Source | Folder, real: str, card: _Card | None = None
    ) -> _Nested[Source]:
        if self._is_ignored(real) and not (isinstance(node, Source) and node.is_named):
            self.account.pass_over(node.name, "this job's output")
            return
        if isinstance(node, Folder):
            yield self._folder(node, card)
            return
        self.may_repeat = True
        found = kind_of(node.name).type
        if not self.files.add(real):
            self.account.pass_over(node.name, _READ)
        elif kind_of(node.name).is_zip:
            from mmbpe.corpus.sources.zip import folder_in

            yield self._folder(folder_in(node, real), card)
        elif node.is_named or not found or found.role not in ("container", "binary"):
            yield node
        else:
            pass_over_type(self.account, node.name, found)

    def _folder(self, folder: Folder, card: _Card | None) -> _Nested[Source]:
        if not self.folders.add(folder.real):
            self.account.pass_over(folder.name, _READ)
            return
        with _data_in(folder) as (entries, data):
            card = self._card_of(folder, data.listed) if data.listed else card
            for entry in entries.names:
                reason = data.reason_against(entry) or (card and card.reason_against(entry))
                if not (found := () if reason else entries.reach(entry)):
                    self.account.pass_over(folder.path_of(entry), reason or "not a file")
                for node, real in found:
                    is_file, kind = isinstance(node, Source), kind_of(entry)
                    if card and (reason := card.reason_against(entry, is_file=is_file)):
                        self.account.pass_over(node.name, reason)
                    elif kind.is_packed and self._is_copy(folder, entries, entry, "*", card):
                        continue
                    elif self.may_repeat or kind.is_unreadable or real != folder.real + entry:
                        yield self._visit(node, real, card and card.below(entry))
                    elif not self._is_ignored(real):  # the usual file, which takes no call
                        self.files.add_later(real)
                        yield node  # type: ignore[misc]  # a folder's real path ends otherwise

    def _card_of(self, folder: Folder, listed: Listed) -> _Card:
        if not (splits := listed.keys() - {""}):
            return _Card(listed, {""})
        assert self.current.layout
        self.current.layout.splits |= splits
        self.current.layout.cards += (_inside(folder.path_of(""), self.current.root),)
        return _Card(listed, {"", *chosen_splits(splits, self.options.splits, folder.name)})

    def _is_copy(
        self, folder: Folder, entries: Entries, entry: str, pattern: str, card: _Card | None
    ) -> bool:
        """Passes `entry` over if it is a packed copy of what else in `folder` matches `pattern`."""
        stem = entry.rpartition(".")[0]
        others = [
            unpacked
            for name in {stem: None, stem.removesuffix(".tar"): None}
            if name in entries.names and fnmatch.fnmatch(name, pattern)
            if not (card and card.reason_against(name))
            for unpacked, _ in entries.reach_if_there(name)
        ]
        may_be_spread = kind_of(entry).is_zip and pattern == "*" and not card
        if not (others or may_be_spread) or not (packed := entries.file(entry)):
            return False
        if may_be_spread and first_name_in(packed) in entries.names:  # as `unzip` leaves it
            others.append(folder)
        if is_copy := any(is_packed_copy(packed, unpacked) for unpacked in others):
            self.account.pass_over(packed.name, "packed copy of another")
        return is_copy

    def _is_ignored(self, real: str) -> bool:
        return real.rstrip(os.sep) in self.ignore
