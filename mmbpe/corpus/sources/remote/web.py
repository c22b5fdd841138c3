"""HTTP and HTTPS. A folder is a page of links, as web servers make for one."""

import re
import ssl
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import requests
import urllib3

from mmbpe.corpus.sources.remote.addresses import shown
from mmbpe.corpus.sources.remote.client import (
    ANY_VERSION,
    CHUNK_BYTES,
    FOLDER,
    Changed,
    Client,
    Fault,
    Stat,
    UnmarkedEnd,
    Unreadable,
    require_known_encoding,
    retry_after_in,
)
from mmbpe.corpus.sources.remote.redirects import Redirects
from mmbpe.corpus.sources.remote.web_pages import MARKUP, PAGE_NAME, WebPage
from mmbpe.corpus.sources.remote.web_session import WebSession
from mmbpe.errors import Error
from mmbpe.runtime.sizes import KIB

_SECONDS = 30  # of silence
_LOOKS_AT_ONCE = 8
_RANGE = re.compile(r"bytes[ =](?:(?P<first>\d+)-(?P<last>\d+)|\*)/(?:(?P<size>\d+)|\*)", re.I)
_OPTIONS = {"timeout", "verify", "cert"}
_GZIP = "gzip"  # as a note: the file is to be asked for with that encoding
_GZIP_NAME = re.compile(r"\.(t?gz|gzip)$", re.IGNORECASE)


