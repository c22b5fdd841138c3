"""The body of an aiohttp answer, for a thread outside its event loop."""

from collections.abc import Generator
from contextlib import suppress
from typing import Any

import aiohttp
from fsspec.asyn import sync

from mmbpe.corpus.sources.remote.client import CHUNK_BYTES


def chunks_of(answer: aiohttp.ClientResponse, loop: Any) -> Generator[bytes]:
    async def rest() -> Any:
        return answer.content._read_nowait(-1)

    try:
        while chunk := sync(loop, answer.content.read, CHUNK_BYTES):
            yield chunk
    except (aiohttp.ClientError, TimeoutError):
        # aiohttp reports a broken connection before it hands over what had come by then.
        with suppress(AttributeError, TimeoutError):
            yield sync(loop, rest)
        raise
