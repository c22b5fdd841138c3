"""Brings rows with equal keys together through spills, however many there are.

A row is four int64s. The first is its key, and of rows with equal keys the second differs.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TypeAlias

import numpy as np

from mmbpe.cache.select.passes import PROGRESS
from mmbpe.runtime import progress
from mmbpe.runtime.arrays import Int64s
from mmbpe.runtime.budget import table_memory
from mmbpe.runtime.files import Sink, atomic_write, attempt_path, delete
from mmbpe.runtime.spill import PARTITION_BITS, PARTITIONS, append_run, read_blocks

Rows: TypeAlias = Int64s
ReadRows: TypeAlias = Callable[[], Iterator[Rows]]

NO_ROWS: Rows = np.empty((0, 4), np.int64)
_BYTES_PER_ROW = 384  # a table, as many rows again to sort into it, and a spill that is written
_MOST_ROWS = 1 << 19  # more would be no quicker
_ROWS_AT_ONCE = 1 << 13
_LEAST_ROWS_IN_BLOCK = 256


def _rows_that_fit() -> int:
    return min(table_memory() // _BYTES_PER_ROW, _MOST_ROWS)


class RowSpill:
    """Files each row under the partition that `partitions_of` gives for its key."""

    def __init__(self, file: Sink, partitions_of: Callable[[Int64s], Int64s]) -> None:
        self._file, self._partitions_of = file, partitions_of
        self._waiting, self._room = [NO_ROWS], _rows_that_fit()
        self.counts = np.zeros(PARTITIONS, np.int64)

    def add(self, rows: Rows) -> None:
        if len(rows):
            self._waiting.append(rows)
            self._room -= len(rows)
        if self._room <= 0:
            self.flush()

    def flush(self) -> None:
        rows = np.concatenate(self._waiting)
        self._waiting, self._room = [NO_ROWS], _rows_that_fit()
        partitions = self._partitions_of(rows[:, 0])
        self.counts += np.bincount(partitions, minlength=PARTITIONS)
        hashes = (partitions << 64 - PARTITION_BITS).view(np.uint64)
        append_run(self._file, hashes, lambda at: rows.take(at, 0).tobytes(), _LEAST_ROWS_IN_BLOCK)


@contextmanager
def spilling(path: Path, partitions_of: Callable[[Int64s], Int64s]) -> Iterator[RowSpill]:
    with atomic_write(path, durable=False) as file:
        yield (spill := RowSpill(file, partitions_of))
        spill.flush()


def spilled_rows(paths: Iterable[Path], partitions: range) -> Iterator[Rows]:
    waiting, count = [], 0
    for path in paths:
        for data, first, last in read_blocks(path, partitions, PROGRESS):
            # A copy, since a few rows of each must not keep many whole blocks.
            waiting.append(np.frombuffer(data, np.int64).reshape(-1, 4)[first:last].copy())
            if (count := count + last - first) >= _ROWS_AT_ONCE:
                yield np.concatenate(waiting)
                waiting, count = [], 0
                progress.keep_alive()
    if waiting:
        yield np.concatenate(waiting)


def groups(read: ReadRows, low: int, high: int, scratch: Path) -> Iterator[tuple[Rows, ReadRows]]:
    """For rising ranges of the keys from `low` up to `high`: the least row of each key, sorted,
    and a way to read all the rows of that range.

    Only the number of different keys must fit in memory, so one may have any number of rows. Too
    many are spilled again, in narrower ranges.
    """
    most = _rows_that_fit()
    table, waiting, count = NO_ROWS, [], 0
    for rows in read():
        waiting.append(rows)
        if (count := count + len(rows)) > most:
            table, waiting, count = _least_of_each_key([table, *waiting]), [], 0
            if len(table) > most:
                break
    else:  # rows that all fit are not read again
        yield _least_of_each_key([table, *waiting]), read if len(table) else waiting.__iter__
        return
    del table
    yield from _narrower_groups(read, low, high, scratch)


def _narrower_groups(
    read: ReadRows, low: int, high: int, scratch: Path
) -> Iterator[tuple[Rows, ReadRows]]:
    shift = max((high - low - 1).bit_length() - PARTITION_BITS, 0)
    path = attempt_path(scratch, "")
    try:
        with spilling(path, lambda keys: (keys - low) >> shift) as spill:
            for rows in read():
                spill.add(rows)
        ends, first = spill.counts.cumsum(), 0
        while first < PARTITIONS:
            room = ends[first] - spill.counts[first] + _rows_that_fit()
            last = max(int(ends.searchsorted(room, "right")), first + 1)
            some = partial(spilled_rows, [path], range(first, last))
            yield from groups(some, low + (first << shift), low + (last << shift), scratch)
            first = last
    finally:
        delete(path)


def _least_of_each_key(some: list[Rows]) -> Rows:
    rows = np.concatenate(some)
    order = rows[:, 0].argsort()
    keys, seconds = rows[order, 0], rows[order, 1]
    starts = np.flatnonzero(np.diff(keys, prepend=-1))
    least = np.repeat(np.minimum.reduceat(seconds, starts), np.diff(starts, append=len(keys)))
    kept: Int64s = order[seconds == least]
    return rows.take(kept, 0)