class WebClient(Client):
    how_to_log_in = (
        "Put them in ~/.netrc, or pass --storage-option 'headers.Authorization=Bearer TOKEN'"
    )
    _reads_netrc = True

    def __init__(self, address: str, options: Mapping[str, Any]) -> None:
        super().__init__(address, options)
        self._session = WebSession(reads_netrc=self._reads_netrc)
        self._redirects = Redirects()
        headers = {**options.get("client_kwargs", {}).get("headers", {})}  # as fsspec takes them
        for key, value in (headers | options.get("headers", {})).items():
            self._session.headers[key] = str(value)
        self._session.headers["Accept-Encoding"] = "identity"  # ranges count the stored bytes
        self._takes_pages = options.get("html") is True
        self._settings: dict[str, Any] = {"timeout": _SECONDS} | {
            key: options[key] for key in _OPTIONS.intersection(options)
        }

    def locate(self, address: str) -> tuple[str, str]:
        return shown(address), address

    def below(self, path: str, entry: str) -> str:
        folder, mark, query = path.partition("?")
        return f"{folder.rstrip('/')}/{quote(entry)}{mark}{query}"

    def stat(self, path: str) -> Stat:
        return self._stat(path, "")

    def _stat(self, path: str, note: str) -> Stat:
        # A signed link is good for GET alone, and only a range shows whether ranges are served.
        with self._get(path, {"Range": "bytes=0-0"} | _accepting(note), tolerated=416) as answer:
            # Cloud Storage inflates an object that is stored with that encoding, unless asked.
            is_encoded = answer.headers.get("x-goog-stored-content-encoding") == _GZIP
            if is_encoded and not note and _GZIP_NAME.search(urlsplit(path).path):
                return self._stat(path, _GZIP)
            if _is_html(answer) and urlsplit(answer.url).path[-1:] in ("", "/") and answer.ok:
                if _has_moved(path, answer):
                    self._links(path)  # which refuses a page that is no folder
                return FOLDER
            if answer.status_code != 416:
                self._refuse_page(path, answer)
                if answer.status_code == 206:
                    answer.raw.read(1)  # so that the connection serves again
                tag, note = _tag_in(answer), note or _mirror_in(path, answer)
                self._redirects.of(path, tag).link = answer.url if answer.history else path
                return Stat(False, size_in(answer), tag, answer.status_code == 206, note)
            empty = Stat(False, 0, _tag_in(answer))
            if size_in(answer) == 0:
                return empty
        with self._get(path, {}) as answer:  # it is empty, or the server refuses every range
            self._refuse_page(path, answer)
            size = size_in(answer)
            return empty if size == 0 else Stat(False, size, _tag_in(answer), has_ranges=False)

    def entries(self, path: str, name: str) -> Iterator[tuple[str, Stat]]:
        def stat(entry: str) -> Stat:
            if entry.endswith("/"):
                return FOLDER
            look = partial(self.stat, self.below(path, entry))
            return self.retrying(f"{name.rstrip('/')}/{entry}", look)

        found = self.retrying(name, partial(self._links, self.below(path, "")))
        threads = ThreadPoolExecutor(_LOOKS_AT_ONCE)
        try:
            yield from zip(found, threads.map(stat, found), strict=True)
        finally:
            threads.shutdown(cancel_futures=True)

    def chunks(self, path: str, stat: Stat, start: int, end: int) -> Generator[bytes]:
        last = "" if stat.size is None else end - 1
        while start < end:  # a server may give less than the range asked for
            wanted = {"Range": f"bytes={start}-{last}"} if stat.has_ranges else {}
            with self._get_file(path, stat, wanted | _accepting(stat.note)) as answer:
                size = size_in(answer)
                if answer.status_code == 416:
                    if size not in (start, None):
                        raise Changed
                    return
                at, stop = _stretch_in(answer, start)
                # Unlike `read`, this hands over what came before a connection broke.
                while chunk := answer.raw.read1(CHUNK_BYTES, decode_content=False):
                    yield chunk[max(start - at, 0) :]
                    at += len(chunk)
            if at < (stop or start):
                raise Fault(None, "the answer ended early")
            if stop is None and size is None and stat.size is None and not answer.raw.chunked:
                raise UnmarkedEnd
            if stop is None or at in (start, size):
                return
            start = at

    def link_to(self, path: str, stat: Stat) -> str:
        return self._redirects.of(path, stat.tag).link or ""

    def take_link(self, path: str, stat: Stat, link: str) -> None:
        if (redirect := self._redirects.of(path, stat.tag)).link is None:
            redirect.link = link

    def fault_of(self, error: Exception) -> Fault | None:
        if isinstance(error, ValueError):
            return None
        is_broken = isinstance(error, urllib3.exceptions.HTTPError | OSError)
        return Fault(None, type(error).__name__) if is_broken else None  # its text has the address

    def _url_of(self, path: str) -> str:
        return path

    def _get_file(self, path: str, stat: Stat, headers: dict[str, str]) -> requests.Response:
        """From where the last redirect led, until that is refused."""
        url, redirect = self._url_of(path), self._redirects.of(path, stat.tag)
        while True:
            with redirect.asking:
                if not (link := redirect.link):
                    answer = self._get_unchanged(path, stat, url, headers)
                    redirect.link = answer.url if answer.history else url
                    return answer
            try:
                withheld = self._session.withheld(url, link)
                return self._get_unchanged(path, stat, link, headers | withheld)
            except Exception as error:
                fault = error if isinstance(error, Fault) else self.fault_of(error)
                if link == url or (fault and fault.is_throttling):
                    raise
                redirect.forget(link)
                if fault and fault.may_pass:
                    raise

    def _get_unchanged(
        self, path: str, stat: Stat, url: str, headers: Mapping[str, str | None]
    ) -> requests.Response:
        answer = self._get(url, headers, tolerated=416 if stat.size is None else 200)
        if answer.status_code == 416:
            return answer
        with ExitStack() as unless_good:
            unless_good.enter_context(answer)
            has_changed = self._has_changed(path, answer, stat)
            if has_changed or size_in(answer) is None or not stat.tag:
                self._refuse_page(self._url_of(path), answer)
            if has_changed:
                raise Changed
            require_known_encoding(answer.headers.get("Content-Encoding", ""))
            unless_good.pop_all()
        return answer

    def _has_changed(self, path: str, answer: requests.Response, stat: Stat) -> bool:
        is_as_long = size_in(answer) in (stat.size, None)
        if is_as_long and stat.tag in (_tag_in(answer), ANY_VERSION):
            return False
        # Each mirror makes its own ETags, so two are compared by the time of the last change.
        (first, _, then), (mirror, _, now) = (
            note.partition(" ") for note in (stat.note, _mirror_in(path, answer))
        )
        if stat.note in ("", _GZIP) or mirror in ("", first) or _is_html(answer):
            return True
        if not (is_as_long and now and now == then):
            raise Fault(None, "its mirrors do not agree on its version")
        return False

    def _refuse_page(self, url: str, answer: requests.Response) -> None:
        """Many servers answer a link that has lapsed with a page, and with no error."""
        if self._takes_pages or not _is_html(answer):
            return
        if not _has_moved(url, answer):
            if PAGE_NAME.search(urlsplit(url).path):
                return
            with self._get(url, {}) as whole:  # others call all that they serve HTML
                if not MARKUP.match(whole.raw.read(KIB, decode_content=True)):
                    return
        raise self._not_the_data(url, answer, "a web page in place of the file")

    def _not_the_data(self, url: str, answer: requests.Response, what: str) -> Error:
        # A login's address may hold a session anywhere but in its host.
        how = (
            f"redirects to {urlsplit(answer.url).hostname}, which gives"
            if answer.history
            else "gives"
        )
        return Error(
            f"{shown(url)} {how} {what}. The link may be wrong, have lapsed, or need credentials. "
            f"{self.how_to_log_in}. If that page is what you want, pass --storage-option html=true."
        )

    def _get(
        self,
        url: str,
        headers: Mapping[str, str | None],
        tolerated: int = 200,
        form: dict[str, str] | None = None,
    ) -> requests.Response:
        """With a `form`, it is posted."""
        settings: dict[str, Any] = self._settings | {"headers": headers, "data": form}
        try:
            answer = self._session.request("POST" if form else "GET", url, stream=True, **settings)
        except requests.exceptions.SSLError as error:
            if refusal := _refused_certificate(error):
                raise Unreadable(
                    f"is on a server whose certificate is not trusted ({refusal}). If your network "
                    "has an authority of its own, name its file in SSL_CERT_FILE."
                ) from None
            raise
        if answer.status_code not in (200, 206, tolerated):
            answer.close()
            reason = answer.headers.get("X-Error-Code") or answer.headers.get("X-Error-Message", "")
            raise Fault(answer.status_code, reason, retry_after_in(answer.headers))
        return answer

    def _links(self, url: str) -> list[str]:
        """The names that the page at `url` links to directly below itself."""
        with self._get(url, {}) as answer:
            if not _is_html(answer):
                raise Error(f"{shown(url)} is no page of links. Name the files themselves.")
            page = WebPage(shown(answer.url), answer.content.decode(errors="replace"))
        is_doubtful = _has_moved(url, answer) or page.asks_for_password or not page.queries
        if is_doubtful and not page.is_index and not self._takes_pages:
            raise self._not_the_data(url, answer, "a page that is no list of files")
        for name, queries in page.queries.items():
            if len(queries) > 1 and () not in queries:
                raise Error(
                    f"{shown(url)} has links to {name!r} that differ only in their queries. Name "
                    "the links themselves."
                )
        return list(page.queries)


