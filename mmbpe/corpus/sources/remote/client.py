"""What mmbpe asks of a service, and how it bears with the service's faults."""

import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from itertools import count
from typing import Any, NamedTuple, TypeVar

from mmbpe.corpus.sources.remote.addresses import protocol_of, without_secrets
from mmbpe.errors import Error
from mmbpe.runtime.integrity import Hasher
from mmbpe.runtime.sizes import KIB

CHUNK_BYTES = 256 * KIB
ATTEMPTS = 8  # in a row without a new byte
FIRST_PAUSE = 0.25  # seconds; each is twice the last, so all of them take about half a minute
_ATTEMPTS_AT_FIRST = 4  # to reach a server that has never answered, whose name may be mistyped
_LONGEST_PAUSE = 300  # that a server may ask for
ANY_VERSION = "*"  # as a tag, for a reader that checks the bytes itself
_PASSING_STATUSES = (408, 429)

Result = TypeVar("Result")


class Stat(NamedTuple):
    is_folder: bool
    size: int | None = None  # None if the server does not say
    tag: str = ""  # changes with the content: an ETag, a hash or a time
    has_ranges: bool = True


FOLDER = Stat(is_folder=True)


class Fault(Exception):
    """A failed request. It has no `status` if no answer came, or only part of one."""

    def __init__(self, status: int | None, detail: str = "", retry_after: str = "") -> None:
        self.status, self.detail = status, detail
        self.pause = min(int(retry_after), _LONGEST_PAUSE) if retry_after.isdecimal() else 0

    @property
    def may_pass(self) -> bool:
        return self.status is None or self.status >= 500 or self.status in _PASSING_STATUSES


class Changed(Exception):
    """The object is not the one that was listed."""


class UnmarkedEnd(Exception):
    """An answer of no stated length ended with its connection, as a broken one would."""


class Client(ABC):
    """One process's connection to a service. Its methods may be called from any thread."""

    how_to_log_in = "Give credentials with --storage-option"

    def __init__(self, address: str, options: Mapping[str, Any]) -> None:
        self._options = options
        self._has_answered = False

    @abstractmethod
    def locate(self, address: str) -> tuple[str, str]:
        """The name to show for `address`, and the path that the other methods take."""

    @abstractmethod
    def stat(self, path: str) -> Stat:
        """Of a file or a folder."""

    @abstractmethod
    def entries(self, path: str, name: str) -> Iterator[tuple[str, Stat]]:
        """What a folder holds, in any order. Each page is asked for through `retrying`."""

    @abstractmethod
    def chunks(self, path: str, stat: Stat, start: int, end: int) -> Generator[bytes]:
        """One attempt at a stretch of a file, which must still be as `stat` says."""

    def below(self, path: str, entry: str) -> str:
        return f"{path.rstrip('/')}/{entry}" if path else entry

    def query_of(self, name: str, path: str) -> str:
        """The query that `name` leaves out."""
        return path.partition("?")[2] if protocol_of(path) else ""

    def fault_of(self, error: Exception) -> Fault | None:
        """None for an error that no second attempt would mend, such as a wrong option."""
        if isinstance(error, FileNotFoundError | PermissionError):
            return Fault(404 if isinstance(error, FileNotFoundError) else 403)
        return Fault(None, str(error)) if isinstance(error, OSError | EOFError) else None

    def retrying(self, name: str, request: Callable[[], Result]) -> Result:
        for attempt in count(1):
            try:
                result = request()
            except Exception as error:
                pause = self._pause_after(error, name, attempt)
            else:
                self._has_answered = True
                return result
            time.sleep(pause)
        raise AssertionError

    def fetch(self, name: str, path: str, stat: Stat, start: int, end: int) -> Generator[bytes]:
        """`chunks`, asked for again from the byte reached."""
        attempt, self._has_answered = 0, True
        first, given, unmarked_end = start, Hasher(), None
        while start < end:
            try:
                # With no version, only the same bytes show that it is still the same file.
                at = start if stat.tag else first
                with closing(self.chunks(path, stat, at, end)) as chunks:
                    for chunk in _after(chunks, start - at, given):
                        if not stat.tag:
                            given.update(chunk)
                        yield chunk[: end - start]
                        start, attempt = start + len(chunk), 0
                        if start > end:
                            return
                if start >= end or stat.size is None:
                    return
                raise Fault(None, "the answer ended early")
            except UnmarkedEnd:
                if start == unmarked_end:  # a second answer ends where the first did
                    return
                unmarked_end, pause = start, 0.0
            except Exception as error:
                attempt += 1
                pause = self._pause_after(error, name, attempt, is_listed=True)
            time.sleep(pause)

    def _pause_after(
        self, error: Exception, name: str, attempt: int, *, is_listed: bool = False
    ) -> float:
        """Or raise. No cause is chained, since a client's own error may hold a signed address."""
        if isinstance(error, Error | MemoryError):
            raise error
        fault = error if isinstance(error, Fault) else self.fault_of(error)
        status = fault and fault.status
        if isinstance(error, Changed) or (is_listed and status in (404, 412, 416)):
            raise Error(
                f"{name} changed or was removed during the job. Wait until it is complete."
            ) from None
        most = ATTEMPTS if status or self._has_answered else _ATTEMPTS_AT_FIRST
        if fault and fault.may_pass and attempt < most:
            return max(fault.pause, FIRST_PAUSE * 2.0 ** (attempt - 1) * random.uniform(0.75, 1.25))
        detail = fault.detail if fault else f"{type(error).__name__}: {error}"
        detail = without_secrets(" ".join(detail.split()), self._options)[:200].rstrip(".")
        said = ", ".join(filter(None, (f"HTTP {status}" if status else "", detail))) or "no answer"
        kind = NotFound if status == 404 else Error
        raise kind(f"{name}: {self._advice(fault, said, attempt)}") from None

    def _advice(self, fault: Fault | None, said: str, attempts: int) -> str:
        if fault and fault.may_pass:
            return (
                f"gave up after {attempts} attempts ({said}). Check the address and the network, "
                "and run the command again: it goes on where it stopped."
            )
        return {
            401: f"no valid credentials were given ({said}). {self.how_to_log_in}.",
            403: f"access is denied ({said}). Ask the owner for the right to list and read it, "
            "or renew the credentials or the signed link.",
            404: f"no such file or folder ({said}). Check the address.",
        }.get(
            (fault and fault.status) or 0,
            f"cannot be read ({said}). Check the address and --storage-option.",
        )


class NotFound(Error):
    """The service says that there is nothing at an address."""


def _after(chunks: Iterator[bytes], repeated: int, given: Hasher) -> Iterator[bytes]:
    """What follows the first `repeated` bytes, which must be those that were `given`."""
    again = Hasher()
    try:
        for chunk in chunks:
            if repeated:
                again.update(chunk[:repeated])
                chunk, repeated = chunk[repeated:], max(repeated - len(chunk), 0)
                if not repeated and again.hexdigest() != given.hexdigest():
                    raise Changed
            if chunk:
                yield chunk
    except UnmarkedEnd:
        if not repeated:
            raise
    if repeated:
        raise Fault(None, "the answer ended early")
