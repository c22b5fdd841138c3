"""The scratch files in which the documents of a stream wait for a worker."""

import json
import struct
from collections.abc import Iterator
from typing import IO

import numpy as np

from mmbpe.corpus.batch import Batch, size_of
from mmbpe.corpus.reading.reading import Reading

# Bytes, documents, continued, unfinished, and whether counts follow the offsets and the bytes.
_HEADER = struct.Struct("<II???")


def write(file: IO[bytes], batch: Batch) -> None:
    flags = (batch.continued, batch.unfinished, batch.counts is not None)
    file.write(_HEADER.pack(len(batch.data), size_of(batch), *flags))
    file.write(batch.offsets.astype("<i4").tobytes())
    file.write(batch.data)
    if batch.counts is not None:
        file.write(batch.counts.astype("<i8").tobytes())
    if batch.groups is not None:
        file.write(json.dumps(batch.groups.tolist()).encode() + b"\n")


def read(reading: Reading) -> Iterator[Batch]:
    with reading.open() as file:
        for skipped in reading.skipped_before:
            reading.skipped_in_spool = skipped
            yield read_batch(file, has_groups=bool(reading.recipe.group_by))


def read_batch(file: IO[bytes], *, has_groups: bool) -> Batch:
    size, count, continued, unfinished, has_counts = _HEADER.unpack(file.read(_HEADER.size))
    offsets = np.frombuffer(file.read(4 * (count + 1)), "<i4")
    data = file.read(size)
    counts = np.frombuffer(file.read(8 * count), "<i8") if has_counts else None
    groups = np.array(json.loads(file.readline()), object) if has_groups else None
    return Batch(data, offsets, continued, unfinished, counts, None, groups)
