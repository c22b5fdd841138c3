"""The scratch files in which the batches of a stream, or of a relayed piece, wait for a worker."""

import json
import struct
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from mmbpe.corpus.batch import KEPT, RECORD, Batch, column_of
from mmbpe.corpus.context import ReadContext
from mmbpe.corpus.formats.format import Format
from mmbpe.runtime.integrity import Hasher

# Bytes, documents, continued, unfinished, and whether a column of numbers follows the text.
_HEADER = struct.Struct("<II???")


class SpoolWriter:
    """The `hasher` names a stream's cache, and `size` ends its parts: change neither's bytes."""

    def __init__(self, file: IO[bytes], *, hashes: bool = True) -> None:
        self.file, self.hasher, self.size, self._hashes = file, Hasher(), 0, hashes

    def write(self, batch: Batch) -> None:
        columns = dict(batch.columns)
        records = columns.pop(RECORD)
        kept = {name: columns.pop(name) for name in batch.columns if name.startswith(KEPT)}
        kinds = {name: values.dtype.str for name, values in (columns | kept).items()}
        self.file.write(json.dumps(kinds).encode() + b"\n")
        has_numbers = any(values.dtype != object for values in columns.values())
        header = _HEADER.pack(len(batch.data), batch.size, *batch[2:4], has_numbers)
        cells = map(_bytes_of, columns.values())
        for part in (header, batch.offsets.astype("<i4").tobytes(), batch.data, *cells):
            self.hasher.update(part if self._hashes else b"")
            self.size += self.file.write(part)
        self.file.writelines(map(_bytes_of, kept.values()))
        self.file.write(records.astype(np.int64).data)


def _bytes_of(values: NDArray[Any]) -> bytes:
    is_json = values.dtype == object
    return json.dumps(values.tolist()).encode() + b"\n" if is_json else values.tobytes()


def spooled_batches(file: IO[bytes]) -> Iterator[Batch]:
    while kinds := file.readline():
        size, count, continued, unfinished, _ = _HEADER.unpack(file.read(_HEADER.size))
        offsets, data = np.frombuffer(file.read(4 * (count + 1)), "<i4"), file.read(size)
        columns = {
            name: column_of(json.loads(file.readline()))
            if np.dtype(kind).hasobject
            else np.frombuffer(file.read(count * np.dtype(kind).itemsize), kind)
            for name, kind in (json.loads(kinds) | {RECORD: "i8"}).items()
        }
        yield Batch(data, offsets, continued, unfinished, columns)


class Spool(Format):
    def read(self, context: ReadContext) -> Iterator[Batch]:
        with context.source.open() as file:
            yield from spooled_batches(file)
