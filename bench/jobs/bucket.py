"""One rank's epoch from the stand-in for S3, and its first batch after a resume."""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterable
from http.client import HTTPConnection
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any

from bench.jobs.bucket_server import COUNTS
from bench.jobs.common import Answer, files_of

BATCH_SIZE, BLOCK_SIZE, RANKS = 8, 4096, 8
_ID_BYTES = 2
_BATCHES_COMPARED = 100
_KEY, _SECRET = "dummy-key", "dummy-secret"
_EPOCH, _STATE, _DISK = Path("epoch.json"), Path("state.json"), Path("disk")


def digest(cache: str, url: str, packing: str | None) -> Answer:
    """Not timed: a hash of the rank's first batches and of its state then."""
    _confine()
    hasher, loader = hashlib.sha256(), _ours(cache, url, packing)
    for inputs, targets in islice(loader, _BATCHES_COMPARED):
        hasher.update(inputs.tobytes() + targets.tobytes())
    return {"batches_sha256": hasher.hexdigest(), "state": loader.state_dict()}


def epoch(tool: str, address: str, url: str, **way: Any) -> Answer:
    make, rows = _maker(tool, address, url, way), 0
    _counts(url)
    started, loader = perf_counter(), make()
    batches: Iterable[Any] = loader
    middle = len(loader) // 2
    for step, batch in enumerate(batches, 1):
        rows += len(batch[0] if tool == "mmbpe" else batch)
        if step == middle:
            _STATE.write_text(json.dumps(loader.state_dict()))
    seconds, counts = perf_counter() - started, _counts(url)
    figures = {
        "seconds": seconds,
        "tokens": rows * BLOCK_SIZE,
        "fetched_over_used": counts["bytes"] / (rows * BLOCK_SIZE * _ID_BYTES),
        "requests_a_row": counts["requests"] / rows,
        "disk_bytes": sum(path.stat().st_size for path in files_of(_DISK)),
    }
    _EPOCH.write_text(json.dumps(figures))
    return figures


def resume(tool: str, address: str, url: str, **way: Any) -> Answer:
    """As on a new machine, with nothing on its disk. Gives the epoch's figures too."""
    if _DISK.exists():
        _DISK.rename("old-disk")
    make, state = _maker(tool, address, url, way), json.loads(_STATE.read_text())
    started, loader = perf_counter(), make()
    loader.load_state_dict(state)
    next(iter(loader))
    return {**json.loads(_EPOCH.read_text()), "first_batch_seconds": perf_counter() - started}


def write_chunks(tokens: str, folder: str) -> Answer:
    """The same ids in litData's format, in chunks of the size that it recommends."""
    _confine()
    import numpy as np
    from litdata import TokensLoader
    from litdata.streaming.cache import Cache

    ids, step = np.memmap(tokens, np.uint16, "r"), 64 * (BLOCK_SIZE + 1)
    Path(folder).mkdir()
    chunks = Cache(folder, chunk_bytes="64MB", item_loader=TokensLoader())
    for number, start in enumerate(range(0, len(ids), step)):
        chunks[number] = np.array(ids[start : start + step])
    chunks.done()
    chunks.merge()
    return {}


def _maker(tool: str, address: str, url: str, way: Answer) -> Callable[[], Any]:
    """The imports are done here, off the clock."""
    _confine()
    if tool == "mmbpe":
        import mmbpe.corpus.sources.remote.s3
        import mmbpe.loader.loader  # noqa: F401

        return lambda: _ours(address, url, **way)
    os.environ.update(WORLD_SIZE=str(RANKS), GLOBAL_RANK="0", NNODES=str(RANKS))
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # its quickest client, without TLS

    def make() -> Any:
        dataset = StreamingDataset(
            address,
            cache_dir=str(_DISK.absolute()),
            item_loader=TokensLoader(block_size=BLOCK_SIZE + 1),
            shuffle=True,
            drop_last=True,
            storage_options={"endpoint_url": url},
        )
        return StreamingDataLoader(dataset, batch_size=BATCH_SIZE, **way)

    return make


def _ours(cache: str, url: str, packing: str | None) -> Any:
    from mmbpe import Loader, TokenCache

    opened = TokenCache.open(cache, storage_options={"endpoint_url": url})
    sizes: Answer = {"batch_size": BATCH_SIZE, "block_size": BLOCK_SIZE, "world_size": RANKS}
    return Loader(opened, packing=packing, epochs=1, **sizes)


def _confine() -> None:
    """No version check, no look for credentials, and no connection beyond loopback."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "LIGHTNING_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID=_KEY,
        AWS_SECRET_ACCESS_KEY=_SECRET,
        AWS_DEFAULT_REGION="us-east-1",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_EC2_METADATA_DISABLED="true",
        LITDATA_DISABLE_VERSION_CHECK="1",
        MMBPE_HOME=str(_DISK.absolute()),
        no_proxy="127.0.0.1",
    )

    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        is_connect = event == "socket.connect" and isinstance(arguments[1], tuple)
        if is_connect or event == "socket.getaddrinfo":
            host = arguments[1][0] if is_connect else arguments[0]
            if host != "127.0.0.1":
                raise SystemExit(f"The job tried to reach {host}.")

    sys.addaudithook(refuse)


def _counts(url: str) -> Answer:
    connection = HTTPConnection(url.removeprefix("http://"))
    connection.request("GET", COUNTS)
    counts: Answer = json.load(connection.getresponse())
    return counts
