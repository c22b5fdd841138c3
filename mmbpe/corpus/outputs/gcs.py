"""Writes to Google Cloud Storage, as resumable uploads of its JSON API.

The requests go through gcsfs's session and credentials, but not through its retries, which log the
address of an upload. That address is a credential, so it is not noted for a later run either.
"""

import json
from collections.abc import Iterable
from functools import partial
from urllib.parse import quote

from mmbpe.corpus.outputs.bucket import (
    STAMP,
    Bucket,
    Conflict,
    Digest,
    Transfer,
    at_best,
    send_parts,
)
from mmbpe.corpus.sources.remote.client import Fault
from mmbpe.corpus.sources.remote.gcs import INCOMPLETE, GcsClient
from mmbpe.runtime.sizes import GIB


class GcsBucket(Bucket):
    client: GcsClient
    largest_object = 5 * 1024 * GIB
    needs_md5 = True

    def about(self, name: str, path: str) -> Digest | None:
        look = partial(self.client.call, "GET", self._url(path))
        if not (answer := self.ask(name, look, (404,))):
            return None
        about = json.loads(answer.body)
        return Digest(int(about["size"]), about.get("metadata", {}).get(STAMP, ""))

    def delete(self, name: str, path: str) -> None:
        self.ask(name, partial(self.client.call, "DELETE", self._url(path)), (404,))

    def clear(self, name: str, folder: str, paths: Iterable[str], noted: dict[str, str]) -> None:
        """The service drops an unfinished upload after a week, and never shows it."""

    def send(self, file: Transfer) -> str:
        bucket, _, key = file.path.partition("/")
        url = f"{self.client._files._location}/upload/storage/v1/b/{quote(bucket)}/o"
        query = {"uploadType": "resumable"} | ({} if file.replace else {"ifGenerationMatch": "0"})
        content = file.content
        about = {"name": key, "md5Hash": content.md5, "metadata": {STAMP: content.checksum}}
        headers = {"Content-Type": "application/json", "X-Upload-Content-Length": str(content.size)}
        begin = partial(self.client.call, "POST", url, headers, json.dumps(about).encode(), **query)
        if (answer := self.ask(file.name, begin, (412,))) is None:
            raise Conflict
        session, size = answer.headers["Location"], self.part_bytes(content.size)  # n * 256 KiB

        def send(number: int, data: bytes) -> None:
            self._send_chunk(file, session, number * size, data)

        try:
            sent, last = send_parts(file, size, send)
            file.before_commit()
            send(len(sent), last)
        except BaseException:
            at_best(partial(self.client.call, "DELETE", session))
            raise
        return ""

    def _send_chunk(self, file: Transfer, session: str, start: int, data: bytes) -> None:
        """The service may keep less than was sent, and after a failure is asked how much it has."""
        size, stop = file.content.size, start + len(data)
        kept: int | None = start

        def put(first: int) -> int:
            span = f"{first}-{stop - 1}" if first < stop else "*"
            headers = {"Content-Range": f"bytes {span}/{size}"}
            answer = self.client.call("PUT", session, headers, data[first - start :])
            if answer.status != INCOMPLETE:
                return size
            return int(answer.headers.get("Range", "").rpartition("-")[2] or -1) + 1

        def attempt() -> int:
            nonlocal kept
            known, kept = kept, None
            if (first := put(stop) if known is None else known) >= stop and known is None:
                return first
            if first < start:
                raise Fault(410)
            if (reached := put(first)) == first < stop:
                raise Fault(None, "it kept none of the bytes")
            return reached

        # At the end, 400 says that the MD5 differs, and the upload is void.
        lost = (404, 410, 412, *[400] * (stop == size))
        while (kept := self.ask(file.name, attempt, lost)) is not None:
            if kept >= stop:
                return
        raise Conflict

    def _url(self, path: str) -> str:
        bucket, _, key = path.partition("/")
        return f"{self.client._files.base}b/{quote(bucket)}/o/{quote(key, safe='')}"
