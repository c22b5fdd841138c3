"""A cache's record of itself, and the checks of its files against that record."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from mmbpe.cache import layout
from mmbpe.cache.segment import Run, Segment
from mmbpe.corpus.account import Account
from mmbpe.corpus.sources.remote.addresses import is_remote
from mmbpe.errors import Error
from mmbpe.runtime.arrays import id_dtype
from mmbpe.runtime.integrity import Damaged, Json

LENGTH = np.dtype("<u4")

_SEGMENTS_LOOKED_AT = 64  # enough to see a copy that is unfinished


@dataclass(frozen=True, kw_only=True)
class Manifest:
    identity: str  # a checksum of all that decides the ids; but for a view, the name has its start
    encoding_key: str
    fingerprint: str
    tokenizer: str | None  # where it was loaded from, for people to read
    vocab_size: int
    bos_id: int | None
    eos_id: int | None  # the tokenizer's end token, whether or not it was added
    add_bos: bool
    add_eos: bool
    allow_special: bool | list[str]
    special_tokens: Json | None  # their `counts` in the text and its `documents`, if counted
    compressed: bool
    chat: Json | None  # how conversations were rendered; such a cache has a loss mask
    inputs: list[str]  # the first few, as they were given
    reading: Json
    shard: Json | None  # `index` and `count`, and the `job` that all its shards have in common
    statistics: Json
    dropped_bytes: int
    token_lengths_checksum: str
    sources: Json | None  # the size and checksum of sources.bin, which version 1 has not
    runs: list[Run]
    portable: bool = False  # its segments lie in its own folder
    view: Json | None = None  # in place of runs: its `bases`, its `index` and its `selection`

    @property
    def is_older(self) -> bool:
        """Whether a release before 0.3.0 encoded it."""
        return self.special_tokens is None

    @property
    def account(self) -> Account:
        return Account.from_json(self.statistics)

    @property
    def dtype(self) -> np.dtype[Any]:
        return id_dtype(self.vocab_size)

    @property
    def has_mask(self) -> bool:
        """An import may have one without being of chats."""
        if self.view:
            return bool(self.view["has_mask"])
        return self.chat is not None or any(segment.has_mask for segment in self.segments)

    @cached_property
    def segments(self) -> list[Segment]:
        return list(dict.fromkeys(run.segment for run in self.runs))

    @cached_property
    def tokens(self) -> int:
        return int(self.view["tokens"]) if self.view else sum(run.tokens for run in self.runs)

    @cached_property
    def documents(self) -> int:
        return int(self.view["documents"]) if self.view else sum(run.documents for run in self.runs)

    @property
    def own_files(self) -> dict[str, Json]:
        """By name, the `size` and the `checksum` of each that lies beside the manifest."""
        if self.view:
            return {layout.DOCUMENTS: self.view["index"]}
        size = self.vocab_size * LENGTH.itemsize
        files = {
            layout.TOKEN_LENGTHS: {"size": size, "checksum": self.token_lengths_checksum},
            layout.SOURCES: self.sources,
        }
        return {name: about for name, about in files.items() if about}

    @property
    def disk_bytes(self) -> int:
        """Of its ids, or of a view's index."""
        return int(self.view["index"]["size"]) if self.view else sum(s.size for s in self.segments)

    def bases(self, cache: Path) -> list[Path]:
        """The caches that hold the ids of a view."""
        return [cache.parent / base["path"] for base in self.view["bases"]] if self.view else []

    def segment_folder(self, cache: Path) -> Path:
        if self.portable:
            return cache / layout.OWN_SEGMENTS
        return layout.KeyFolder(cache.parent, self.encoding_key).segments

    def write(self, cache: Path) -> None:
        """Into a folder that is yet to be given its name."""
        record = {_key_of(field.name): getattr(self, field.name) for field in fields(self)}
        numbers = {segment: number for number, segment in enumerate(self.segments)}
        record |= {
            "dtype": self.dtype.name,
            "has_mask": self.has_mask,
            "tokens": self.tokens,
            "documents": self.documents,
            "runs": [(numbers[run.segment], *run[1:]) for run in self.runs],
            "segments": [segment._asdict() for segment in self.segments],
        }
        indent = 1 if len(self.runs) <= 1000 else None  # nobody reads a longer one by eye
        with (cache / layout.MANIFEST).open("w", encoding="ascii", newline="\n") as file:
            json.dump(layout.FORMAT.record_of(record), file, indent=indent)  # never whole in memory

    @classmethod
    def read(cls, cache: Path) -> "Manifest":
        if not (cache / layout.MANIFEST).is_file():
            if is_remote(cache):
                raise Error(
                    f"{cache} is not a token cache: it has no {layout.MANIFEST}. Check the "
                    "address, and that `mmbpe export --format mmbpe` has finished."
                )
            if layout.has_cache_files(cache):
                raise layout.FORMAT.damaged(cache / layout.MANIFEST, "the file is missing")
            raise Error(f"{cache} is not a token cache. Give the path that `mmbpe encode` printed.")
        record: Json = {"portable": False}
        record |= dict.fromkeys(("sources", "chat", "special_tokens", "view"))
        record |= layout.FORMAT.read(cache / layout.MANIFEST)
        segments, runs = record["segments"], record["runs"]
        for place, segment in enumerate(segments):  # in place, so that no list is held twice
            segments[place] = Segment(**segment)
        for place, (number, *bounds) in enumerate(runs):
            runs[place] = Run(segments[number], *bounds)
        return cls(**{field.name: record[_key_of(field.name)] for field in fields(cls)})

    def check_for_use(self, cache: Path, *, thoroughly: bool) -> None:
        """Refuse a damaged cache at the cost of a `stat` a segment, and note the use.

        The manifest's time is that of the last check of all segments. Only one written to since
        then is read. Unless `thoroughly`, none is where the time cannot be set, so that this would
        recur; and of many segments that are checked as they are read, only a few are looked at.
        """
        folder = self.segment_folder(cache)
        if self.runs and not folder.is_dir():
            raise Damaged(
                f"The ids of {cache} belong in {folder}, which is missing. "
                "To move a cache, use `mmbpe export --format mmbpe`, and copy all that it writes."
            )
        checked = (cache / layout.MANIFEST).stat().st_mtime_ns
        read_changed = thoroughly or os.access(cache / layout.MANIFEST, os.W_OK)
        files = [(cache / name, it["size"], it["checksum"]) for name, it in self.own_files.items()]
        step = len(self.segments) // _SEGMENTS_LOOKED_AT + 1
        is_partial = not thoroughly and step > 1 and all(each.checks_size for each in self.segments)
        segments = (
            (each.path_in(folder), each.size, None if is_partial else each.checksum)
            for each in self.segments[:: -step if is_partial else 1]
        )
        for path, size, checksum in chain(files, segments):
            written = layout.FORMAT.check_file(path, size).st_mtime_ns
            if (read_changed and written >= checked) or path.name == layout.TOKEN_LENGTHS:
                layout.FORMAT.check_file(path, size, checksum)
        with suppress(OSError):
            if is_partial:
                (cache / layout.LAST_USE).touch()
            else:
                os.utime(cache / layout.MANIFEST)


def _key_of(field: str) -> str:
    return {"encoding_key": "family", "statistics": "tally"}.get(field, field)
