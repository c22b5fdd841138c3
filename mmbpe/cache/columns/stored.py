"""The files of a cache's columns: columns.json, which lists them, and CHECKSUM.column for each.

A column's file is an Arrow stream, and then an index of its record batches, here called blocks.
docs/caches.md describes both. Only this module reads them.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from mmbpe.cache.columns.values import array_of, arrow_type, taken, type_name
from mmbpe.cache.layout import COLUMN_SUFFIX, COLUMNS, FORMAT
from mmbpe.cache.read.stored_file import stored_file
from mmbpe.runtime.arrays import Int64s
from mmbpe.runtime.files import explained_os_errors, move, sync_file
from mmbpe.runtime.integrity import Damaged, OutputFile
from mmbpe.runtime.sizes import KIB

_BLOCK_DOCUMENTS = 1 << 13
_BLOCK_BYTES = 256 * KIB
_INDEX = np.dtype([(name, "<u8") for name in ("first", "documents", "start", "size", "checksum")])
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class TooManyBytes(Exception):
    """The values that were asked for together."""


class StoredColumn(NamedTuple):
    checksum: str
    size: int
    blocks: int
    kinds: list[str]  # of its values, which give its type, alone or with the columns of a view

    @property
    def type(self) -> str:
        return type_name(self.kinds)

    def path_in(self, cache: Path) -> Path:
        return cache / (self.checksum + COLUMN_SUFFIX)

    def verify(self, cache: Path) -> None:
        FORMAT.check_file(self.path_in(cache), self.size, self.checksum)

    def check_for_use(self, cache: Path) -> None:
        """It is read only if it was written to since it was listed."""
        FORMAT.check_file(path := self.path_in(cache), self.size)
        if path.stat().st_mtime_ns >= (cache / COLUMNS).stat().st_mtime_ns:
            self.verify(cache)

    def values(self, cache: Path, documents: Int64s, most_bytes: float) -> Any:
        """Those of some documents, in rising order, as an array. Each block is checked."""
        from mmbpe.corpus.formats.arrow_values import pa

        path, size = self.path_in(cache), self.blocks * _INDEX.itemsize
        file = stored_file(path)
        index = np.frombuffer(file.read(self.size - size, size), _INDEX)
        schema, firsts = _schema(self.type), index["first"].astype(np.int64)
        found, done = [pa.nulls(0, schema.types[0])], 0
        while done < len(documents):
            row = index[firsts.searchsorted(documents[done], "right") - 1]
            first, count, start, size, checksum = row.tolist()
            is_sane = first <= documents[done] < first + count and start + size < self.size
            data = file.read(start, size) if is_sane else b""
            if not data or _checksum(data, first, count) != checksum:
                raise FORMAT.damaged(path)
            block = pa.ipc.read_record_batch(pa.py_buffer(data), schema).column(0)
            own = documents[done : documents.searchsorted(first + count)] - first
            steps = np.diff(own)
            if not steps.all():  # the repeats of one long value may be any number of bytes
                distinct, repeats = np.unique(own, return_counts=True)
                if taken(block, distinct).nbytes * int(repeats.max()) > most_bytes:
                    raise TooManyBytes
            if (steps == 1).all():  # copied, since a slice would hold all of its block
                found.append(pa.concat_arrays([block.slice(int(own[0]), len(own))]))
            else:
                found.append(taken(block, own))
            if (most_bytes := most_bytes - found[-1].nbytes) < 0:
                raise TooManyBytes
            done += len(own)
        return pa.concat_arrays(found)


def columns_in(cache: Path, identity: str | None = None) -> dict[str, StoredColumn]:
    """By name, in the order that they were kept. An export may no longer be of this `identity`."""
    with explained_os_errors(cache):
        if not (cache / COLUMNS).exists():
            return {}
    record = FORMAT.read(cache / COLUMNS)
    if identity not in (None, record.get("identity")):
        raise Damaged(
            f"{cache / COLUMNS} lists the columns of another cache.",
            "If the cache was replaced, open it again. Else delete that file.",
        )
    return {
        each["name"]: StoredColumn(each["checksum"], each["size"], each["blocks"], each["kinds"])
        for each in record["columns"]
    }


def types_of_columns(bases: Sequence[Path]) -> dict[str, str]:
    """Of those that all of these caches have."""
    listed = [*map(columns_in, bases)]
    names = (name for name in listed[0] if all(name in columns for columns in listed))
    return {name: type_name({k for each in listed for k in each[name].kinds}) for name in names}


def listing_of(identity: str, columns: Mapping[str, StoredColumn]) -> bytes:
    """What columns.json holds."""
    listed = [{"name": name, "type": c.type, **c._asdict()} for name, c in columns.items()]
    return FORMAT.dumps({"identity": identity, "columns": listed})


def write_column(values: Iterable[Any], kinds: Iterable[str], folder: Path) -> StoredColumn:
    """Into a scratch folder. `kinds` are those of the values."""
    with explained_os_errors(draft := folder / "column"), draft.open("wb") as file:
        column = stream_column(values, kinds, file)
    sync_file(draft)
    move(draft, column.path_in(folder))
    return column


def stream_column(values: Iterable[Any], kinds: Iterable[str], file: BinaryIO) -> StoredColumn:
    from mmbpe.corpus.formats.arrow_values import pa

    kinds, out = sorted(kinds), OutputFile(file)
    schema, first = _schema(type_name(kinds)), 0
    rows = []
    out.write(schema.serialize())
    for block in _blocks(values):
        array = array_of(block, type_name(kinds))
        data = pa.RecordBatch.from_arrays([array], schema=schema).serialize()
        rows.append((first, len(block), out.size, len(data), _checksum(data, first, len(block))))
        out.write(data)
        first += len(block)
    out.write(_END_OF_STREAM + np.array(rows, _INDEX).tobytes())
    return StoredColumn(out.checksum(), out.size, len(rows), kinds)


def _blocks(values: Iterable[Any]) -> Iterator[list[Any]]:
    """They depend on the values alone, so that equal columns have equal checksums."""
    block, size = [], 0
    for value in values:
        block.append(value)
        if type(value) is str or type(value) is list:
            size += len(str(value))
        if size >= _BLOCK_BYTES or len(block) == _BLOCK_DOCUMENTS:
            yield block
            block, size = [], 0
    if block:
        yield block


def _checksum(data: Any, first: int, count: int) -> int:
    """The seed makes it cover the block's row of the index too."""
    return xxh3_64_intdigest(data, seed=(first + (count << 48)) % (1 << 64))


def _schema(name: str) -> Any:
    from mmbpe.corpus.formats.arrow_values import pa

    return pa.schema([("value", arrow_type(name))])
