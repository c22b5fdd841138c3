"""The columns that `encode --keep` stored, for caches and views alike."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from mmbpe.cache.columns.reader import ColumnReader
from mmbpe.cache.columns.stored import TooManyBytes, types_of_columns
from mmbpe.cache.read.token_cache import (
    TokenCache,
    bases_of,
    identified_bases,
    manifest_of,
    origins,
)
from mmbpe.runtime.integrity import json_checksum
from mmbpe.runtime.sizes import MIB

_DOCUMENTS_AT_ONCE = 1 << 16
_BYTES_AT_ONCE = 2 * MIB


def column_names(cache: TokenCache) -> list[str]:
    """A view has those that all of its bases have."""
    return [*types_of_columns([base.path for base in bases_of(cache)])]


def reader_of(cache: TokenCache, name: str) -> ColumnReader:
    return ColumnReader(identified_bases(cache), name)


def read_column(cache: TokenCache, name: str, start: int, stop: int) -> Any:
    """An Arrow array, whose type is the same for any `start` and `stop`."""
    return reader_of(cache, name).at(*origins(cache, start, stop)[1:])


def column_identity(cache: TokenCache, name: str) -> str:
    """It changes if the values could."""
    stored = reader_of(cache, name).stored
    return json_checksum([manifest_of(cache).identity, [column.checksum for column in stored]])


def column_chunks(
    cache: TokenCache,
    readers: Sequence[ColumnReader],
    start: int,
    stop: int,
    most_bytes: int = _BYTES_AT_ONCE,
) -> Iterator[tuple[int, int, list[Any]]]:
    """Ranges of these documents, with an array from each reader and `most_bytes` in all.

    The mean size of a value is no guide: long ones may lie together, or be all that a view holds.
    """
    step, share = _DOCUMENTS_AT_ONCE, most_bytes // max(len(readers), 1)
    while start < stop:
        end = min(start + step, stop) if readers else stop
        places, most = origins(cache, start, end)[1:], share if end > start + 1 else math.inf
        try:
            arrays = [reader.at(*places, most) for reader in readers]
        except TooManyBytes:
            step = -(-(end - start) // 4)
            continue
        yield start, end, arrays
        start = end
        if all(array.nbytes < share // 2 for array in arrays):
            step = min(2 * step, _DOCUMENTS_AT_ONCE)
