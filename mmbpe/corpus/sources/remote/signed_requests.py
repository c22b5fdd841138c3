"""Sends a request that botocore has signed again, for other ranges of the same object.

botocore takes three times as much CPU for a request as its connection pool does, and a loader
makes hundreds a second. A signature is good for 15 minutes and need not cover `Range`. Unlike a
presigned link, a request that has been answered is right for the bucket's region and its rules.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple

from botocore.awsrequest import AWSPreparedRequest
from botocore.exceptions import BotoCoreError
from botocore.httpsession import URLLib3Session
from botocore.utils import get_environ_proxies
from fsspec.asyn import sync
from urllib3.exceptions import HTTPError

from mmbpe.runtime.threads import MOST_THREADS

_SECONDS_KEPT = 600
_MOST_KEPT = 1 << 13

# The headers that the hooks keep out of the signature, and then the request as it was sent.
_noted: ContextVar[dict[str, Any]] = ContextVar("noted")


class _Signed(NamedTuple):
    url: str
    headers: dict[str, Any]
    until: float


class SignedRequests:
    def __init__(self, files: Any) -> None:
        self._files, self._connecting = files, threading.Lock()
        self._signed: dict[str, _Signed] = {}
        self._pool: Any = None

    def note(self, path: str, get_object: Callable[[], Any]) -> Any:
        """Make a request through botocore, and keep it if it is answered."""
        with self._connecting:  # or each thread would make a client
            self._files.connect()
            client = sync(self._files.loop, self._files.get_s3, path.partition("/")[0])
            for event, hook in (("before-sign", _hide_range), ("before-send", _restore_range)):
                client.meta.events.register(f"{event}.s3.GetObject", hook, unique_id=hook.__name__)
        noted: dict[str, Any] = {}
        (context := copy_context()).run(_noted.set, noted)
        answer = context.run(get_object)
        request = noted["request"]
        self._pool = self._pool or self._pool_like(client.meta.config, request.url)
        if len(self._signed) >= _MOST_KEPT:
            self._signed.clear()
        until = time.monotonic() + _SECONDS_KEPT
        self._signed[path] = _Signed(request.url, dict(request.headers), until)
        return answer

    def repeat(self, path: str, size: int | None, start: int, end: int) -> bytes | None:
        """None if it is for botocore to ask, which signs anew and knows what an error means."""
        if (signed := self._signed.get(path)) is None or time.monotonic() > signed.until:
            return None
        headers = signed.headers | {"Range": f"bytes={start}-{end - 1}"}
        with suppress(BotoCoreError, HTTPError):
            body = self._pool.send(AWSPreparedRequest("GET", signed.url, headers, None, True)).raw
            try:
                is_asked_for = (
                    body.headers.get("Content-Range") == f"bytes {start}-{end - 1}/{size}"
                )
                if body.status == 206 and is_asked_for and len(data := body.read()) == end - start:
                    return bytes(data)
            finally:
                body.close()  # a connection whose answer was read is back in the pool by now
                body.release_conn()
        self._signed.pop(path, None)
        return None

    def _pool_like(self, config: Any, url: str) -> Any:
        """With the certificates, proxies and time limits that botocore gives a client."""
        if (verify := self._files.client_kwargs.get("verify")) is None:
            verify = self._files.session.get_config_variable("ca_bundle")
        return URLLib3Session(
            verify=os.environ.get("REQUESTS_CA_BUNDLE", True) if verify is None else verify,
            proxies=get_environ_proxies(url) if config.proxies is None else config.proxies,
            timeout=(config.connect_timeout, config.read_timeout),
            max_pool_connections=MOST_THREADS,
            client_cert=config.client_cert,
            proxies_config=config.proxies_config,
        )


def _hide_range(request: Any, **_: object) -> None:
    if (noted := _noted.get(None)) is not None:
        noted["range"] = request.headers["Range"]
        del request.headers["Range"]


def _restore_range(request: Any, **_: object) -> None:
    if (noted := _noted.get(None)) is not None:
        request.headers["Range"], noted["request"] = noted["range"], request
