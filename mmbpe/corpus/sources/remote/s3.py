"""S3 and its likes, through s3fs. Listings come a page at a time, and objects as streams."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import aiohttp
import s3fs
from botocore import exceptions
from fsspec.asyn import sync

from mmbpe.corpus.sources.remote.addresses import shown, user_of
from mmbpe.corpus.sources.remote.client import (
    ANY_VERSION,
    CHUNK_BYTES,
    FOLDER,
    Changed,
    Client,
    Fault,
    Stat,
)
from mmbpe.errors import UsageError

# S3 answers these with 400 or 403, though it is the credentials that are at fault.
_BAD_CREDENTIALS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken")
_BROKEN = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    aiohttp.ClientError,
)


class S3Client(Client):
    how_to_log_in = (
        "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; for a public bucket, "
        "pass --storage-option anon=true"
    )

    def __init__(self, address: str, options: Mapping[str, Any]) -> None:
        super().__init__(address, options)
        # The attempts are counted in one place, or their numbers would multiply.
        once = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 64}
        config = {**once, **options.get("config_kwargs", {})}
        self._files = s3fs.S3FileSystem(
            **{**options, "config_kwargs": config}, skip_instance_cache=True
        )
        self._files.retries = 1

    def locate(self, address: str) -> tuple[str, str]:
        if user_of(address):
            raise UsageError(f"{shown(address)}: an address takes no keys. {self.how_to_log_in}.")
        path = address.partition("://")[2]
        return f"s3://{path}", path

    def stat(self, path: str) -> Stat:
        bucket, _, key = path.partition("/")
        if key and not key.endswith("/"):
            try:
                head = self._call("head_object", Bucket=bucket, Key=key)
                return Stat(False, head["ContentLength"], head["ETag"].strip('"'))
            except (FileNotFoundError, PermissionError):
                pass  # an answer to HEAD has no body, so only the listing can say what is wrong
        page = self._page(path, MaxKeys=1)
        if key and not page.get("Contents") and not page.get("CommonPrefixes"):
            self._call("head_object", Bucket=bucket, Key=key)
        return FOLDER

    def entries(self, path: str, name: str) -> Iterator[tuple[str, Stat]]:
        following: dict[str, str] = {}
        while True:
            page = self.retrying(name, partial(self._page, path, **following))
            for folder in page.get("CommonPrefixes", ()):
                yield folder["Prefix"][:-1].rpartition("/")[2] + "/", FOLDER
            for file in page.get("Contents", ()):
                if entry := file["Key"].rpartition("/")[2]:  # else it only marks the folder
                    yield entry, Stat(False, file["Size"], file["ETag"].strip('"'))
            if not page.get("IsTruncated"):
                return
            following = {"ContinuationToken": page["NextContinuationToken"]}

    def below(self, path: str, entry: str) -> str:
        return path + entry if path.endswith("/") else f"{path}/{entry}"

    def chunks(self, path: str, stat: Stat, start: int, end: int) -> Generator[bytes]:
        bucket, _, key = path.partition("/")
        answer = self._call("get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{end - 1}")
        body, loop = answer["Body"], self._files.loop
        try:
            if stat.tag not in (answer["ETag"].strip('"'), ANY_VERSION):
                raise Changed
            if answer["ContentLength"] != end - start:
                raise ValueError("the server does not keep to the range asked for")
            while chunk := sync(loop, body.read, CHUNK_BYTES):
                yield chunk
        except _BROKEN:
            # aiohttp reports a broken connection before it hands over what had come by then.
            with suppress(AttributeError):
                yield getattr(body, "_raw_stream", body).content._read_nowait(-1)
            raise
        finally:
            loop.call_soon_threadsafe(body.close)

    def fault_of(self, error: Exception) -> Fault | None:
        if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            return Fault(401, "none were found")
        if isinstance(cause := error.__cause__ or error, exceptions.ClientError):
            code, about = (
                cause.response["Error"].get("Code", ""),
                cause.response["ResponseMetadata"],
            )
            status = 408 if code == "RequestTimeout" else about["HTTPStatusCode"]
            status = 401 if code in _BAD_CREDENTIALS else status
            pause = about.get("HTTPHeaders", {}).get("retry-after", "")
            return Fault(status, "" if code.isdecimal() else code, pause)
        return Fault(None, str(error)) if isinstance(error, _BROKEN) else super().fault_of(error)

    def _page(self, path: str, **settings: object) -> Any:
        bucket, _, key = path.partition("/")
        prefix = key and key.removesuffix("/") + "/"
        return self._call(
            "list_objects_v2", Bucket=bucket, Prefix=prefix, Delimiter="/", **settings
        )

    def _call(self, method: str, **settings: object) -> Any:
        return self._files.call_s3(method, **settings, **self._files.req_kw)
