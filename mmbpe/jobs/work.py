"""What a worker does for a job: read each piece once, and write one checksummed file.

Each task is safe to run twice.

A piece that can be read only from its start, such as a compressed file, may be relayed: the driver
reads it, hands its documents on in parts, and joins what the workers make of them. So it is still
one piece with one digest and one output, just as if one worker had done it all.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, Generic, NamedTuple, TypeVar

from mmbpe.corpus.batch import Batch
from mmbpe.corpus.formats import format as contract
from mmbpe.corpus.formats.registry import FORMATS
from mmbpe.corpus.formats.spool import SpoolWriter, spooled_batches
from mmbpe.corpus.memory import use_spare_memory
from mmbpe.corpus.piece import Piece, PieceReader
from mmbpe.errors import Error
from mmbpe.jobs.database import Change
from mmbpe.jobs.journal import Entry, Output, rows_of
from mmbpe.pretokenize.cuts import Cutter
from mmbpe.runtime import budget
from mmbpe.runtime.files import attempt_path, delete, explained_os_errors
from mmbpe.runtime.integrity import Json, OutputFile
from mmbpe.runtime.pool.pool import Pool

Result = TypeVar("Result")
_PIECES_IN_AN_OUTSIZE_ONE = 4  # such as a row group or a tar's member that could not be divided


class Done(NamedTuple):
    """What a worker hands back. After a `failure`, it is of the pieces before the bad one."""

    path: Path  # of the output, still in the scratch folder
    output: Output
    digests: list[str]
    accounts: list[Json]
    results: list[Any]
    rows: list[Change]
    failure: Error | None = None


@dataclass
class Work(ABC, Generic[Result]):
    cutter: Cutter | None  # without one, documents come whole
    scratch: Path
    part_bytes: ClassVar[int]  # of a relayed piece
    workers_fed: ClassVar[int] = 4  # how many a quick reader keeps busy with this work

    @abstractmethod
    def run(self, batches: Iterable[Batch], pieces: Sequence[Piece], out: OutputFile) -> Result:
        """The batches' column `PIECE` has numbers in `pieces`."""

    @abstractmethod
    def join(
        self, parts: Iterable[tuple[BinaryIO, Result]], piece: Piece, out: OutputFile
    ) -> Result:
        """What `run` would make of a piece, from what it made of consecutive parts of it."""

    @abstractmethod
    def describe(self, result: Result, read: PieceReader) -> tuple[Json, list[Any]]:
        """For the journal: the output's `facts`, and each piece's `result`."""

    def for_parts(self) -> "Work[Result]":
        """The work whose outputs `join` takes."""
        return self

    def __call__(self, pieces: list[Piece]) -> Done:
        read = PieceReader(pieces, self.cutter, takes_digests=True)
        try:
            return self.done(read, lambda out: self.run(read, pieces, out))
        except Error as error:
            if not 0 < len(read.digests) < len(pieces):
                raise
            failure = error.with_traceback(None)  # its frames hold the tables
        before = self(pieces[: len(read.digests)])  # the output held part of the bad piece
        return before._replace(failure=before.failure or failure)

    def done(self, read: PieceReader, write: Callable[[OutputFile], Result]) -> Done:
        with self.new_output() as (path, out):
            facts, results = self.describe(write(out), read)
        output = Output(os.urandom(8).hex(), out.checksum(), out.size, facts)
        entries = [
            Entry.of(piece, digest, output.task, result)
            for piece, digest, result in zip(read.pieces, read.digests, results, strict=True)
        ]
        return Done(path, output, read.digests, read.accounts, results, rows_of(entries))

    @contextmanager
    def new_output(self) -> Iterator[tuple[Path, OutputFile]]:
        path = attempt_path(self.scratch, "")
        try:
            with explained_os_errors(path), path.open("wb") as file:
                yield path, OutputFile(file)
        except Exception:
            delete(path)
            raise


def is_worth_relaying(work: Work[Any], piece: Piece, workers: int, total_bytes: int) -> bool:
    """Whether the other workers would otherwise spend much of the job waiting for this piece."""
    least = contract.PIECE_BYTES * (1 if piece.is_alone else _PIECES_IN_AN_OUTSIZE_ONE)
    if piece.size <= least or work.workers_fed == 1:
        return False
    parsing = piece.recipe.parsing
    has_objects = parsing.group_by or parsing.values or not FORMATS[parsing.format].has_documents
    is_slow = parsing.compression in ("xz", "bzip2") or bool(has_objects)
    return piece.size > 1.5 * total_bytes / min(workers, work.workers_fed // (1 + is_slow))


def relayed(work: Work[Any], piece: Piece, pool: Pool) -> Done | None:
    """None if the driver has no room to read it, which leaves it to a worker."""
    # What the driver may hold of a long document, a worker must be able to hold too.
    shares = replace(pool.shares, reserve=min(pool.spare_in_driver, pool.shares.reserve))
    read = PieceReader([piece], work.cutter, takes_digests=True)
    try:
        with budget.within(shares):
            return work.done(read, lambda out: work.join(_parts(work, read, pool), piece, out))
    except budget.Shortfall:
        return None


def _run_part(work: Work[Any], piece: Piece, part: tuple[int, Path]) -> tuple[Path, Any]:
    """An error is a result too, and waits its turn: the file's first fault is the one named."""
    use_spare_memory()
    try:
        with work.new_output() as (path, out), part[1].open("rb") as file:
            return path, work.run(spooled_batches(file), [piece], out)
    except Error as error:
        return part[1], error.with_traceback(None)  # its frames hold the tables


def _parts(work: Work[Any], read: PieceReader, pool: Pool) -> Iterator[tuple[BinaryIO, Any]]:
    """In order, the file and the result that some worker makes of each part."""
    failures: list[Exception] = []

    def until_failure() -> Iterator[Batch]:
        """What was read before an error may hold an earlier one. And the pool would take a
        shortfall for a worker's, and go on."""
        try:
            yield from read
        except (budget.Shortfall, Error) as failure:
            failures.append(failure)

    finished: dict[int, tuple[Path, Any]] = {}
    following = 0
    job = partial(_run_part, work.for_parts(), read.pieces[0])
    parts = _spooled(work, until_failure())
    for (number, spool), outcome in pool.map(job, enumerate(parts), ahead=True):
        finished[number] = outcome
        delete(spool)
        while following in finished:
            path, result = finished.pop(following)
            if isinstance(result, Error):
                raise result
            with path.open("rb") as file:
                yield file, result
            delete(path)
            following += 1
    if failures:
        raise failures[0]


def _spooled(work: Work[Any], batches: Iterator[Batch]) -> Iterator[Path]:
    ends_with_a_document = work.cutter and work.cutter.needs_parts_in_order
    for first in batches:
        with work.new_output() as (path, out):
            writer = SpoolWriter(out.file, hashes=False)
            for batch in chain([first], batches):
                writer.write(batch)
                may_end = not (batch.unfinished and ends_with_a_document)
                if may_end and writer.size >= work.part_bytes:
                    break
        yield path
