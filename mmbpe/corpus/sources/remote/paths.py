"""An address that reads as a `Path` does, for what mmbpe has stored on a service."""

import errno
import io
import os
from collections.abc import Generator, Mapping
from contextlib import closing
from functools import lru_cache, partial
from pathlib import Path
from stat import S_IFREG
from typing import Any, NoReturn, cast

from mmbpe.corpus.sources.remote.addresses import Remote, protocol_of, shown
from mmbpe.corpus.sources.remote.client import ANY_VERSION, Client, NotFound, Stat
from mmbpe.corpus.sources.remote.services import Service, Services, shared_service
from mmbpe.corpus.sources.source import FileView
from mmbpe.errors import Error, UsageError
from mmbpe.runtime.files import StrPath, user_path
from mmbpe.runtime.sizes import KIB

_BLOCK_BYTES = 64 * KIB


def path_or_address(name: StrPath, storage_options: Mapping[str, Any] | None = None) -> Path:
    """A local path made absolute, or a `RemotePath`, which stands in for one that is only read."""
    if isinstance(name, RemotePath):
        return cast(Path, name)
    if not protocol_of(address := os.fspath(name)) or not isinstance(name, str):
        return user_path(name).resolve()
    service = shared_service(address, storage_options)
    # A client of the Hub stays at the commit that it first saw.
    is_hub = protocol_of(address) == "hf"
    client = (Services(storage_options).of(address) if is_hub else service).client
    shown_name, path = client.retrying(shown(address), partial(client.locate, address))
    return cast(Path, RemotePath(_Visit(service), shown_name.rstrip("/"), path))


class _Visit:
    """What the paths below one address share. Each file stays at the version first seen."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.stats: dict[str, Stat | None] = {}
        self._clients: dict[int, Client] = {}

    @property
    def client(self) -> Client:
        """It is held here, since `Service` keeps only the latest few."""
        if (process := os.getpid()) not in self._clients:
            self._clients[process] = self.service.client
        return self._clients[process]

    def __reduce__(self) -> tuple[Any, ...]:
        return _revisit, (self.service.address, self.service.options, dict(self.stats))


def _revisit(address: str, options: Mapping[str, Any], stats: dict[str, Stat | None]) -> _Visit:
    visit = _Visit(shared_service(address, options))
    visit.stats = stats
    return visit


class RemotePath(Remote):
    """It prints without its secrets, and whatever would take it for a local path is refused."""

    def __init__(self, visit: _Visit, address: str, path: str) -> None:
        self._visit, self._address, self._path = visit, address, path

    def __str__(self) -> str:
        return self._address

    def __repr__(self) -> str:
        return f"RemotePath({self._address!r})"

    def __fspath__(self) -> NoReturn:
        raise UsageError(
            f"{self} is remote, and this needs a local folder. For a cache, make one with "
            "`mmbpe export ADDRESS --format mmbpe -o FOLDER`."
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePath) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __truediv__(self, name: str) -> "RemotePath":
        path = self._client.below(self._path, name)
        return RemotePath(self._visit, f"{self._address}/{name}", path)

    @property
    def name(self) -> str:
        return self._address.rpartition("/")[2]

    @property
    def parent(self) -> "RemotePath":
        path, mark, query = self._path.partition("?" if protocol_of(self._path) else "\0")
        path = path.rstrip("/").rpartition("/")[0] + mark + query
        return RemotePath(self._visit, self._address.rpartition("/")[0], path)

    def exists(self) -> bool:
        return self._stat() is not None

    def is_file(self) -> bool:
        return (stat := self._stat()) is not None and not stat.is_folder

    def is_dir(self) -> bool:
        return (stat := self._stat()) is not None and stat.is_folder

    def stat(self) -> os.stat_result:
        """Only its kind and its size are filled in."""
        if not self.is_file():
            raise FileNotFoundError(errno.ENOENT, "No such file", self._address)
        if (size := self._file_stat().size) is None:
            size = sum(map(len, self.chunks()))
        return os.stat_result((S_IFREG, 0, 0, 0, 0, 0, size, 0, 0, 0))

    def names(self) -> list[str]:
        """Of the files in a folder."""
        entries = self._client.entries(self._path, self._address) if self.is_dir() else ()
        return [name for name, stat in entries if not stat.is_folder]

    def require_ranges(self) -> None:
        if not self._file_stat().has_ranges:
            raise Error(
                f"{self}: the server gives only whole files, and a cache is read in small ranges. "
                "Use a server that honours Range, or copy the folder."
            )

    def chunks(self, start: int = 0, stop: int | None = None) -> Generator[bytes]:
        stat = self._file_stat()
        size = 1 << 62 if stat.size is None else stat.size
        stop = size if stop is None else min(stop, size)
        return self._client.fetch(self._address, self._path, stat, start, stop)

    def read_bytes(self) -> bytes:
        return b"".join(self.chunks())

    def read_any_version(self, size: int, start: int, stop: int) -> bytes:
        """In one request, with no look at the file first. The caller must check the bytes."""
        stat = Stat(False, size, ANY_VERSION)
        return b"".join(self._client.fetch(self._address, self._path, stat, start, stop))

    def open(self, mode: str, buffering: int = -1) -> io.IOBase:
        """Without buffering it is one stream, from the first byte. With, it can seek."""
        assert mode == "rb"
        return _Blocks(self) if buffering else _Stream(self.chunks())

    @property
    def _client(self) -> Client:
        return self._visit.client

    @property
    def _key(self) -> tuple[object, str]:
        return self._visit, self._path

    def _file_stat(self) -> Stat:
        if (stat := self._stat()) is None or stat.is_folder:
            raise NotFound(f"{self}: no such file. Check the address.")
        return stat

    def _stat(self) -> Stat | None:
        stats, client = self._visit.stats, self._client
        if self._path not in stats:
            try:
                stat = client.retrying(self._address, partial(client.stat, self._path))
            except NotFound:
                stat = None
            stats.setdefault(self._path, stat)
        return stats[self._path]


@lru_cache(64)
def _block(path: RemotePath, number: int) -> bytes:
    return b"".join(path.chunks(number * _BLOCK_BYTES, (number + 1) * _BLOCK_BYTES))


class _Blocks(FileView):
    """For the small reads of a search, which the next search repeats."""

    def __init__(self, path: RemotePath) -> None:
        super().__init__(path.stat().st_size)
        self._path = path

    def read(self, size: int = -1) -> bytes:
        start = self._position
        stop = self._position = self._size if size < 0 else min(start + size, self._size)
        if stop - start > _BLOCK_BYTES:
            return b"".join(self._path.chunks(start, stop))
        numbers = range(start // _BLOCK_BYTES, -(-stop // _BLOCK_BYTES))
        data = b"".join([_block(self._path, number) for number in numbers])
        return data[start % _BLOCK_BYTES :][: stop - start]


class _Stream(io.RawIOBase):
    def __init__(self, chunks: Generator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(filter(None, self._chunks), b""))
        size = min(len(rest), len(buffer))
        buffer[:size], self._rest = rest[:size], rest[size:]
        return size

    def close(self) -> None:
        with closing(self._chunks):
            super().close()
