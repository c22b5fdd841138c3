"""Spills: rows that outgrew a table, filed by hash so that each range can be summed by itself.

A spill is a series of runs. A run holds one table's rows in the order of their partitions, which
are the top bits of their hashes. It is blocks that the caller packs, their index, and a trailer, so
that it is written in one pass and found from the file's end.
"""

import os
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from mmbpe.runtime.arrays import Integers, bounds_of
from mmbpe.runtime.files import Sink, explained_os_errors
from mmbpe.runtime.integrity import StoredFormat

PARTITION_BITS = 8
PARTITIONS = 1 << PARTITION_BITS

_TRAILER = struct.Struct("<QI")  # the checksum of the index, and the number of blocks
_BLOCK_HEADER = struct.Struct("<Q")  # its checksum
_MOST_ROWS_IN_BLOCK = 1 << 14


class SpilledBlock(NamedTuple):
    data: bytes
    first: int  # the rows from `first` up to `last` are in the partitions that were asked for
    last: int


def append_run(
    file: Sink, hashes: NDArray[np.uint64], pack: Callable[[Integers], bytes], least_rows: int
) -> None:
    """Append a row for each hash. `pack` makes a block of the rows with the given numbers.

    A block has a fixed cost, so small partitions share one until it has `least_rows`.
    """
    if not len(hashes):
        return
    partitions = (hashes >> 64 - PARTITION_BITS).astype(np.uint8)
    order = np.argsort(partitions, kind="stable")
    partition_rows = bounds_of(np.bincount(partitions, minlength=PARTITIONS), np.int64).tolist()
    block_rows = _block_bounds(partition_rows, least_rows)
    offsets = [0]
    for first, last in pairwise(block_rows):
        data = pack(order[first:last])
        file.write(_BLOCK_HEADER.pack(xxh3_64_intdigest(data, seed=first)))
        file.write(data)
        offsets.append(offsets[-1] + _BLOCK_HEADER.size + len(data))
    index = np.array(partition_rows + block_rows + offsets, "<i8").tobytes()
    file.write(index + _TRAILER.pack(xxh3_64_intdigest(index), len(block_rows) - 1))


def read_blocks(
    path: Path, partitions: range, kind: StoredFormat, section: tuple[int, int] | None = None
) -> Iterator[SpilledBlock]:
    """The checked blocks of these partitions, from every run, or those in a `section` of the
    file. `kind` words the errors.

    A spill that is cut exactly between two runs is a sound, shorter one: the caller has to
    compare its size or its totals.
    """
    with explained_os_errors(path):
        try:
            file = path.open("rb")
        except FileNotFoundError:
            raise kind.damaged(path, "the file is missing") from None
        with file:

            def read(position: int, count: int) -> bytes:
                if position < 0:
                    raise kind.damaged(path, "it is cut short")
                file.seek(position)
                return file.read(count)

            first_byte, start = section or (0, os.fstat(file.fileno()).st_size)
            while start > first_byte:
                checksum, blocks = _TRAILER.unpack(read(start - _TRAILER.size, _TRAILER.size))
                start -= _TRAILER.size + _index_size(blocks)
                if xxh3_64_intdigest(index := read(start, _index_size(blocks))) != checksum:
                    raise kind.damaged(path)
                numbers = np.frombuffer(index, "<i8")
                first, last = int(numbers[partitions.start]), int(numbers[partitions.stop])
                rows, offsets = numbers[PARTITIONS + 1 :].reshape(2, -1).tolist()
                start -= offsets[-1]
                if first == last:
                    continue
                for block in range(bisect_right(rows, first) - 1, bisect_left(rows, last)):
                    (checksum,) = _BLOCK_HEADER.unpack(
                        read(start + offsets[block], _BLOCK_HEADER.size)
                    )
                    data = file.read(offsets[block + 1] - offsets[block] - _BLOCK_HEADER.size)
                    row = rows[block]
                    if xxh3_64_intdigest(data, seed=row) != checksum:
                        raise kind.damaged(path)
                    yield SpilledBlock(data, max(first - row, 0), min(last, rows[block + 1]) - row)


def _index_size(blocks: int) -> int:
    """An index holds the row bounds of the partitions, then the blocks' row and byte bounds."""
    return 8 * (PARTITIONS + 1 + 2 * (blocks + 1))


def _block_bounds(partition_rows: list[int], least_rows: int) -> list[int]:
    """Blocks end where partitions do, but for a partition that fills several."""
    bounds = [0]
    for end in partition_rows:
        bounds += range(bounds[-1] + _MOST_ROWS_IN_BLOCK, end, _MOST_ROWS_IN_BLOCK)
        if end - bounds[-1] >= least_rows or bounds[-1] < end == partition_rows[-1]:
            bounds.append(end)
    return bounds
