"""What a worker does for a job: read each piece once, and write one checksummed file.

Each task is safe to run twice.
"""

import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from mmbpe.corpus.batch import Batch, CutFinder, in_groups
from mmbpe.corpus.planning.piece import Piece
from mmbpe.corpus.statistics import ReadStatistics
from mmbpe.errors import Error
from mmbpe.jobs.database import Change
from mmbpe.jobs.journal import Entry, Output, rows_of
from mmbpe.runtime import budget, progress
from mmbpe.runtime.files import attempt_path, explained_os_errors
from mmbpe.runtime.integrity import Hasher, Json


class OutputFile:
    """Takes the checksum of what is written, on the way."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.size = file, 0
        self._hasher = Hasher()

    def write(self, data: Any) -> None:
        self._hasher.update(data)
        self.size += self.file.write(data)

    def checksum(self) -> str:
        return self._hasher.hexdigest()


class PieceBatch(NamedTuple):
    number: int  # of its piece, in the task
    batch: Batch


class TaskInput:
    """The documents of a task's pieces. Those of small files come many at a time."""

    def __init__(self, pieces: list[Piece], cutter: CutFinder) -> None:
        self.pieces, self._cutter = pieces, cutter
        # Of each piece that has been read to its end.
        self.digests: list[str] = []
        self.statistics: list[ReadStatistics] = []

    def __iter__(self) -> Iterator[list[PieceBatch]]:
        """Groups of batches that may be `joined`."""
        numbers: deque[int] = deque()

        def batches() -> Iterator[Batch]:
            for number, piece in enumerate(self.pieces):
                statistics = ReadStatistics()
                hasher = None if piece.known_digest else piece.hasher()
                for batch in piece.read(self._cutter, statistics, hasher):
                    numbers.append(number)
                    yield batch
                self.digests.append(piece.digest(hasher))
                self.statistics.append(statistics)

        for group in in_groups(batches()):
            yield [PieceBatch(numbers.popleft(), batch) for batch in group]


class Done(NamedTuple):
    """What a worker hands back. After a `failure`, it is of the pieces before the bad one."""

    path: Path  # of the output, still in the scratch folder
    output: Output
    rows: list[Change]
    failure: Error | None = None


@dataclass
class Work(ABC):
    cutter: CutFinder
    scratch: Path

    @abstractmethod
    def write(self, task: TaskInput, file: OutputFile) -> tuple[Json, list[Any]]:
        """Returns the output's `facts`, and each piece's `result`."""

    def __call__(self, pieces: list[Piece]) -> Done:
        path, task = attempt_path(self.scratch, ""), TaskInput(pieces, self.cutter)
        try:
            with explained_os_errors(path), path.open("wb") as opened:
                facts, results = self.write(task, file := OutputFile(opened))
        except Error as error:
            path.unlink(missing_ok=True)
            if not 0 < len(task.digests) < len(pieces) or budget.unmet_needs():
                raise
            failure = error.with_traceback(None)  # its frames hold the tables
        else:
            output = Output(os.urandom(8).hex(), file.checksum(), file.size, facts)
            entries = [
                Entry.of(piece, digest, output.task, result)
                for piece, digest, result in zip(pieces, task.digests, results, strict=True)
            ]
            return Done(path, output, rows_of(entries))
        before = self(pieces[: len(task.digests)])  # the output held part of the bad piece
        return before._replace(failure=before.failure or failure)


def hash_pieces(pieces: list[Piece]) -> list[str]:
    digests = [piece.digest() for piece in pieces]
    progress.advance(sum(piece.size for piece in pieces))
    return digests
