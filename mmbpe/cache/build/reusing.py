"""The policy of encode: reuse the ids of any piece with the same digest, from a sound segment."""

from collections.abc import Iterable, Iterator
from itertools import chain, count, islice, repeat
from pathlib import Path
from typing import NamedTuple

from mmbpe.cache.build.assembly import Assembly
from mmbpe.cache.build.find import CacheFinder
from mmbpe.cache.segment import Segment
from mmbpe.corpus.audit import Audit
from mmbpe.corpus.piece import Piece
from mmbpe.jobs.journal import Entry, Journal
from mmbpe.jobs.run import Policy, in_chunks
from mmbpe.jobs.work import Done
from mmbpe.runtime.files import make_folder, move
from mmbpe.runtime.integrity import Damaged


class Found(NamedTuple):
    entry: Entry
    segment: Segment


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
        with journal.opened():
            self._has_past = any(journal.outputs())

    def not_done(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        numbers = count()
        for chunk in in_chunks(pieces):
            if not self._is_settled:
                self._assembly.so_far.stop_if_most()
            reused, new = [], []
            for piece, found, number in zip(chunk, self._look_up(chunk), numbers, strict=False):
                if found:
                    reused.append(
                        (number, piece, found.entry.digest, found.segment, found.entry.result)
                    )
                    self.skip(piece, found.entry.result[-1])
                else:
                    new.append(piece)
                    self._numbers[id(piece)] = number
            self._assembly.add(reused)
            yield from new

    def accept(self, pieces: list[Piece], done: Done) -> None:
        segment = Segment(**done.output.facts)
        self._is_sound[segment.checksum] = True
        if segment.size:
            make_folder(self._folder)
            move(done.path, segment.path_in(self._folder))
        numbers = [self._numbers.pop(id(piece)) for piece in pieces]
        self._assembly.add(
            [*zip(numbers, pieces, done.digests, repeat(segment), done.results, strict=False)]
        )
        self.new_bytes += sum(account.get("bytes", 0) for account in done.accounts)

    def bytes_left(self, pieces: Iterable[Piece]) -> int:
        pairs = (zip(chunk, self._look_up(chunk), strict=True) for chunk in in_chunks(pieces))
        return sum(piece.size for piece, found in chain.from_iterable(pairs) if not found)

    def _look_up(self, pieces: list[Piece]) -> list[Found | None]:
        """Segments are checked outside the journal's lock, so a damaged one means asking again."""
        while self._has_past:
            with self._journal.opened():
                places = [self._find(piece) for piece in pieces]
            if all(self._verified(found.segment) for found in places if found):
                return places
        return [None] * len(pieces)

    def _find(self, piece: Piece) -> Found | None:
        for entry in self._candidates(piece):
            output = self._journal.output(entry.task)
            if output and self._is_sound.get(output.checksum, True):
                self._latest = entry
                return Found(entry, Segment(**output.facts))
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
