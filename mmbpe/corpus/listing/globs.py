"""Globs over any `Folder`. Libraries hold all matches in memory, or give them in no fixed order."""

import fnmatch
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import GeneratorType
from typing import TypeAlias, TypeVar, Union

from mmbpe.corpus.listing.data_files import DataFiles, Listed
from mmbpe.corpus.listing.folders import Folder, Listing, Reached
from mmbpe.corpus.source import Source

WILDCARD = re.compile(r"[*?[]")

Item = TypeVar("Item")
# A generator that yields another in place of calling it, so that a tree may be of any depth.
Nested: TypeAlias = Iterator[Union[Item, "Nested[Item]"]]


def flattened(nested: Nested[Item]) -> Iterator[Item]:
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
def data_in(folder: Folder, listed: Listed = None) -> Iterator[tuple[Listing, DataFiles]]:
    with folder.listing() as listing:

        def source_of(name: str) -> Source | None:
            found = (node for node, _ in _if_there(listing, name) if isinstance(node, Source))
            return next(found, None)

        yield listing, DataFiles.among(listing.names, source_of, listed)


def is_output(folder: Folder, data: DataFiles) -> bool:
    return data.is_output(re.split(r"[/\\]", folder.name.rstrip("/"))[-1])


@dataclass
class Glob:
    is_ignored: Callable[[Folder], bool]
    pass_over: Callable[[str], None]

    def matches(self, reached: Reached, parts: Sequence[str]) -> Nested[Reached]:
        folder = reached[0]
        if not parts or (list(parts) == ["**"] and isinstance(folder, Folder)):
            yield reached
            return
        if not isinstance(folder, Folder):
            return
        part, rest = parts[0], parts[1:]
        if not WILDCARD.search(part):
            yield from (self.matches(child, rest) for child in folder.child(part))
            return
        if self.is_ignored(folder):
            return
        if part == "**":
            yield self.matches(reached, rest)
        with data_in(folder) as (listing, data):
            if listing.names.note(part) is not None:  # the name only looks like a pattern
                yield from (self.matches(child, rest) for child in listing.reach(part))
                return
            for entry in listing.names:
                if part == "**":
                    # A last part of * has already taken each folder here, with all that is in it.
                    if list(rest) != ["*"] and data.allows(entry):
                        for child in _if_there(listing, entry):
                            if child[1].startswith(folder.real + entry):  # else it is a link
                                yield self._unless_output(child, parts, entry in data.outputs)
                elif fnmatch.fnmatch(entry, part):
                    if data.allows(entry) or entry[0] == part[0] in "._":
                        for child in _if_there(listing, entry):
                            yield self._unless_output(child, rest, entry in data.outputs)
                    elif not rest:
                        self.pass_over(folder.path_of(entry))

    def _unless_output(
        self, reached: Reached, parts: Sequence[str], is_ours: bool
    ) -> Nested[Reached]:
        """For what a wildcard found."""
        node = reached[0]
        if isinstance(node, Folder):
            with data_in(node) as (_, data):
                is_ours |= is_output(node, data)
        elif parts:
            return
        if is_ours:
            self.pass_over(node.name)
        else:
            yield self.matches(reached, parts)


def _if_there(listing: Listing, name: str) -> list[Reached]:
    try:
        return listing.reach(name)
    except OSError:  # a link that leads nowhere
        return []
