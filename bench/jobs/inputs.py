"""A corpus in any form, 16 MB at a time, read as fast as Python's libraries can."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import IO, Any, TypeVar

from bench.jobs.common import SEPARATOR, batches, documents, files_of

Item = TypeVar("Item")

_BYTES_AT_A_TIME = 16_000_000
_ROWS_AT_A_TIME = 4000  # which for English is about as much


def strings(corpus: str) -> Iterator[list[str]]:
    if corpus.endswith(".parquet"):
        return _read_ahead(column.to_pylist() for column in _columns(corpus))
    if corpus.endswith(".txt"):
        return _read_ahead(batches(documents(corpus)))
    return _read_ahead(_records(corpus))


def arrow_columns(corpus: str) -> Iterator[Any]:
    return _read_ahead(_columns(corpus))


def text_blocks(corpus: str) -> Iterator[bytes]:
    """Whole documents, with their separators."""
    return _read_ahead(_blocks(lambda: open(corpus, "rb"), SEPARATOR.encode()))


def _blocks(opener: Callable[[], IO[bytes]], ending: bytes) -> Iterator[bytes]:
    rest = b""
    with opener() as file:
        while block := file.read(_BYTES_AT_A_TIME):
            if (end := block.rfind(ending)) < 0:
                rest += block
            else:
                yield rest + memoryview(block)[:end]
                rest = block[end + len(ending) :]
    if rest := rest.removesuffix(ending):
        yield rest


def _columns(corpus: str) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    return (batch["text"] for batch in ParquetFile(corpus).iter_batches(_ROWS_AT_A_TIME))


def _records(corpus: str) -> Iterator[list[str]]:
    import orjson
    import zstandard
    from isal import igzip

    for path in files_of(corpus):
        opener = igzip.open if path.suffix == ".gz" else zstandard.open
        for block in _blocks(partial(opener, path, "rb"), b"\n"):
            yield [orjson.loads(line)["text"] for line in block.split(b"\n")]


def _read_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """The next item is made in a thread, so that no core waits for it."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item