def _is_html(answer: requests.Response) -> bool:
    return "html" in answer.headers.get("Content-Type", "").lower()


def _has_moved(url: str, answer: requests.Response) -> bool:
    """Whether a redirect led to another name. One to a mirror keeps the name."""
    return bool(answer.history) and _name_in(url) != _name_in(answer.url)


def _name_in(url: str) -> str:
    return unquote(urlsplit(url).path.rstrip("/").rpartition("/")[2])


def _mirror_in(url: str, answer: requests.Response) -> str:
    """If another host answered for a file of the same name: that, and when the file changed."""
    asked, host = (urlsplit(shown(each)).netloc.lower() for each in (url, answer.url))
    is_mirror = host != asked and _name_in(url) == _name_in(answer.url)
    return f"{host} {answer.headers.get('Last-Modified', '')}" if is_mirror else ""


def _accepting(note: str) -> dict[str, str]:
    return {"Accept-Encoding": _GZIP} if note == _GZIP else {}


def _refused_certificate(error: BaseException | None) -> str:
    """Any other failure of TLS may be a dropped connection."""
    while error:
        if isinstance(error, ssl.SSLCertVerificationError):
            return error.verify_message
        error = error.__cause__ or error.__context__
    return ""


def _stretch_in(answer: requests.Response, start: int) -> tuple[int, int | None]:
    """Where the body begins in the file and, if it is a range, where it ends."""
    if answer.status_code == 200:
        return 0, None
    given = _RANGE.match(answer.headers.get("Content-Range", ""))
    if not (given and given["first"] and int(given["first"]) <= start <= int(given["last"]) + 1):
        raise ValueError("the server does not keep to the range asked for")
    return int(given["first"]), int(given["last"]) + 1


def size_in(answer: requests.Response) -> int | None:
    """Of the whole file."""
    if answer.status_code != 200:
        given = _RANGE.match(answer.headers.get("Content-Range", ""))
        return int(given["size"]) if given and given["size"] else None
    length = answer.headers.get("Content-Length", "")
    return int(length) if length.isdecimal() else None


def _tag_in(answer: requests.Response) -> str:
    return answer.headers.get("ETag") or answer.headers.get("Last-Modified", "")
