"""Sources: the only things that touch an input. Everything else asks one for bytes."""

import io
import os
import sys
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import IO, ClassVar, TypeAlias, TypeVar

from mmbpe.errors import Error
from mmbpe.runtime.files import delete, explained_os_errors
from mmbpe.runtime.interrupts import interruptible, open_interruptibly
from mmbpe.runtime.sizes import KIB

Opened: TypeAlias = AbstractContextManager[IO[bytes]]

Item = TypeVar("Item")

STANDARD_INPUT = "-"

_SAMPLE_BYTES = 4 * KIB
_NANOSECONDS = 10**9
# How long a file system may give two writes the same time: FAT's step, and above any system tick.
_COARSE_TICK, _FINE_TICK = 2 * _NANOSECONDS, 20_000_000


@dataclass(frozen=True, kw_only=True)
class Source(ABC):
    name: str  # for messages
    location: str  # the same in every run and on every node, such as an absolute path
    size: int
    version: tuple[int | str, ...]  # changes whenever the content may have
    is_named: bool = True  # by the user, rather than found in a folder or by a glob
    is_stream: bool = False  # what it holds came from an input that can be read only once
    window: ClassVar[int] = 0  # the memory that each open range takes
    is_document: bool = False  # it is text whatever its extension, as a repository's files are

    @abstractmethod
    def open(self, start: int = 0, end: int | None = None) -> Opened:
        """A file at the position `start`. With an `end`, the caller means to read all up to it."""

    def require_unchanged(self) -> None:  # noqa: B027
        """Call after reading: what was read belongs to `version` only if that is still true."""

    def prefetch(self, start: int, end: int) -> bool:
        """For `in_turn`: begin to fetch a stretch. False if there is no room for it yet."""
        return True

    def discard(self) -> None:  # noqa: B027
        """Say that no more will be read."""

    def beside(self, name: str) -> "Source | None":
        """The file of that name in the same folder, if there is one."""
        return None

    def handed_on(self) -> "Source":
        """For a worker: with what this process has learned of how to reach it."""
        return self

    def replaces(self, location: str) -> bool:
        """Whether an equal file that lay at `location` has become this one, and is no copy."""
        return False

    @property
    def former_location(self) -> str:
        """What a store of 0.2.0 knows it by."""
        return self.location

    @property
    def is_remote(self) -> bool:
        """Whether each read is a round trip. Its `version` then stands for its bytes."""
        return False

    @property
    def can_seek(self) -> bool:
        """Whether `open` reaches `start` without going through all that lies before."""
        return True

    @property
    def memory(self) -> int:
        """What reading it takes in a process, beyond what reading a local file does."""
        return 0

    @property
    def inode(self) -> int:
        """A number that a file keeps when it is moved or linked, or 0."""
        return 0

    def blocks(
        self, start: int = 0, end: int | None = None, most: int = 256 * KIB
    ) -> Iterator[bytes]:
        with explained_os_errors(self.name), self.open(start, end) as file:
            left = sys.maxsize if end is None else end - start
            while left > 0 and (block := file.read(min(left, most))):
                left -= len(block)
                yield block
        if left > 0 and end is not None:
            raise self.changed()

    def read(self, start: int = 0, end: int | None = None) -> bytes:
        return b"".join(self.blocks(start, self.size if end is None else min(end, self.size)))

    def read_small(self) -> bytes:
        """All of it, unchanged, in as few steps as can be."""
        data = self.read()
        self.require_unchanged()
        return data

    def sample(self) -> bytes:
        """A little of the start, the middle and the end. A stream has none to spare."""
        last = max(self.size - _SAMPLE_BYTES, 0)
        starts = () if self.is_stream else (0, last // 2, last)
        return b"".join(self.read(start, start + _SAMPLE_BYTES) for start in starts)

    def changed(self) -> Error:
        return Error(f"{self.name} changed while it was read. Wait until it is complete.")


@dataclass(frozen=True, kw_only=True)
class LocalFile(Source):
    version: tuple[int, ...]  # size, mtime, ctime and inode

    @classmethod
    def of(
        cls, name: str, status: os.stat_result, *, is_named: bool = True, location: str = ""
    ) -> "LocalFile":
        file = object.__new__(cls)  # a frozen class's own way takes as long as the `stat` did
        vars(file).update(
            name=name,
            location=location or os.path.abspath(name),
            size=status.st_size,
            version=_version_of(status),
            is_named=is_named,
        )
        return file

    def __fspath__(self) -> str:
        return self.location

    def open(self, start: int = 0, end: int | None = None) -> Opened:
        self._wait_until_settled()
        return _opened_at(self.location, start)

    def require_unchanged(self) -> None:
        with explained_os_errors(self.name):
            if _version_of(os.stat(self.location)) != self.version:
                raise self.changed()

    def read_small(self) -> bytes:
        self._wait_until_settled()
        with explained_os_errors(self.name):
            descriptor = os.open(self.location, os.O_RDONLY | getattr(os, "O_BINARY", 0))
            try:
                data, status = os.read(descriptor, self.size), os.fstat(descriptor)
            finally:
                os.close(descriptor)
        is_whole = len(data) == self.size and _version_of(status) == self.version
        return data if is_whole else super().read_small()

    def beside(self, name: str) -> Source | None:
        path = os.path.join(os.path.dirname(self.location), name)
        return LocalFile.of(path, os.stat(path)) if os.path.isfile(path) else None

    def replaces(self, location: str) -> bool:
        is_local = os.path.isabs(location)
        return is_local and (not os.path.exists(location) or os.path.samefile(location, self))

    @property
    def inode(self) -> int:
        return self.version[-1]

    def _wait_until_settled(self) -> None:
        """Wait out the clock tick of the last change, so that the next one moves the version."""
        if time.time_ns() - max(self.version[1:3]) > 2 * _COARSE_TICK:
            return
        for moment in self.version[1:3]:
            tick = _FINE_TICK if moment % _NANOSECONDS else _COARSE_TICK + _FINE_TICK
            age = time.time_ns() - moment
            if -tick < age < tick:
                time.sleep(min(tick - age, tick) / _NANOSECONDS)


@dataclass(frozen=True, kw_only=True)
class Stream(Source):
    """Standard input, a pipe or a device. It is read once, from its start, by the driver."""

    size: int = 0
    version: tuple[int | str, ...] = ()
    is_stream: bool = True

    def open(self, start: int = 0, end: int | None = None) -> Opened:
        if self.location != STANDARD_INPUT:
            return open_interruptibly(self.location)
        if getattr(sys.stdin, "buffer", None) is None:
            raise Error("There is no standard input to read. Name a file instead of -.")
        return nullcontext(interruptible(sys.stdin.buffer))


@dataclass(frozen=True, kw_only=True)
class StreamPart(Source):
    """A part of a stream, in the scratch file `path` where it waits for a worker."""

    path: str
    version: tuple[int | str, ...] = ()
    is_stream: bool = True

    def __fspath__(self) -> str:
        return self.path

    def open(self, start: int = 0, end: int | None = None) -> Opened:
        return _opened_at(self.path, start)

    def discard(self) -> None:
        delete(Path(self.path))


class FileView(io.RawIOBase):
    """A file of `size` bytes for a library to seek in. A subclass reads at `_position`."""

    def __init__(self, size: int, position: int = 0) -> None:
        self._size, self._position = size, position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position


def in_turn(
    items: Iterable[Item],
    source_of: Callable[[Item], Source],
    ranges_of: Callable[[Item], Iterable[tuple[int, int]]],
    most: int = 32,
) -> Iterator[Item]:
    """`items`, for a caller that will read these ranges of each one's source.

    Remote sources fetch those of up to `most` items ahead, as far as they have room.
    """

    def is_begun(item: Item) -> bool:
        source = source_of(item)
        return not source.is_remote or all(source.prefetch(*each) for each in ranges_of(item))

    begun: deque[Item] = deque()
    for item in items:
        if not begun and not source_of(item).is_remote:
            yield item
            continue
        while (len(begun) >= most or not is_begun(item)) and begun:
            yield begun.popleft()
        begun.append(item)
    yield from begun


def _opened_at(path: str, start: int) -> IO[bytes]:
    # A reader of headers wants little of each place, and a larger read passes the buffer by.
    file: IO[bytes] = open(path, "rb", buffering=KIB)  # noqa: SIM115
    if start:
        file.seek(start)
    return file


def _version_of(status: os.stat_result) -> tuple[int, ...]:
    return (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
