"""Shares out a piece that can be read only from its start, such as a compressed file.

The driver reads it and hands its documents on in parts, and joins what the workers make of them.
So it is still one piece with one digest and one output, just as if one worker had done it all.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mmbpe.corpus.batch import Batch, size_of
from mmbpe.corpus.formats import spool
from mmbpe.corpus.planning.piece import Piece
from mmbpe.corpus.reading import reading as layout
from mmbpe.errors import Error
from mmbpe.jobs.work import Done, OutputFile, PartWriter, TaskInput, Work
from mmbpe.runtime import budget
from mmbpe.runtime.arrays import Int64s, read_arrays, write_arrays
from mmbpe.runtime.files import attempt_path, delete, explained_os_errors
from mmbpe.runtime.pool.pool import Pool

_PIECES_IN_AN_OUTSIZE_ONE = 4  # such as a row group or a tar's member that could not be divided


def is_worth_relaying(work: Work, piece: Piece, workers: int, total_bytes: int) -> bool:
    """Whether the other workers would otherwise spend much of the job waiting for this piece."""
    if piece.size <= layout.PIECE_BYTES * (1 if piece.is_alone else _PIECES_IN_AN_OUTSIZE_ONE):
        return False
    recipe = piece.recipe
    is_slow = recipe.compression in ("xz", "bzip2") or recipe.format == "counts" or recipe.group_by
    fed = work.workers_fed // 2 if is_slow else work.workers_fed
    return piece.size > 1.5 * total_bytes / min(workers, fed)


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
        has_groups = bool(self.pieces[0].recipe.group_by)
        with self._path.open("rb") as file:
            for (records,) in read_arrays(file, np.int64):
                batch = spool.read_batch(file, has_groups=has_groups)._replace(records=records)
                yield batch, np.zeros(size_of(batch), np.int64)


@dataclass
class _DoPart:
    write: PartWriter

    def __call__(self, part: _Part) -> tuple[Path, Any]:
        """An error is a result too, and waits its turn: the file's first fault is the one named."""
        path = attempt_path(part.path.parent, ".part")
        try:
            with explained_os_errors(path), path.open("wb") as file:
                return path, self.write(_PartInput(part), OutputFile(file))
        except Error as error:
            if budget.unmet_needs():
                raise
            return path, error.with_traceback(None)  # its frames hold the tables


class _Relay(TaskInput):
    is_relayed = True

    def __init__(self, piece: Piece, work: Work, pool: Pool) -> None:
        super().__init__([piece], work.cutter)
        self._work, self._pool = work, pool
        self._setback: budget.Shortfall | Error | None = None  # of reading

    def parts(self, write: PartWriter) -> Iterator[tuple[BinaryIO, Any]]:
        finished: dict[int, tuple[Path, Any]] = {}
        following = 0
        for part, outcome in self._pool.map(_DoPart(write), self._spooled(), ahead=True):
            delete(part.path)
            finished[part.number] = outcome
            while following in finished:
                path, result = finished.pop(following)
                if isinstance(result, Error):
                    raise result
                with path.open("rb") as file:
                    yield file, result
                delete(path)
                following += 1
        if self._setback:
            raise self._setback

    def _spooled(self) -> Iterator[_Part]:
        batches = self._until_setback()
        for number, first in enumerate(batches):
            path = attempt_path(self._work.scratch, ".part")
            with explained_os_errors(path), path.open("wb") as file:
                _fill(file, chain([first], batches), self._work)
            yield _Part(number, path, self.pieces[0])

    def _until_setback(self) -> Iterator[Batch]:
        """What was read before an error may hold an earlier one. The pool would take a shortfall
        for a worker's, and go on."""
        try:
            yield from (batch for batch, _ in self)
        except (budget.Shortfall, Error) as setback:
            self._setback = setback


def _fill(file: BinaryIO, batches: Iterator[Batch], work: Work) -> None:
    """Write one part."""
    ends_with_a_document = work.cutter and work.cutter.needs_parts_in_order
    for batch in batches:
        assert batch.records is not None
        write_arrays(file, batch.records)
        spool.write(file, batch)
        if file.tell() >= work.part_bytes and not (batch.unfinished and ends_with_a_document):
            break
