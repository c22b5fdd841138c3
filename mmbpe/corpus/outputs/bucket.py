"""What an upload asks of a service, and the stream through which a file's bytes pass."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO, NamedTuple, TypeAlias, TypeVar, cast

from mmbpe.corpus.sources.remote.client import Client, Fault
from mmbpe.runtime.sizes import MIB
from mmbpe.runtime.threads import Calls

PART_BYTES = 8 * MIB
STAMP = "mmbpe-checksum"  # in an object's metadata, which appears together with its bytes

Result = TypeVar("Result")
Writer: TypeAlias = Callable[[BinaryIO], object]  # of a whole file, alike on every call


class Digest(NamedTuple):
    size: int
    checksum: str  # of an object, empty if it has no stamp
    md5: str = ""  # in base64, for a service that checks whole files by it


class Transfer(NamedTuple):
    """One file on its way."""

    name: str  # to show
    path: str
    content: Digest
    pour: Callable[[Callable[[memoryview], object]], None]  # raises unless they are `content`
    before_commit: Callable[[], None]  # once nothing is left to do but to make it appear
    replace: bool
    lanes: int = 1  # how many parts may be under way
    resumed: str = ""  # an unfinished upload of this very content
    note: Callable[[str], None] = lambda _: None  # is told of a new unfinished upload


class Conflict(Exception):
    """Another writer has taken the name, or has ended the unfinished upload."""


class Bucket(ABC):
    """An object appears whole or not at all. Every request goes through `Client.retrying`."""

    largest_object = 1 << 62
    most_lanes = 1
    needs_md5 = False

    def __init__(self, client: Client) -> None:
        self.client = client

    def part_bytes(self, size: int) -> int:
        return PART_BYTES

    @abstractmethod
    def about(self, name: str, path: str) -> Digest | None:
        """None if there is no such object."""

    @abstractmethod
    def send(self, file: Transfer) -> str:
        """Gives the upload that it noted, if any. A failure leaves none, if that can be helped."""

    @abstractmethod
    def delete(self, name: str, path: str) -> None:
        """It need not be there."""

    @abstractmethod
    def clear(self, name: str, folder: str, paths: Iterable[str], noted: dict[str, str]) -> None:
        """End the unfinished uploads of `paths`. `noted` has some of them, with their paths."""

    def ask(
        self, name: str, request: Callable[[], Result], unless: tuple[int, ...] = ()
    ) -> Result | None:
        """None for an answer with such a status."""

        def attempt() -> Result | None:
            try:
                return request()
            except Exception as error:
                fault = error if isinstance(error, Fault) else self.client.fault_of(error)
                if fault and fault.status in unless:
                    return None
                raise

        return self.client.retrying(name, attempt)


class _Stream(io.RawIOBase):
    def __init__(self, take: Callable[[memoryview], object], file: BinaryIO | None) -> None:
        self._take, self._file, self._size, self._has_failed = take, file, 0, False

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def fileno(self) -> int:
        return self._file.fileno() if self._file else super().fileno()

    def write(self, data: Any, /) -> int:
        view = memoryview(data)
        if view.nbytes and not self._has_failed:  # Parquet's writer adds its footer regardless
            self._has_failed = True
            self._take(view.cast("B"))
            self._has_failed = False
        self._size += view.nbytes
        return view.nbytes


def stream_to(take: Callable[[memoryview], object], file: BinaryIO | None = None) -> BinaryIO:
    """A file to append to, whose bytes go to `take`, and from there perhaps to `file`."""
    return cast(BinaryIO, _Stream(take, file))


def send_parts(
    file: Transfer, size: int, send: Callable[[int, bytes], Result]
) -> tuple[list[Result], bytes]:
    """Send each part but the last, which is returned once the file is known to be right.

    A failure or Ctrl-C waits for none that is under way, which might be retried for minutes.
    """
    part, sent = io.BytesIO(), list[Result]()
    under_way = Calls[tuple[int, bytes], Result](lambda item: partial(send, *item), file.lanes)

    def add(data: memoryview) -> None:
        nonlocal part
        while data:
            if part.tell() == size:
                if len(under_way) == file.lanes:
                    sent.append(under_way.take())
                under_way.add([(len(sent) + len(under_way), part.getvalue())])
                part = io.BytesIO()
            data = data[part.write(data[: size - part.tell()]) :]

    try:
        file.pour(add)
        return sent + [under_way.take() for _ in range(len(under_way))], part.getvalue()
    finally:
        under_way.cancel()


def at_best(tidy: Callable[[], object]) -> None:
    """One attempt to tidy up after a failure, which stays the error to report."""
    with suppress(Exception):
        tidy()
