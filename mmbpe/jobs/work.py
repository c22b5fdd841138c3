"""What a worker does for a job: read each piece once, and write one checksummed file.

Each task is safe to run twice.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, Generic, NamedTuple, TypeVar

from mmbpe.corpus.batch import Batch
from mmbpe.corpus.piece import Piece, PieceReader
from mmbpe.errors import Error
from mmbpe.jobs.database import Change
from mmbpe.jobs.journal import Entry, Output, rows_of
from mmbpe.pretokenize.cuts import Cutter
from mmbpe.runtime.files import attempt_path, delete, explained_os_errors
from mmbpe.runtime.integrity import Json, OutputFile

Result = TypeVar("Result")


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
