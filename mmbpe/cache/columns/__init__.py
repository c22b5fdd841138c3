"""The columns that `encode --keep` stored, for caches and views alike."""

from collections.abc import Iterator
from typing import Any

from mmbpe.cache.columns.reader import ColumnReader
from mmbpe.cache.columns.stored import types_of_columns
from mmbpe.cache.read.token_cache import TokenCache, bases_of, manifest_of, origins
from mmbpe.runtime.integrity import json_checksum
from mmbpe.runtime.sizes import MIB

_DOCUMENTS_AT_ONCE = 1 << 16
_BYTES_AT_ONCE = 2 * MIB


def column_names(cache: TokenCache) -> list[str]:
    """A view has those that all of its bases have."""
    return [*types_of_columns([base.path for base in bases_of(cache)])]


def reader_of(cache: TokenCache, name: str) -> ColumnReader:
    return ColumnReader([base.path for base in bases_of(cache)], name)


def read_column(cache: TokenCache, name: str, start: int, stop: int) -> Any:
    """An Arrow array, whose type is the same for any `start` and `stop`."""
    return reader_of(cache, name).at(*origins(cache, start, stop)[1:])


def column_identity(cache: TokenCache, name: str) -> str:
    """It changes if the values could."""
    stored = reader_of(cache, name).stored
    return json_checksum([manifest_of(cache).identity, [column.checksum for column in stored]])


def documents_at_once(cache: TokenCache, name: str) -> int:
    """How many values take a few MiB, on average."""
    sizes = zip(reader_of(cache, name).stored, bases_of(cache), strict=True)
    mean = max(column.size // max(len(base), 1) for column, base in sizes) + 1
    return min(max(_BYTES_AT_ONCE // mean, 1), _DOCUMENTS_AT_ONCE)


def column_chunks(cache: TokenCache, name: str) -> Iterator[tuple[int, Any]]:
    """All of a column in small arrays, each with the number of its first document."""
    reader, step = reader_of(cache, name), documents_at_once(cache, name)
    for start in range(0, len(cache), step):
        yield start, reader.at(*origins(cache, start, min(start + step, len(cache)))[1:])
