"""A stand-in for S3 on loopback, too quick to be what is measured. It checks no signature."""

import asyncio
import json
import re
from contextlib import suppress
from email.utils import formatdate
from pathlib import Path
from urllib.parse import unquote, urlsplit

from bench.jobs.common import Answer

COUNTS = "/counts"  # gives the requests and bytes since it was last asked


def serve(folder: str, delay: float) -> Answer:
    """Each folder in `folder` is a bucket. It prints its address, and runs until it is ended."""
    counts = {"requests": 0, "bytes": 0}

    async def answer(head: str, writer: asyncio.StreamWriter) -> None:
        def begin(status: int, size: int, *more: str) -> None:
            lines = (f"HTTP/1.1 {status} -", f"Content-Length: {size}", *more, "", "")
            writer.write("\r\n".join(lines).encode())

        method, target, _ = head.split(" ", 2)
        if target == COUNTS:
            begin(200, len(data := json.dumps(counts).encode()))
            writer.write(data)
            counts.update(requests=0, bytes=0)
            return
        counts["requests"] += 1
        await asyncio.sleep(delay)
        if not (path := Path(folder + unquote(urlsplit(target).path))).is_file():
            begin(404, 0)
            return
        about = path.stat()
        tags = f'ETag: "{about.st_ino}"', f"Last-Modified: {formatdate(0, usegmt=True)}"
        start, stop = 0, about.st_size
        if wanted := re.search(r"(?im)^range: bytes=(\d+)-(\d*)", head):
            start, stop = int(wanted[1]), min(int(wanted[2] or stop) + 1, stop)
            given = f"Content-Range: bytes {start}-{stop - 1}/{about.st_size}"
            begin(206, stop - start, given, *tags)
        else:
            begin(200, stop, *tags)
        if method == "GET" and stop > start:
            counts["bytes"] += stop - start
            with path.open("rb", buffering=0) as file:
                if stop - start > 1 << 16:
                    loop = asyncio.get_running_loop()
                    await loop.sendfile(writer.transport, file, start, stop - start)
                else:
                    file.seek(start)
                    writer.write(file.read(stop - start))

    async def talk(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                await answer((await reader.readuntil(b"\r\n\r\n")).decode(), writer)
        writer.close()

    async def run() -> None:
        server = await asyncio.start_server(talk, "127.0.0.1", 0, backlog=1024)
        print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
        await server.serve_forever()

    asyncio.run(run())
    return {}
