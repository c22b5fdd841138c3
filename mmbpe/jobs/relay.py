"""Shares out a piece that can be read only from its start, such as a compressed file.

The driver reads it and hands its documents on in parts, and joins what the workers make of them.
So it is still one piece with one digest and one output, just as if one worker had done it all.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mmbpe.corpus.batch import Batch, size_of
from mmbpe.corpus.planning.piece import Piece
from mmbpe.corpus.reading import reading as layout
from mmbpe.jobs.work import Done, OutputFile, PartWriter, TaskInput, Work
from mmbpe.runtime import budget
from mmbpe.runtime.arrays import Int64s, read_arrays, write_arrays
from mmbpe.runtime.files import attempt_path, delete, explained_os_errors
from mmbpe.runtime.pool.pool import Pool

# How many workers one reader can keep busy.
_WORKERS_FED, _WORKERS_FED_SLOWLY = 4, 2


def is_worth_relaying(piece: Piece, workers: int, total_bytes: int) -> bool:
    """Whether the other workers would otherwise spend much of the job waiting for this piece."""
    recipe = piece.recipe
    if piece.size <= layout.PIECE_BYTES or not piece.is_alone:
        return False
    fed = _WORKERS_FED_SLOWLY if recipe.compression in ("xz", "bzip2") else _WORKERS_FED
    is_plain_text = recipe.format not in ("parquet", "arrow", "counts") and not recipe.group_by
    return is_plain_text and piece.size > 1.5 * total_bytes / min(workers, fed)


def relayed(work: Work, piece: Piece, pool: Pool) -> Done | None:
    """None if the driver has no room to read it, which leaves it to a worker."""
    # What the driver may hold of a long document, a worker must be able to hold too.
    shares = replace(pool.shares, reserve=min(pool.spare_in_driver, pool.shares.reserve))
    try:
        with budget.within(shares):
            return work.run(_Relay(piece, work, pool))
    except budget.Shortfall:
        return None


@dataclass(frozen=True)
class _Part:
    number: int
    path: Path  # of its batches
    piece: Piece


class _PartInput(TaskInput):
    def __init__(self, part: _Part) -> None:
        super().__init__([part.piece], None)
        self._path = part.path

    def __iter__(self) -> Iterator[tuple[Batch, Int64s]]:
        with self._path.open("rb") as file:
            for flags, offsets, records, data in read_arrays(file, bool, np.int32, np.int64, "u1"):
                continued, unfinished = flags.tolist()
                batch = Batch(data.base, offsets, continued, unfinished, records=records)
                yield batch, np.zeros(size_of(batch), np.int64)


@dataclass
class _DoPart:
    write: PartWriter

    def __call__(self, part: _Part) -> tuple[Path, Any]:
        path = attempt_path(part.path.parent, ".part")
        with explained_os_errors(path), path.open("wb") as file:
            return path, self.write(_PartInput(part), OutputFile(file))


class _Relay(TaskInput):
    is_relayed = True

    def __init__(self, piece: Piece, work: Work, pool: Pool) -> None:
        super().__init__([piece], work.cutter)
        self._work, self._pool = work, pool
        self._shortfall: budget.Shortfall | None = None

    def parts(self, write: PartWriter) -> Iterator[tuple[BinaryIO, Any]]:
        finished: dict[int, tuple[Path, Any]] = {}
        following = 0
        for part, outcome in self._pool.map(_DoPart(write), self._spooled()):
            delete(part.path)
            finished[part.number] = outcome
            while following in finished:
                path, result = finished.pop(following)
                with path.open("rb") as file:
                    yield file, result
                delete(path)
                following += 1
        if self._shortfall:
            raise self._shortfall

    def _spooled(self) -> Iterator[_Part]:
        batches = (batch for batch, _ in self)
        numbers, documents = count(), 0
        try:
            for first in batches:
                path = attempt_path(self._work.scratch, ".part")
                with explained_os_errors(path), path.open("wb") as file:
                    documents += _fill(file, chain([first], batches), documents, self._work)
                yield _Part(next(numbers), path, self.pieces[0])
        except budget.Shortfall as shortfall:  # the pool would take it for a worker's, and go on
            self._shortfall = shortfall


def _fill(file: BinaryIO, batches: Iterator[Batch], documents_before: int, work: Work) -> int:
    """Write one part, as a piece in which its documents are the first. Returns how many end."""
    ended = 0
    for batch in batches:
        assert batch.records is not None
        flags, text = np.array([batch.continued, batch.unfinished]), np.frombuffer(batch.data, "u1")
        offsets = batch.offsets.astype(np.int32, copy=False)
        write_arrays(file, flags, offsets, batch.records - documents_before, text)
        ended += size_of(batch) - batch.unfinished
        may_end = not (batch.unfinished and work.needs_documents_in_order)
        if may_end and file.tell() >= work.part_bytes:
            break
    return ended
