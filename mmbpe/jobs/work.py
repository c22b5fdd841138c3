"""What a worker does for a job: read each piece once, and write one checksummed file.

Each task is safe to run twice.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, NamedTuple

import numpy as np

from mmbpe.corpus.batch import BATCH_BYTES, Batch, CutFinder, batch_of, in_groups, joined, size_of
from mmbpe.corpus.planning.piece import Piece, fetched_ahead
from mmbpe.corpus.reading.small_files import SMALL_FILE_BYTES, is_one_document
from mmbpe.corpus.statistics import ReadStatistics
from mmbpe.errors import Error
from mmbpe.jobs.database import Change
from mmbpe.jobs.journal import Entry, Output, rows_of
from mmbpe.pretokenize.cuts import Cutter
from mmbpe.runtime import budget, progress
from mmbpe.runtime.arrays import Int64s
from mmbpe.runtime.files import attempt_path, delete, explained_os_errors
from mmbpe.runtime.integrity import Hasher, Json

_MOST_PLAIN_FILES = BATCH_BYTES // SMALL_FILE_BYTES

PartWriter = Callable[["TaskInput", "OutputFile"], Any]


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


class TaskInput:
    """The documents of a task's pieces. Those of small files come many at a time."""

    is_relayed = False  # if so, take its `parts` in place of its batches

    def __init__(self, pieces: list[Piece], cutter: CutFinder | None) -> None:
        self.pieces, self._cutter = pieces, cutter
        # Of each piece that has been read to its end.
        self.digests: list[str] = []
        self.statistics: list[Json] = []  # brief `ReadStatistics`
        self._owners: list[Int64s] = []  # by batch that is yet to be handed on
        self._plain: list[bytes] = []  # the latest pieces, if each is one document as it stands

    def __iter__(self) -> Iterator[tuple[Batch, Int64s]]:
        """Batches, each with the number of the piece that each of its documents is from."""
        for group in in_groups(self._batches()):
            owners = np.concatenate(self._owners[: len(group)])
            del self._owners[: len(group)]
            yield joined(group), owners

    def parts(self, write: PartWriter) -> Iterator[tuple[BinaryIO, Any]]:
        """In order, the file and the result that `write` makes of each part, in some worker."""
        raise NotImplementedError

    def _batches(self) -> Iterator[Batch]:
        for number, piece in enumerate(fetched_ahead(self.pieces)):
            content, digest = piece.read_small() or (None, piece.known_digest)
            is_plain = content is not None and is_one_document(content, piece.recipe)
            if self._plain and (not is_plain or len(self._plain) == _MOST_PLAIN_FILES):
                yield self._plain_batch()
            if content is not None and is_plain:
                self._plain.append(content)
                read = {"documents": 1, "bytes": len(content), "records": 1}
            else:
                statistics, hasher = ReadStatistics(), None if digest else piece.hasher()
                for batch in piece.read(self._cutter, statistics, hasher, content):
                    self._owners.append(np.full(size_of(batch), number))
                    yield batch
                digest, read = digest or piece.digest(hasher), statistics.to_brief_json()
            assert digest is not None
            self.digests.append(digest)
            self.statistics.append(read)
        if self._plain:
            yield self._plain_batch()

    def _plain_batch(self) -> Batch:
        batch, self._plain = batch_of(self._plain), []
        self._owners.append(np.arange(len(self.digests) - size_of(batch), len(self.digests)))
        progress.advance(len(batch.data))
        return batch._replace(records=np.zeros(size_of(batch), np.int64))


class Done(NamedTuple):
    """What a worker hands back. After a `failure`, it is of the pieces before the bad one."""

    path: Path  # of the output, still in the scratch folder
    output: Output
    digests: list[str]
    results: list[Any]
    rows: list[Change]
    failure: Error | None = None


@dataclass
class Work(ABC):
    cutter: Cutter | None  # without one, documents come whole
    scratch: Path
    part_bytes: ClassVar[int]  # of a relayed piece
    workers_fed: ClassVar[int] = 4  # how many a quick reader keeps busy with this work

    @abstractmethod
    def write(self, task: TaskInput, file: OutputFile) -> tuple[Json, list[Any]]:
        """Returns the output's `facts`, and each piece's `result`. `task` may be relayed."""

    def __call__(self, pieces: list[Piece]) -> Done:
        return self.run(TaskInput(pieces, self.cutter))

    def run(self, task: TaskInput) -> Done:
        path, pieces = attempt_path(self.scratch, ""), task.pieces
        try:
            with explained_os_errors(path), path.open("wb") as opened:
                facts, results = self.write(task, file := OutputFile(opened))
        except Error as error:
            delete(path)
            if not 0 < len(task.digests) < len(pieces) or budget.unmet_needs():
                raise
            failure = error.with_traceback(None)  # its frames hold the tables
        else:
            output = Output(os.urandom(8).hex(), file.checksum(), file.size, facts)
            entries = [
                Entry.of(piece, digest, output.task, result)
                for piece, digest, result in zip(pieces, task.digests, results, strict=True)
            ]
            return Done(path, output, task.digests, results, rows_of(entries))
        before = self(pieces[: len(task.digests)])  # the output held part of the bad piece
        return before._replace(failure=before.failure or failure)


def hash_pieces(pieces: list[Piece]) -> list[str]:
    digests = [piece.digest() for piece in pieces]
    progress.advance(sum(piece.size for piece in pieces))
    return digests
