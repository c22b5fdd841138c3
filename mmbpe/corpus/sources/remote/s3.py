"""S3 and its likes, through s3fs. Listings come a page at a time, and objects as streams."""

from collections.abc import Generator, Iterator, Mapping
from functools import partial
from typing import Any

import aiohttp
import s3fs
from botocore import exceptions

from mmbpe.corpus.sources.remote.addresses import shown, user_of
from mmbpe.corpus.sources.remote.async_bodies import chunks_of
from mmbpe.corpus.sources.remote.client import (
    ANY_VERSION,
    FOLDER,
    Changed,
    Client,
    Fault,
    Stat,
    require_known_encoding,
    retry_after_in,
)
from mmbpe.corpus.sources.remote.signed_requests import SignedRequests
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
        self._signed = SignedRequests(self._files)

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
        pages = self._pages(path, f"s3://{path}", MaxKeys=1)
        if not any(page.get("Contents") or page.get("CommonPrefixes") for page in pages) and key:
            self._call("head_object", Bucket=bucket, Key=key)
        return FOLDER

    def entries(self, path: str, name: str) -> Iterator[tuple[str, Stat]]:
        for page in self._pages(path, name):
            for folder in page.get("CommonPrefixes", ()):
                yield folder["Prefix"][:-1].rpartition("/")[2] + "/", FOLDER
            for file in page.get("Contents", ()):
                if entry := file["Key"].rpartition("/")[2]:  # else it only marks the folder
                    yield entry, Stat(False, file["Size"], file["ETag"].strip('"'))

    def below(self, path: str, entry: str) -> str:
        return path + entry if path.endswith("/") else f"{path}/{entry}"

    def chunks(self, path: str, stat: Stat, start: int, end: int) -> Generator[bytes]:
        bucket, _, key = path.partition("/")
        get = partial(
            self._call, "get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{end - 1}"
        )
        if stat.tag == ANY_VERSION and (data := self._signed.repeat(path, stat.size, start, end)):
            yield data
            return
        answer = self._signed.note(path, get) if stat.tag == ANY_VERSION else get()
        body, loop = answer["Body"], self._files.loop
        try:
            if stat.tag not in (answer["ETag"].strip('"'), ANY_VERSION):
                raise Changed
            if answer["ContentLength"] != end - start:
                raise ValueError("the server does not keep to the range asked for")
            require_known_encoding(answer.get("ContentEncoding", ""))
            yield from chunks_of(getattr(body, "_raw_stream", body), body.read, loop)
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
            if status == 503 and cause.operation_name == "HeadObject":  # it has no body to say so
                code = "SlowDown"
            pause = retry_after_in(about.get("HTTPHeaders", {}))
            return Fault(status, "" if code.isdecimal() else code, pause)
        return Fault(None, str(error)) if isinstance(error, _BROKEN) else super().fault_of(error)

    def _pages(self, path: str, name: str, **settings: object) -> Iterator[Any]:
        """A page may be empty though more follow, as among many deleted versions."""
        bucket, _, key = path.partition("/")
        prefix = key and key.removesuffix("/") + "/"
        settings |= {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/"}
        while True:
            yield (page := self.retrying(name, partial(self._call, "list_objects_v2", **settings)))
            if not page.get("IsTruncated"):
                return
            settings["ContinuationToken"] = page["NextContinuationToken"]

    def _call(self, method: str, **settings: object) -> Any:
        return self._files.call_s3(method, **settings, **self._files.req_kw)
