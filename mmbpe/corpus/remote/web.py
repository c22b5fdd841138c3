"""HTTP and HTTPS. A folder is a page of links, as web servers make for one."""

import re
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from html.parser import HTMLParser
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

import requests
import urllib3

from mmbpe.corpus.remote.addresses import shown
from mmbpe.corpus.remote.client import CHUNK_BYTES, FOLDER, Changed, Client, Fault, Stat
from mmbpe.errors import Error

_SECONDS = 30  # of silence
_CONNECTIONS = 32
_LOOKS_AT_ONCE = 8
_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(\d+)")
_OPTIONS = {"timeout", "verify", "cert"}


class WebClient(Client):
    how_to_log_in = (
        "Put them in ~/.netrc, or pass --storage-option 'headers.Authorization=Bearer TOKEN'"
    )

    def __init__(self, address: str, options: Mapping[str, Any]) -> None:
        super().__init__(address, options)
        self._session = requests.Session()
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=_CONNECTIONS))
        headers = {**options.get("client_kwargs", {}).get("headers", {})}  # as fsspec takes them
        for key, value in (headers | options.get("headers", {})).items():
            self._session.headers[key] = str(value)
        self._session.headers["Accept-Encoding"] = "identity"  # ranges count the stored bytes
        self._settings: dict[str, Any] = {"timeout": _SECONDS} | {
            key: options[key] for key in _OPTIONS.intersection(options)
        }

    def locate(self, address: str) -> tuple[str, str]:
        return shown(address), address

    def below(self, path: str, entry: str) -> str:
        folder, mark, query = path.partition("?")
        return f"{folder.rstrip('/')}/{quote(entry)}{mark}{query}"

    def stat(self, path: str) -> Stat:
        # A signed link is good for GET alone, and only a range shows whether ranges are served.
        with self._get(path, {"Range": "bytes=0-0"}, tolerated=416) as answer:
            is_page = "html" in answer.headers.get("Content-Type", "")
            if is_page and urlsplit(answer.url).path[-1:] in ("", "/"):
                return FOLDER
            if answer.status_code == 206:
                answer.raw.read(1)  # so that the connection serves again
            size = 0 if answer.status_code == 416 else _size_in(answer)
            return Stat(False, size, _tag_in(answer), answer.status_code != 200)

    def entries(self, path: str, name: str) -> Iterator[tuple[str, Stat]]:
        def stat(entry: str) -> Stat:
            if entry.endswith("/"):
                return FOLDER
            look = partial(self.stat, self.below(path, entry))
            return self.patiently(f"{name.rstrip('/')}/{entry}", look)

        found = self.patiently(name, partial(self._links, self.below(path, "")))
        threads = ThreadPoolExecutor(_LOOKS_AT_ONCE)
        try:
            yield from zip(found, threads.map(stat, found), strict=True)
        finally:
            threads.shutdown(cancel_futures=True)

    def chunks(self, path: str, stat: Stat, start: int, end: int) -> Generator[bytes]:
        last = "" if stat.size is None else end - 1
        with self._get(self._url_of(path), {"Range": f"bytes={start}-{last}"}) as answer:
            if self._has_changed(answer, stat):
                raise Changed
            given = _RANGE.match(answer.headers.get("Content-Range", ""))
            surplus = start - (int(given[1]) if given and answer.status_code == 206 else 0)
            if surplus < 0:
                raise ValueError("the server does not keep to the range asked for")
            # Unlike `read`, this hands over what came before a connection broke.
            while chunk := answer.raw.read1(CHUNK_BYTES, decode_content=False):
                yield chunk[surplus:]
                surplus = max(surplus - len(chunk), 0)

    def fault_of(self, error: Exception) -> Fault | None:
        if isinstance(error, ValueError | requests.exceptions.SSLError):
            return None
        is_broken = isinstance(error, urllib3.exceptions.HTTPError | OSError)
        return Fault(None, type(error).__name__) if is_broken else None  # its text has the address

    def _url_of(self, path: str) -> str:
        return path

    def _has_changed(self, answer: requests.Response, stat: Stat) -> bool:
        return _tag_in(answer) != stat.tag or _size_in(answer) not in (stat.size, None)

    def _get(self, url: str, headers: dict[str, str], tolerated: int = 200) -> requests.Response:
        answer = self._session.get(url, headers=headers, stream=True, **self._settings)
        if answer.status_code not in (200, 206, tolerated):
            answer.close()
            reason = answer.headers.get("X-Error-Code", "")
            raise Fault(answer.status_code, reason, answer.headers.get("Retry-After", ""))
        return answer

    def _links(self, url: str) -> list[str]:
        """The names that the page at `url` links to directly below itself."""
        with self._get(url, {}) as answer:
            if "html" not in answer.headers.get("Content-Type", ""):
                raise Error(f"{shown(url)} is no page of links. Name the files themselves.")
            (page := _Links()).feed(answer.content.decode(errors="replace"))
        folder = shown(answer.url)
        targets = (shown(urljoin(folder, link)) for link in page.links)
        names = {unquote(each[len(folder) :]) for each in targets if each.startswith(folder)}
        return [name for name in names if re.fullmatch("[^/]+/?", name)]


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.links: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.links += [value for key, value in attrs if (tag, key) == ("a", "href") and value]


def _size_in(answer: requests.Response) -> int | None:
    if answer.status_code == 206:
        given = _RANGE.match(answer.headers.get("Content-Range", ""))
        return int(given[2]) if given else None
    length = answer.headers.get("Content-Length", "")
    return int(length) if length.isdecimal() else None


def _tag_in(answer: requests.Response) -> str:
    return answer.headers.get("ETag") or answer.headers.get("Last-Modified", "")
