"""The one run loop: list once, skip what is done, group, map and commit.

`ingest` and `encode` bring their `Work` and their `Policy`. The driver moves a task's file into
place and commits its rows. It carries data only where it has to `relay` a piece.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from mmbpe.corpus.audit import Audit
from mmbpe.corpus.corpus import Corpus, Survey
from mmbpe.corpus.cutting import CutFinder
from mmbpe.corpus.piece import Piece
from mmbpe.corpus.plan import BYTES_TO_OPEN, group_pieces
from mmbpe.jobs.journal import Journal
from mmbpe.jobs.work import Done, Work, is_worth_relaying, relayed
from mmbpe.runtime import progress
from mmbpe.runtime.budget import RunOptions
from mmbpe.runtime.integrity import Hasher, Json
from mmbpe.runtime.pool.pool import Pool
from mmbpe.runtime.pool.processes import start_workers
from mmbpe.runtime.replay import Replay


class Policy(ABC):
    """What a job makes of the journal."""

    audit: Audit
    label: str  # of its progress
    wave_share = 0.5  # for this and the next, see `group_pieces`
    passed: Callable[[], int] | None = None
    least_workers_planned = 1

    @abstractmethod
    def not_done(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """The pieces that are left. It hands each other one to `skip`."""

    @abstractmethod
    def accept(self, pieces: list[Piece], done: Done) -> None:
        """Move a task's file to where it belongs. This comes before its commit."""

    def skip(self, piece: Piece, account: Json | None) -> None:
        self.audit.enter(piece, account)
        progress.advance(piece.size)
        piece.source.discard()


def in_chunks(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """As many as are worth opening the journal for."""
    return group_pieces(pieces, None, 1)


@dataclass
class Job:
    journal: Journal
    pool: Pool
    pieces: Iterable[Piece]
    file_pieces: Iterable[Piece]  # all but those of streams, which can be seen only as they pass
    total_bytes: int | None
    shows_progress: bool

    def hash_likely_duplicates(self, *, everything: bool = False) -> None:
        """Find the digests of the pieces that may be done under another name or version.

        Any other piece is new for certain, and is hashed as its worker reads it.
        """
        journal = self.journal

        def unknown() -> Iterator[Piece]:
            for chunk in in_chunks(self.file_pieces):
                with journal.opened():
                    wanted = [
                        piece
                        for piece in chunk
                        if not journal.digest(piece)
                        and (everything or journal.may_have_duplicate(piece))
                    ]
                progress.advance(sum(p.size for p in chunk) - sum(p.size for p in wanted))
                yield from wanted

        with self.progress("Hashing"):
            for pieces, digests in self.pool.map(_hash_pieces, in_chunks(unknown())):
                with journal.opened():
                    journal.record_digests(zip(pieces, digests, strict=True))

    def run(self, work: Work[Any], policy: Policy, bytes_left: int | None) -> None:
        workers = max(self.pool.shares.workers, policy.least_workers_planned)
        accepted: list[Done] = []

        def commit() -> None:
            finished, accepted[:] = accepted[:], []
            if finished:
                with self.journal.opened():
                    self.journal.commit((done.output, done.rows) for done in finished)

        with self.progress(policy.label):
            try:
                for pieces, done in self._done(work, policy, workers, bytes_left):
                    for piece, account in zip(pieces, done.accounts, strict=False):
                        policy.audit.enter(piece, account)
                    policy.accept(pieces, done)
                    accepted.append(done)
                    if done.failure:
                        raise done.failure
                    for piece in pieces:
                        piece.source.discard()
                    # A commit waits for the disk, so tasks that finish meanwhile share the next.
                    has_more = self._plans_quickly and self.pool.has_results_waiting
                    if len(accepted) >= self.pool.shares.workers or not has_more:
                        commit()
            except Exception:  # but not Ctrl-C, which may leave the journal's lock held
                commit()
                raise
        commit()

    @property
    def _plans_quickly(self) -> bool:
        """The next task of a stream may be long in coming."""
        return self.total_bytes is not None

    def _done(
        self, work: Work[Any], policy: Policy, workers: int, bytes_left: int | None
    ) -> Iterator[tuple[list[Piece], Done]]:
        pool = self.pool
        large: list[Piece] = []

        def others() -> Iterator[Piece]:
            for piece in policy.not_done(self.pieces):
                if bytes_left and is_worth_relaying(work, piece, pool.shares.workers, bytes_left):
                    large.append(piece)
                else:
                    yield piece

        tasks = group_pieces(others(), bytes_left, workers, policy.wave_share, policy.passed)
        yield from pool.map(work, tasks, ahead=self._plans_quickly)
        for piece in large:
            done = relayed(work, piece, pool)
            yield from [([piece], done)] if done else pool.map(work, [[piece]])

    def progress(self, label: str) -> AbstractContextManager[None]:
        total, enabled = self.total_bytes, self.shows_progress
        return progress.show_progress(label, total, progress.BYTES, enabled=enabled)


@contextmanager
def start_job(
    corpus: Corpus,
    survey: Survey,
    options: RunOptions,
    journal: Journal,
    scratch: Path,
    cutter: CutFinder | None,
    bytes_worth_a_worker: int,
    *,
    one_pass: bool = False,
) -> Iterator[Job]:
    """A job with as many workers as its input is worth. `cutter` may divide long documents.

    Its pieces are planned once, and kept for further passes unless there is to be `one_pass`.
    """
    pieces: Iterable[Piece] = _with_streams_named(corpus.pieces(cutter, scratch))
    if corpus.has_stream or not one_pass:
        pieces = Replay(pieces)
    file_pieces = Replay(corpus.pieces(cutter, None)) if corpus.has_stream else pieces
    size = survey.bytes
    if size is None and survey.files == 1 and len([*islice(pieces, 2)]) < 2:
        size = 0
    most_workers = None
    if size is not None:
        most_workers = max((size + survey.files * BYTES_TO_OPEN) // bytes_worth_a_worker, 1)
    with start_workers(options, replace(survey.needs, most_workers=most_workers)) as pool:
        yield Job(journal, pool, pieces, file_pieces, survey.bytes, options.progress)


def _with_streams_named(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """A part of a stream has no path, so it is known by all that the streams held up to its end."""
    so_far = Hasher()
    for piece in pieces:
        if piece.source.is_stream:
            so_far.update(piece.digest().encode())
            source = replace(piece.source, location=f"stream {so_far.hexdigest()}")
            piece = replace(piece, source=source)
        yield piece


def _hash_pieces(pieces: list[Piece]) -> list[str]:
    digests = [piece.digest() for piece in pieces]
    progress.advance(sum(piece.size for piece in pieces))
    return digests
