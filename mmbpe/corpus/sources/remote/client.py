"""What mmbpe asks of a service, and how it bears with the service's faults."""

import logging
import random
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from itertools import count
from typing import Any, NamedTuple, TypeVar

from mmbpe.corpus.sources.remote.addresses import protocol_of, without_secrets
from mmbpe.errors import Error, printable
from mmbpe.runtime.integrity import Hasher
from mmbpe.runtime.sizes import KIB
from mmbpe.runtime.threads import stop_if_cancelled

log = logging.getLogger(__name__)

CHUNK_BYTES = 256 * KIB
ATTEMPTS = 8  # in a row without a new byte
FIRST_PAUSE = 0.25  # seconds; each is twice the last, so all of them take about half a minute
_ATTEMPTS_AT_FIRST = 4  # to reach a server that has never answered, whose name may be mistyped
THROTTLED_ATTEMPTS = 20  # which outlast the Hub's window of five minutes, if no pause is named
TRAINING_ATTEMPTS = 26  # which take ten minutes
_LONGEST_OWN_PAUSE, _LONGEST_ASKED_PAUSE = 32, 301
_PAUSE_WORTH_A_WORD = 5
ANY_VERSION = "*"  # as a tag, for a reader that checks the bytes itself
_PASSING_STATUSES = (408, 429)
# As in `"api";r=0;t=55`. The Hub sends it with every answer, so it counts only if none remain.
_SPENT_QUOTA = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)")
_READING = ("list and read", "read")

Result = TypeVar("Result")

_is_training = ContextVar("is_training", default=False)


@contextmanager
def outlasting_outages() -> Iterator[None]:
    """A command is soon run again, but a rank that gives up stops all the others."""
    token = _is_training.set(True)
    try:
        yield
    finally:
        _is_training.reset(token)


class Stat(NamedTuple):
    is_folder: bool
    size: int | None = None  # None if the server does not say
    tag: str = ""  # changes with the content: an ETag, a hash or a time
    has_ranges: bool = True
    note: str = ""  # what else its client needs to fetch it. It is no part of the version


FOLDER = Stat(is_folder=True)


class Fault(Exception):
    """A failed request. It has no `status` if no answer came, or only part of one."""

    def __init__(self, status: int | None, detail: str = "", retry_after: str = "") -> None:
        self.status, self.detail = status, detail
        self.pause = min(int(retry_after), _LONGEST_ASKED_PAUSE) if retry_after.isdecimal() else 0

    @property
    def is_throttling(self) -> bool:
        return self.status == 429 or self.detail == "SlowDown"  # S3's, with 503

    @property
    def may_pass(self) -> bool:
        return self.status is None or self.status >= 500 or self.status in _PASSING_STATUSES


class Changed(Exception):
    """The object is not the one that was listed."""


class Unreadable(Exception):
    """The object is there, but not in a form that can be read. Its text has the remedy."""


class UnmarkedEnd(Exception):
    """An answer of no stated length ended with its connection, as a broken one would."""


