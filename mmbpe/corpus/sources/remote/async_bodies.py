"""The body of an aiohttp answer, for a thread outside its event loop."""

from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any

from fsspec.asyn import sync

from mmbpe.corpus.sources.remote.client import CHUNK_BYTES


def chunks_of(answer: Any, read: Callable[[int], Any], loop: Any) -> Generator[bytes]:
    """`read` is the answer's own, or a client's wrapper that checks what comes."""

    async def rest() -> Any:
        return answer.content._read_nowait(-1)

    try:
        while chunk := sync(loop, read, CHUNK_BYTES):
            yield chunk
    except Exception:
        # aiohttp reports a broken connection before it hands over what had come by then.
        with suppress(AttributeError):
            yield sync(loop, rest)
        raise
