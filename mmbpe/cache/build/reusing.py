"""The policy of encode: reuse the ids of any piece with the same digest, from a sound segment."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from mmbpe.cache.segment import Segment
from mmbpe.corpus.planning.piece import Piece
from mmbpe.jobs.journal import Entry, Journal, Output
from mmbpe.jobs.run import Policy, in_chunks, skip
from mmbpe.runtime.files import make_folder
from mmbpe.runtime.integrity import Damaged


class Found(NamedTuple):
    entry: Entry
    segment: Segment


class Reusing(Policy):
    label = "Encoding"
    least_workers_planned = 8  # so that fewer give the very same segments

    def __init__(
        self, journal: Journal, folder: Path, on_damage: Callable[[Damaged], None]
    ) -> None:
        """`folder` holds the segments."""
        self._journal, self._folder, self._on_damage = journal, folder, on_damage
        with journal.opened():
            self.has_past = any(journal.outputs())
        self.new_tasks: set[str] = set()
        self._is_sound: dict[str, bool] = {}  # by checksum
        self._latest: Found | None = None

    def not_done(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        if not self.has_past:
            yield from pieces
            return
        for piece, found in self.look_up(pieces):
            if found:
                skip(piece)
            else:
                yield piece

    def accept(self, output: Output, path: Path) -> None:
        self.new_tasks.add(output.task)
        self._is_sound[output.checksum] = True
        if output.size:
            make_folder(self._folder)
            path.replace(Segment(**output.facts).path_in(self._folder))

    def look_up(self, pieces: Iterable[Piece]) -> Iterator[tuple[Piece, Found | None]]:
        """Segments are checked outside the journal's lock, so a damaged one means asking again."""
        for chunk in in_chunks(pieces):
            while True:
                with self._journal.opened():
                    places = [self._find(piece) for piece in chunk]
                if all(self._verified(found.segment) for found in places if found):
                    break
            yield from zip(chunk, places, strict=True)

    def _find(self, piece: Piece) -> Found | None:
        for entry in self._candidates(piece):
            output = self._journal.output(entry.task)
            if output and self._is_sound.get(output.checksum, True):
                if not self._latest or self._latest.entry.task != entry.task:
                    self._latest = Found(entry, Segment(**output.facts))
                self._latest = Found(entry, self._latest.segment)
                return self._latest
        return None

    def _candidates(self, piece: Piece) -> Iterator[Entry]:
        """The entry after the latest comes early, so that repeated files still make one run."""
        journal = self._journal
        if own := journal.entry(piece):
            yield own
        if digest := journal.digest(piece):
            following = islice(
                journal.entries(after=self._latest.entry if self._latest else None), 1
            )
            twins = (twin for _, twin in journal.twins(piece, digest))
            yield from (entry for entry in chain(following, twins) if entry.digest == digest)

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
