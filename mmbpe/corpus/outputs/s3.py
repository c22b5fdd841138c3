"""Writes to S3 and its likes: a small file in one request, a large one as a multipart upload."""

import base64
import hashlib
import io
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from mmbpe.corpus.outputs.bucket import (
    PART_BYTES,
    STAMP,
    Bucket,
    Conflict,
    Digest,
    Transfer,
    at_best,
    send_parts,
)
from mmbpe.corpus.sources.remote.client import Fault
from mmbpe.corpus.sources.remote.s3 import S3Client
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.sizes import GIB, MIB

MOST_PARTS = 10_000
# With 400 or 409: bytes were changed on the way, or two writes of one key met.
_WORTH_REPEATING = (
    *("BadDigest", "XAmzContentSHA256Mismatch", "IncompleteBody"),
    *("ConditionalRequestConflict", "OperationAborted"),
)


class S3Bucket(Bucket):
    client: S3Client
    largest_object = MOST_PARTS * 5 * GIB
    most_lanes = 8
    _has_conditions = True

    def part_bytes(self, size: int) -> int:
        """By the size alone, so that a run with another budget can use the parts of the last."""
        return max(PART_BYTES, -(-size // (MOST_PARTS * MIB)) * MIB)

    def about(self, name: str, path: str) -> Digest | None:
        head = self.ask(name, partial(self._call, "head_object", path), (404,))
        if head is None:
            return None
        metadata = {key.lower(): value for key, value in head.get("Metadata", {}).items()}
        return Digest(head["ContentLength"], metadata.get(STAMP, ""))

    def delete(self, name: str, path: str) -> None:
        self.ask(name, partial(self._call, "delete_object", path), (404,))

    def send(self, file: Transfer) -> str:
        size, stamp = self.part_bytes(file.content.size), {STAMP: file.content.checksum}
        if file.content.size <= size:
            _, data = send_parts(file, size, lambda *_: None)
            self._commit(file, (412,), "put_object", data=data, Metadata=stamp)
            return ""
        upload, there = file.resumed, self._parts_of(file) if file.resumed else None
        if there is None:
            begin = partial(self._call, "create_multipart_upload", file.path, Metadata=stamp)
            upload = self.client.retrying(file.name, begin)["UploadId"]
        try:
            file.note(upload)
            listing = {"Parts": self._send_parts(file, upload, there or {})}
            finish = "complete_multipart_upload"
            self._commit(file, (404, 409, 412), finish, UploadId=upload, MultipartUpload=listing)
        except BaseException:
            at_best(partial(self._call, "abort_multipart_upload", file.path, UploadId=upload))
            raise
        return upload

    def clear(self, name: str, folder: str, paths: Iterable[str], noted: dict[str, str]) -> None:
        """One that has no part may have been begun, with no time to note it or no answer."""
        bucket, _, prefix = folder.partition("/")
        ours, ended = set(paths), dict(noted)
        for each in self._pages(name, "list_multipart_uploads", bucket, "Uploads", Prefix=prefix):
            path, upload = f"{bucket}/{each['Key']}", each["UploadId"]
            parts = self._pages(name, "list_parts", path, "Parts", UploadId=upload)
            if path in ours and upload not in ended and not next(parts, None):
                ended[upload] = path
        for upload, path in ended.items():
            abort = partial(self._call, "abort_multipart_upload", path, UploadId=upload)
            self.ask(name, abort, (404,))

    def _send_parts(self, file: Transfer, upload: str, there: dict[int, str]) -> list[Json]:
        def send(before: int, data: bytes) -> Json:
            number, md5 = before + 1, hashlib.md5(data, usedforsecurity=False)
            if (tag := there.get(number, "")).strip('"') != md5.hexdigest():
                about: Json = {"UploadId": upload, "PartNumber": number, "md5": md5.digest()}
                request = partial(self._call, "upload_part", file.path, data=data, **about)
                if (answer := self.ask(file.name, request, (404,))) is None:
                    raise Conflict
                tag = answer["ETag"]
            return {"PartNumber": number, "ETag": tag}

        sent, last = send_parts(file, self.part_bytes(file.content.size), send)
        return [*sent, send(len(sent), last)]

    def _parts_of(self, file: Transfer) -> dict[int, str] | None:
        """The ETag of each that a killed run has sent. None if that upload is of no use."""
        parts = self._pages(file.name, "list_parts", file.path, "Parts", UploadId=file.resumed)
        return {part["PartNumber"]: part["ETag"] for part in parts} or None

    def _commit(self, file: Transfer, lost: tuple[int, ...], method: str, **settings: Any) -> None:
        def request() -> Any:
            if file.replace or not self._has_conditions:
                return self._call(method, file.path, **settings)
            try:
                return self._call(method, file.path, IfNoneMatch="*", **settings)
            except Fault as fault:
                if fault.status != 501:  # which a service without conditional writes answers
                    raise
            self._has_conditions = False
            return request()

        file.before_commit()
        if self.ask(file.name, request, lost) is None:
            raise Conflict

    def _pages(self, name: str, method: str, path: str, of: str, **settings: Any) -> Iterator[Json]:
        """Nothing, without the right to list."""
        while page := self.ask(name, partial(self._call, method, path, **settings), (403, 404)):
            yield from page.get(of, ())
            if not page.get("IsTruncated"):
                return
            settings |= {key[4:]: page[key] for key in page if key.startswith("Next")}

    def _call(
        self, method: str, path: str, data: bytes | None = None, md5: bytes = b"", **settings: Any
    ) -> Any:
        bucket, _, key = path.partition("/")
        if key:
            settings["Key"] = key
        if data is not None:
            md5 = md5 or hashlib.md5(data, usedforsecurity=False).digest()
            settings |= {"Body": io.BytesIO(data), "ContentMD5": base64.b64encode(md5).decode()}
        try:
            return self.client._call(method, Bucket=bucket, **settings)
        except Exception as error:
            if (fault := self.client.fault_of(error)) is None:
                raise
        is_void = fault.status == 409 and method == "complete_multipart_upload"  # begin it anew
        # S3 may also fail to complete an upload after it has answered with 200.
        if fault.status == 200 or (fault.detail in _WORTH_REPEATING and not is_void):
            fault.status = None
        raise fault
