"""The policy of encode: reuse the ids of any piece with the same digest, from a sound segment.

Each stretch that is reused costs the cache a run, which every reader has to hold. So pieces are
looked up in blocks about as large as a task, and a block that lies in too many places is encoded
again. A cache then has a few runs for each block at most, whatever builds came before it.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, count, islice, repeat, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from mmbpe.cache.build.assembly import Assembly
from mmbpe.cache.build.find import CacheFinder
from mmbpe.cache.segment import Segment
from mmbpe.corpus.audit import Audit
from mmbpe.corpus.piece import Piece
from mmbpe.corpus.plan import group_pieces
from mmbpe.jobs.journal import Entry, Journal
from mmbpe.jobs.run import Job, Policy, in_chunks
from mmbpe.jobs.work import Done
from mmbpe.runtime.files import make_folder, move
from mmbpe.runtime.integrity import Damaged
from mmbpe.runtime.replay import Replay

_RUNS_IN_A_BLOCK = 4
_SPARE_RUNS = 1024  # beyond those, in a whole cache
_SHORT_TASKS_OF_A_WORKER = 8  # at the end of a build. Their runs are spare ones too.


class Found(NamedTuple):
    digest: str
    segment: Segment
    result: Any


class Reusing(Policy):
    least_workers_planned = 8  # so that fewer give the very same segments

    def __init__(
        self,
        journal: Journal,
        folder: Path,
        assembly: Assembly,
        audit: Audit,
        finder: CacheFinder,
    ) -> None:
        """`folder` holds the segments. Every piece goes to `assembly`, reused or not."""
        self._journal, self._folder, self._on_damage = journal, folder, finder.report_damage
        self._assembly, self.audit, self._is_settled = assembly, audit, finder.encoding.is_settled
        self.new_bytes = 0  # of text
        self._numbers: dict[int, int] = {}  # in the corpus, by the `id` of each piece under way
        self._is_sound: dict[str, bool] = {}  # by checksum
        self._latest: Entry | None = None
        self._workers, self._spare_runs, self._passed = self.least_workers_planned, 0, 0
        self._planned: Iterator[Found | None] = iter(())
        self.passed = lambda: self._passed
        with journal.opened():
            self._has_past = any(journal.outputs())

    def plan(self, job: Job) -> int | None:
        """Returns how many bytes are left to encode. A stream is looked up only as it passes."""
        self._workers = max(self._workers, job.pool.shares.workers)
        self._spare_runs = _SPARE_RUNS + _SHORT_TASKS_OF_A_WORKER * self._workers
        if not self._has_past or job.total_bytes is None:
            return job.total_bytes
        left = 0

        def looked_up() -> Iterator[Found | None]:
            nonlocal left
            left = 0
            for block in self._blocks(job.pieces):
                yield from (places := self._look_up(block))
                left += sum(it.size for it, found in zip(block, places, strict=True) if not found)

        planned = Replay(takewhile(lambda _: self._spare_runs >= 0, looked_up())).drawn()
        # If they run out, no block gets any: the first would keep them in every later cache too.
        if self._spare_runs < 0:
            planned = Replay(looked_up()).drawn()
        self._planned = iter(planned)
        return left

    def not_done(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        numbers = count()
        for block in self._blocks(pieces):
            if not self._is_settled:
                self._assembly.so_far.stop_if_most()
            reused, new = [], []
            places = [*islice(self._planned, len(block))] or self._look_up(block)
            for piece, found, number in zip(block, places, numbers, strict=False):
                if found:
                    reused.append((number, piece, *found))
                    self._passed += piece.size
                    self.skip(piece, found.result[-1])
                else:
                    new.append(piece)
                    self._numbers[id(piece)] = number
            self._assembly.add(reused)
            for piece in new:
                yield piece
                self._passed += piece.size

    def accept(self, pieces: list[Piece], done: Done) -> None:
        segment = Segment(**done.output.facts)
        if segment.size:
            make_folder(self._folder)
            move(done.path, segment.path_in(self._folder))
        numbers = [self._numbers.pop(id(piece)) for piece in pieces]
        self._assembly.add(
            [*zip(numbers, pieces, done.digests, repeat(segment), done.results, strict=False)]
        )
        self.new_bytes += sum(account.get("bytes", 0) for account in done.accounts)

    def _blocks(self, pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
        if not self._has_past:
            yield from in_chunks(pieces)
            return
        passed = 0
        blocks = group_pieces(pieces, None, self._workers, passed=lambda: passed)
        for block in blocks:
            passed += sum(piece.size for piece in block)
            yield block

    def _look_up(self, block: list[Piece]) -> list[Found | None]:
        """Segments are checked outside the journal's lock, so a damaged one means asking again."""
        while self._has_past:
            with self._journal.opened():
                places, runs = self._places(block, _RUNS_IN_A_BLOCK + max(self._spare_runs, 0))
            if all(self._verified(found.segment) for found in places if found):
                self._spare_runs -= max(runs - _RUNS_IN_A_BLOCK, 0)
                return places
        return [None] * len(block)

    def _places(self, block: list[Piece], most_runs: int) -> tuple[list[Found | None], int]:
        """With the runs that they take. As soon as those are too many, no piece gets a place."""
        places: list[Found | None] = []
        runs, stop = 0, None
        for piece in block:
            places.append(found := self._find(piece))
            if found:
                token, token_stop, document, document_stop = found.result[:4]
                runs += stop != (found.segment, token, document)
                if runs > most_runs:
                    return [None] * len(block), runs
            stop = found and (found.segment, token_stop, document_stop)
        return places, runs

    def _find(self, piece: Piece) -> Found | None:
        for entry in self._candidates(piece):
            output = self._journal.output(entry.task)
            if output and self._is_sound.get(output.checksum, True):
                self._latest = entry
                return Found(entry.digest, Segment(**output.facts), entry.result)
        return None

    def _candidates(self, piece: Piece) -> Iterator[Entry]:
        """The entry after the latest comes early, so that repeated files still make one run."""
        journal = self._journal
        if own := journal.entry(piece):
            yield own
        if digest := journal.digest(piece):
            following = islice(journal.entries(after=self._latest), 1)
            copies = (entry for _, entry in journal.duplicates(piece, digest))
            yield from (entry for entry in chain(following, copies) if entry.digest == digest)

    def _verified(self, segment: Segment) -> bool:
        if segment.checksum not in self._is_sound:
            is_sound = segment.path_in(self._folder).exists()  # else it was pruned
            try:
                if is_sound:
                    segment.verify(self._folder)
            except Damaged as damage:
                is_sound = False
                self._on_damage(damage)
            self._is_sound[segment.checksum] = is_sound or not segment.size
        return self._is_sound[segment.checksum]
