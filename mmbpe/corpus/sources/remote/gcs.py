"""Google Cloud Storage. gcsfs logs in and connects, and the requests are made here.

Its own would inflate each range of an object that is stored with `Content-Encoding: gzip`, hold a
listing whole, begin a broken answer again, and retry inside each of our attempts.
"""

import io
import json
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote

import aiohttp
from fsspec.asyn import sync

from mmbpe.corpus.sources.remote.async_bodies import chunks_of
from mmbpe.corpus.sources.remote.client import (
    ANY_VERSION,
    FOLDER,
    Changed,
    Fault,
    Stat,
    require_known_encoding,
    retry_after_in,
)
from mmbpe.corpus.sources.remote.file_systems import FsspecClient, stat_of

INCOMPLETE = 308  # of an upload
_SILENCE = aiohttp.ClientTimeout(sock_connect=30, sock_read=60)
_SENDING = aiohttp.ClientTimeout(300)  # silence counts only once all is sent
_ZONAL = "RAPID"
_FIELDS = "name,size,crc32c,md5Hash,etag,generation,storageClass"


class Answer(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


class GcsClient(FsspecClient):
    how_to_log_in = (
        "Run `gcloud auth application-default login`; for a public bucket, pass "
        "--storage-option token=anon"
    )

    def below(self, path: str, entry: str) -> str:
        return path + entry if path.endswith("/") else f"{path}/{entry}"

    def stat(self, path: str) -> Stat:
        bucket, key, generation = self._files.split_path(path)
        refusal = None
        if key and not key.endswith("/"):
            try:
                route = f"b/{bucket}/o/{quote(key, safe='')}"
                return _stat_of(self._json(route, generation=generation))
            except Fault as fault:
                if fault.status not in (403, 404):
                    raise
                refusal = fault
        try:
            pages = self._pages(path, lambda request: request(), maxResults=1)
            if any(page.get("items") or page.get("prefixes") for page in pages) or not key:
                return FOLDER
        except Fault as fault:  # one who may read but not list has been told that it is not there
            if fault.may_pass or not refusal:
                raise
        raise refusal or Fault(404)

    def entries(self, path: str, name: str) -> Iterator[tuple[str, Stat]]:
        for page in self._pages(path, partial(self.retrying, name)):
            for folder in page.get("prefixes", ()):
                yield folder[:-1].rpartition("/")[2] + "/", FOLDER
            for file in page.get("items", ()):
                if entry := file["name"].rpartition("/")[2]:  # else it only marks the folder
                    yield entry, _stat_of(file)

    def chunks(self, path: str, stat: Stat, start: int, end: int) -> Generator[bytes]:
        if stat.note == _ZONAL:  # which gcsfs reads by gRPC
            yield from super().chunks(path, stat, start, end)
            return
        # Unless gzip is accepted, an object stored with it comes inflated, and whole.
        wanted = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "gzip"}
        with self._request("GET", self._files.url(path), wanted, {}) as answer:
            if stat.tag == ANY_VERSION:
                is_doubtful = not answer.headers.get("Content-Range", "").endswith(f"/{stat.size}")
            else:  # another generation may be the same bytes, uploaded again
                is_doubtful = answer.headers.get("x-goog-generation") != stat.note
            if is_doubtful and self._has_changed(path, stat, True):
                raise Changed
            require_known_encoding(answer.headers.get("Content-Encoding", ""))
            at, stop = (start, end) if answer.status == 206 else (0, stat.size or 0)
            if answer.content_length not in (stop - at, None):
                raise ValueError("the server does not keep to the range asked for")
            for chunk in chunks_of(answer, answer.content.read, self._files.loop):
                yield chunk[max(start - at, 0) :]
                at += len(chunk)

    def fault_of(self, error: Exception) -> Fault | None:
        if isinstance(status := getattr(error, "code", None), int):
            return Fault(status)
        if str(error).startswith("Forbidden"):
            return Fault(403)
        kind = type(error).__name__  # google-auth has its own, for the renewal of a token
        is_broken = isinstance(error, aiohttp.ClientError) or kind == "TransportError"
        return Fault(None, kind) if is_broken else super().fault_of(error)

    def call(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str] | None = None,
        data: bytes = b"",
        **query: object,
    ) -> Answer:
        """One attempt at a request whose answer is small."""
        headers = {"Accept-Encoding": "identity", **(headers or {})}
        with self._request(method, url, headers, query, data) as answer:
            return Answer(answer.status, answer.headers, sync(self._files.loop, answer.read))

    def _pages(
        self, path: str, through: Callable[[Callable[[], Any]], Any], **settings: object
    ) -> Iterator[Any]:
        """A page may be empty though more follow."""
        bucket, key, _ = self._files.split_path(path)
        fields = f"nextPageToken,prefixes,items({_FIELDS})"
        settings |= {"prefix": key and key.removesuffix("/") + "/", "delimiter": "/"}
        while True:
            yield (page := through(partial(self._json, f"b/{bucket}/o", fields=fields, **settings)))
            if not (following := page.get("nextPageToken")):
                return
            settings["pageToken"] = following

    def _json(self, route: str, **query: object) -> Any:
        return json.loads(self.call("GET", self._files.base + route, None, b"", **query).body)

    @contextmanager
    def _request(
        self, method: str, url: str, headers: dict[str, str], query: object, data: bytes = b""
    ) -> Iterator[aiohttp.ClientResponse]:
        files = self._files
        settings = {
            "headers": files._get_headers(headers),  # which renews a token that is about to lapse
            "params": files._get_params(query),
            "timeout": files.requests_timeout or (_SENDING if data else _SILENCE),
            "data": io.BytesIO(data) if data else None,
            "allow_redirects": method == "GET",
            "auto_decompress": False,
        }

        async def request() -> Any:
            return await (await files._set_session()).request(method, url, **settings)

        answer = sync(files.loop, request)
        try:
            if answer.status >= 300 and (answer.status, method) != (INCOMPLETE, "PUT"):
                message = ""
                with suppress(ValueError, LookupError, TypeError):
                    message = json.loads(sync(files.loop, answer.read))["error"]["message"]
                raise Fault(answer.status, message, retry_after_in(answer.headers))
            yield answer
        finally:
            files.loop.call_soon_threadsafe(answer.close)


def _stat_of(about: Mapping[str, Any]) -> Stat:
    stat = stat_of({**about, "type": "file", "size": int(about["size"])})
    return stat._replace(
        note=_ZONAL if about.get("storageClass") == _ZONAL else about["generation"]
    )
