"""A service's objects as sources, and its prefixes as folders."""

import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, dropwhile, islice
from typing import IO, Any, ClassVar, cast

from mmbpe.corpus.sources.folders import WILDCARD, Entries, Folder, Reached, noted_entries
from mmbpe.corpus.sources.remote import downloads
from mmbpe.corpus.sources.remote.addresses import former_query, protocol_of, selecting_query, shown
from mmbpe.corpus.sources.remote.client import NotFound, Stat
from mmbpe.corpus.sources.remote.services import Service
from mmbpe.corpus.sources.source import Opened, Source
from mmbpe.runtime.integrity import json_checksum

_ENTRIES_KEPT = 2000


@dataclass(frozen=True, kw_only=True)
class RemoteFile(Source):
    """Each answer is checked against `version`, so there is nothing to ask after reading."""

    service: Service
    path: str = field(repr=False)  # as the client wants it, which may be with a signature
    stat: Stat
    link: str = field(default="", repr=False, compare=False)  # see `Client.link_to`
    window: ClassVar[int] = downloads.WINDOW_BYTES

    def open(self, start: int = 0, end: int | None = None) -> Opened:
        if not self.can_seek:  # a second request would begin at the first byte again
            end = self._target.size
        return cast(IO[bytes], downloads.DownloadedFile(self._target, start, end))

    def prefetch(self, start: int, end: int) -> bool:
        return downloads.prefetch(self._target, start, min(end, self.size))

    def beside(self, name: str) -> Source | None:
        folder = RemoteFolder(self.service, self.name, self.path).ancestor(1)
        return next((found for found, _ in folder.child(name) if isinstance(found, Source)), None)

    def handed_on(self) -> Source:
        link = self.service.client.link_to(self.path, self.stat)
        return replace(self, link=link) if link else self

    def sample(self) -> bytes:
        return self.stat.tag.encode()

    @property
    def former_location(self) -> str:
        query = self.path.partition("?")[2] if protocol_of(self.path) else ""
        return _location_of(self.name, former_query(query))

    @property
    def is_remote(self) -> bool:
        return True

    @property
    def can_seek(self) -> bool:
        return self.stat.has_ranges and not self.is_stream

    @property
    def memory(self) -> int:
        return self.service.kind.memory + downloads.DOWNLOAD_BYTES

    @property
    def _target(self) -> downloads.Fetchable:
        if self.link:
            self.service.client.take_link(self.path, self.stat, self.link)
        fetch = partial(self.service.client.fetch, self.name, self.path, self.stat)
        size = sys.maxsize if self.stat.size is None else self.stat.size
        return downloads.Fetchable((self.service.key, self.path, self.stat), size, fetch)


class RemoteFolder(Folder):
    def __init__(self, service: Service, name: str, path: str) -> None:
        self._service, self._path = service, path
        self._entries: list[tuple[str, Stat]] | None = None
        self._query = selecting_query(service.client.query_of(name, path))
        self.name, self.real = name, _location_of(name.rstrip("/"), self._query) + "/"

    @classmethod
    def at(cls, service: Service, address: str) -> "RemoteFolder":
        """Whether it is a folder, or there at all, is not asked."""
        client = service.client
        return cls(service, *client.retrying(shown(address), partial(client.locate, address)))

    def parts_from_wildcard(self) -> list[str]:
        """`["*", "a.txt"]` for `s3://bucket/web/*/a.txt`."""
        parts = self.name.rstrip("/").rpartition("://")[2].split("/")
        parts = parts[1:] if protocol_of(self._path) else parts  # a host may be in brackets
        return list(dropwhile(lambda part: not WILDCARD.search(part), parts))

    def ancestor(self, levels: int) -> "RemoteFolder":
        is_url = bool(protocol_of(self._path))
        path, mark, query = self._path.partition("?") if is_url else (self._path, "", "")
        name, path = ("/".join(x.rstrip("/").split("/")[:-levels]) for x in (self.name, path))
        return RemoteFolder(self._service, name, path + mark + query)

    def found(self, *, is_named: bool = False) -> Reached:
        """What really lies at this address. Raises `NotFound`."""
        client = self._service.client
        stat = client.retrying(self.name, partial(client.stat, self._path))
        return self._node(stat, is_named=is_named)

    def child(self, entry: str) -> list[Reached]:
        try:
            return [self._below(entry).found()]
        except NotFound:
            return []

    def entries(self) -> AbstractContextManager[Entries]:
        entries = self._entries
        if entries is None:  # a glob looks more than once
            fresh = self._service.client.entries(self._path, self.name)
            entries = list(islice(fresh, _ENTRIES_KEPT))
            if len(entries) == _ENTRIES_KEPT:
                return noted_entries(chain(entries, fresh), self._listed)
            self._entries = entries
        return noted_entries(entries, self._listed)

    def _listed(self, entry: str, stat: list[Any]) -> Reached:
        return self._below(entry)._node(Stat(*stat))

    def _below(self, entry: str) -> "RemoteFolder":
        path = self._service.client.below(self._path, entry)
        return RemoteFolder(self._service, self.path_of(entry), path)

    def _node(self, stat: Stat, *, is_named: bool = False) -> Reached:
        if stat.is_folder:
            return self, self.real
        # With no version, only its bytes can tell whether it is what an earlier job read.
        is_stream = stat.size is None or (not stat.tag and stat.size > 0)
        file = RemoteFile(
            name=self.name,
            location=_location_of(self.name, self._query),
            size=stat.size or 0,
            version=(stat.size or 0, stat.tag),
            is_named=is_named,
            is_stream=is_stream,
            service=self._service,
            path=self._path,
            stat=stat,
        )
        return file, file.location


def _location_of(name: str, query: list[tuple[str, str]]) -> str:
    """`get?id=1` and `get?id=2` are two files, though the query cannot be shown."""
    return f"{name}#{json_checksum(query)[:16]}" if query else name