class Client(ABC):
    """One process's connection to a service. Its methods may be called from any thread."""

    how_to_log_in = "Give credentials with --storage-option"
    how_to_wait_less = ""
    is_writing = False  # for its advice

    def __init__(self, address: str, options: Mapping[str, Any]) -> None:
        self._options = options
        self._has_answered = False
        self._announced_until = 0.0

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

    def link_to(self, path: str, stat: Stat) -> str:
        """Where a redirect has led for a file, which spares another process the asking."""
        return ""

    def take_link(self, path: str, stat: Stat, link: str) -> None:  # noqa: B027
        """One that `link_to` gave in another process."""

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
        stop_if_cancelled()
        if isinstance(error, Unreadable):
            raise Error(f"{name} {error}") from None
        fault = error if isinstance(error, Fault) else self.fault_of(error)
        status = fault and fault.status
        if isinstance(error, Changed) or (is_listed and status in (404, 412, 416)):
            raise Error(
                f"{name} changed or was removed during the job. Wait until it is complete."
            ) from None
        most = ATTEMPTS if status or self._has_answered else _ATTEMPTS_AT_FIRST
        most = THROTTLED_ATTEMPTS if fault and fault.is_throttling else most
        most = TRAINING_ATTEMPTS if _is_training.get() else most
        detail = fault.detail if fault else f"{type(error).__name__}: {error}"
        detail = without_secrets(" ".join(detail.split()), self._options)[:200].rstrip(".")
        said = ", ".join(filter(None, (f"HTTP {status}" if status else "", detail))) or "no answer"
        if fault and fault.may_pass and attempt < most:
            own = min(FIRST_PAUSE * 2.0 ** (attempt - 1), _LONGEST_OWN_PAUSE)
            # Ranks that were refused together must not all come back together.
            pause = fault.pause + own * random.uniform(0.75, 1.25)
            self._announce(name, fault, said, pause)
            return pause
        kind = NotFound if status == 404 else Error
        raise kind(f"{name}: {self._advice(fault, said, attempt)}") from None

    def _announce(self, name: str, fault: Fault, said: str, pause: float) -> None:
        """Once for all the threads that meet the same limit."""
        if pause < _PAUSE_WORTH_A_WORD or (now := time.monotonic()) < self._announced_until:
            return
        self._announced_until = now + pause
        what = "the rate limit is reached" if fault.is_throttling else "the request failed"
        why = ", as the server asks" * bool(fault.pause)
        advice = self.how_to_wait_less * fault.is_throttling
        log.warning(printable(f"{name}: {what} ({said}). Waiting {pause:.0f} s{why}.{advice}"))

    def _advice(self, fault: Fault | None, said: str, attempts: int) -> str:
        if fault and fault.may_pass and _is_training.get():
            return (
                f"gave up after {attempts} attempts ({said}). Nothing was skipped: when the "
                "service is back, ask for the batch again, or resume from a saved state."
            )
        if fault and fault.is_throttling:
            return (
                f"still over the rate limit after {attempts} attempts ({said}). Run the command "
                f"again later, or with fewer workers: it goes on where it stopped."
                f"{self.how_to_wait_less}"
            )
        if fault and fault.may_pass:
            return (
                f"gave up after {attempts} attempts ({said}). Check the address and the network, "
                "and run the command again: it goes on where it stopped."
            )
        rights, use = ("list, read, write and delete", "written") if self.is_writing else _READING
        return {
            401: f"no valid credentials were given ({said}). {self.how_to_log_in}.",
            402: f"the account may download no more ({said}). See its billing page.",
            403: f"access is denied ({said}). Ask the owner for the right to {rights} it, "
            "or renew the credentials or the signed link.",
            404: f"no such file or folder ({said}). Check the address.",
        }.get(
            (fault and fault.status) or 0,
            f"cannot be {use} ({said}). Check the address and --storage-option.",
        )


class NotFound(Error):
    """The service says that there is nothing at an address."""


def require_known_encoding(content_encoding: str) -> None:
    """Files come as they are stored. Gzip and zstd show in their first bytes, but these do not."""
    if unknown := re.search(r"\b(br|deflate|compress)\b", content_encoding.lower()):
        raise Unreadable(
            f"is stored with Content-Encoding: {unknown[0]}, which cannot be read. Store it plain, "
            "or with gzip or zstd."
        )


def retry_after_in(headers: Mapping[str, str]) -> str:
    """In seconds, however the server has put it."""
    from email.utils import parsedate_to_datetime  # which every command would wait for

    given = {name.lower(): value for name, value in headers.items()}
    if spent := _SPENT_QUOTA.search(given.get("ratelimit", "")):
        return str(int(spent[1]) + 1)  # since it is rounded
    retry_after = given.get("retry-after", "").strip()
    with suppress(ValueError):  # a date goes by the server's clock
        now = parsedate_to_datetime(given["date"]).timestamp() if "date" in given else time.time()
        return f"{parsedate_to_datetime(retry_after).timestamp() - now:.0f}"
    return retry_after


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
