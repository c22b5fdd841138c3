"""Which token files some names stand for. It goes by names alone, and opens none of them."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmbpe.corpus.account import SPLIT, Account
from mmbpe.corpus.formats.registry import kind_of
from mmbpe.corpus.layout import TRAIN, chosen_splits, split_of
from mmbpe.corpus.listing import Listing
from mmbpe.corpus.options import ReadOptions
from mmbpe.corpus.sources.remote.addresses import shown
from mmbpe.corpus.sources.source import Opened, Source
from mmbpe.errors import Error, UsageError
from mmbpe.runtime.replay import Replay

# By format, how the name of its file of ids ends, and those of the files that go with that.
SUFFIXES = {
    "megatron": (".bin", ".idx"),
    "datatrove": (".ds", ".ds.index", ".ds.loss", ".ds.metadata"),
    "nanogpt": (".bin",),
    "llmc": (".bin",),
    "parquet": (".parquet",),
}
_METADATA = ".ds.metadata"  # datatrove's merger also writes one, with no ids, for the whole folder


@dataclass(frozen=True, kw_only=True)
class FileSet(Source):
    """A file of ids with its sidecars. Its version changes with any of theirs."""

    ids: Source
    sidecars: dict[str, Source]  # by suffix
    suffix: str  # the first of a format's, or nothing for a name that tells no format

    def open(self, start: int = 0, end: int | None = None) -> Opened:
        return self.ids.open(start, end)

    def require_unchanged(self) -> None:
        for source in (self.ids, *self.sidecars.values()):
            source.require_unchanged()


class TokenListing(Listing):
    """Each of its sources is a `FileSet`."""

    def __init__(
        self,
        names: Sequence[str],
        format: str | None,
        options: ReadOptions,
        ignore: Sequence[Path],
        storage_options: Mapping[str, Any] | None,
    ) -> None:
        self.account, self._format = Account(), format
        files: dict[str, FileSet] = {}
        has_split = False
        for name in names:
            if not os.path.isfile(name) and os.path.isfile(os.path.expanduser(f"{name}.idx")):
                name += ".idx"  # Megatron's tools take the prefix
            # The texts beside token files have no say in their splits, but a dataset's card has.
            listing = Listing([name], ReadOptions(split="all"), ignore, storage_options)
            if (layout := listing.inputs[0].layout) and layout.cards:
                listing = Listing([name], options, ignore, storage_options)
                has_split |= not all(map(listing.lacks_split, options.splits))
            self.account.add(replace(listing.account, doubts={}))  # which are about text
            found = {each.location: each for each in self._file_sets(listing)}
            is_of_a_split = any(why.startswith(SPLIT) for why in listing.account.file_reasons)
            if not (found or is_of_a_split or name.endswith(_METADATA)):
                raise Error(
                    f"There is no {format or 'token'} file in {shown(name)}. Check the "
                    "path, or name the files themselves and their --format."
                )
            for file in self._of_splits(sorted(found.values(), key=_natural), options.splits):
                real = os.path.realpath(file.location)
                files.setdefault(real if os.path.exists(real) else file.location, file)
        self.files = list(files.values())
        if not options.splits:
            _refuse_mixed_splits(self.files)
        elif self.files:
            self.files = list(self._of_splits(self.files, options.splits, must=not has_split))
        self._found = Replay(self.files)

    def _file_sets(self, listing: Listing) -> Iterator[FileSet]:
        known = [SUFFIXES[self._format]] if self._format else SUFFIXES.values()
        for source in listing:
            if source.is_stream:
                raise UsageError(f"{source.name} can be read only once. Save it as a file.")
            name = source.name + ".parquet" * (kind_of(source.name).format == "parquet")
            suffixes = next((each for each in known if name.endswith(each)), ("",))
            if not suffixes[0] and not source.is_named:
                self.account.pass_over(source.name, f"no {self._format or 'token'} file")
                continue
            own = next(filter(name.endswith, suffixes))
            stem = name.removesuffix(own)
            found = {own: source}
            for suffix in suffixes:
                if suffix != own and (other := source.beside(os.path.basename(stem + suffix))):
                    found[suffix] = replace(other, name=stem + suffix, is_named=source.is_named)
            if ids := found.pop(suffixes[0], None):
                sidecars = {suffix: found[suffix] for suffix in sorted(found)}
                others = (part for end, each in sidecars.items() for part in (end, *each.version))
                yield FileSet(
                    name=ids.name,
                    location=ids.location,
                    size=ids.size,
                    version=(*ids.version, *others),
                    is_named=source.is_named,
                    ids=ids,
                    sidecars=sidecars,
                    suffix=suffixes[0],
                )
            elif own != _METADATA:
                raise Error(
                    f"{stem + suffixes[0]} is missing, and {source.name} holds no ids. Copy both "
                    "into one folder."
                )

    def _of_splits(
        self, files: list[FileSet], asked: Sequence[str], *, must: bool = False
    ) -> Iterator[FileSet]:
        """Files of one split are all taken, unless they `must` be of one that is asked for."""
        splits = _splits_of(files)
        chosen = set(splits)
        if len(chosen) > 1 or must:
            chosen = chosen_splits(chosen, asked, _folder_of(files) or os.curdir)
        for file, split in zip(files, splits, strict=True):
            if split in chosen:
                yield file
            else:
                self.account.pass_over(file.name, SPLIT + split)


def _natural(file: FileSet) -> list[str | int]:
    return [int(p) if at % 2 else p for at, p in enumerate(re.split(r"([0-9]+)", file.name))]


def _folder_of(files: list[FileSet]) -> str:
    """`commonpath` takes neither addresses nor a mix of relative and absolute paths."""
    names = [file.name.replace(os.sep, "/") for file in files]
    return os.path.commonprefix(names).rpartition("/")[0]  # noqa: RUF071


def _splits_of(files: list[FileSet]) -> list[str]:
    start = len(_folder_of(files))
    return [split_of(file.name[start:].replace(os.sep, "/")) or TRAIN for file in files]


def _refuse_mixed_splits(files: list[FileSet]) -> None:
    """A shell expands `data/*` to the files of every split."""
    examples = dict(zip(_splits_of(files), files, strict=True))
    if len(examples) > 1:
        first, second, *_ = examples.values()
        raise UsageError(
            f"{first.name} and {second.name} are named for different splits. Choose one with "
            f"--split {min(examples)}, or pass --split all."
        )
