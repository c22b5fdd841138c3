"""Works out what a store already holds of a corpus, and what is left to count."""

import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, groupby

from mmbpe.corpus.planning.piece import Piece
from mmbpe.errors import Error, warn
from mmbpe.jobs.grouping import group_pieces
from mmbpe.runtime import progress
from mmbpe.runtime.integrity import Hasher
from mmbpe.runtime.sizes import counted
from mmbpe.store.ledger import Ledger, Unit
from mmbpe.store.records import FileRecord, place_of

_UPDATES_AT_A_TIME = 512
# Each unit stores all of its distinct words, so few and large units are the least work.
_WAVE_SHARE = 0.8

log = logging.getLogger(__name__)


class Resumption:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._updates: dict[str, FileRecord] = {}  # by the path that the ledger still has
        self._files_held = self._stream_parts_held = self._copies = 0
        self._example_copy = ""
        self._stream_repeats_sealed = False

    def check_files(self, pieces: Iterable[Piece], *, all_must_be_given: bool) -> None:
        """Before any counting, refuse a file that has changed, and follow one that has moved.

        With `all_must_be_given`, also refuse inputs that leave out a file that the store holds.
        """
        matched = sum(self._check_file(group) for _, group in groupby(pieces, lambda p: p.file))
        if all_must_be_given and matched < sum(not file.is_stream for file in self.ledger.files()):
            raise Error(
                f"{self.ledger.path.parent} holds a part of other inputs, chosen by --max-bytes, "
                "--max-docs or --shard. Give the same inputs, or ingest into a new store."
            )
        self.ledger.update_files(self._updates)

    def report(self) -> None:
        if self._files_held:
            log.info("Skipped %s that the store already holds.", counted(self._files_held, "file"))
        if self._stream_parts_held:
            warn(
                f"Skipped {counted(self._stream_parts_held, 'part')} at the start of the stream, "
                "which the store already holds."
            )
        if self._copies:
            warn(
                f"Counted {counted(self._copies, 'file')} that the store may already hold under "
                f"another name: {self._example_copy}."
            )

    def units(self, pieces: Iterable[Piece], total: int | None, workers: int) -> Iterator[Unit]:
        """The units that are left to count. A part of a stream is a unit by itself."""
        stream_so_far = Hasher()
        for is_stream, group in groupby(pieces, lambda piece: piece.file.is_stream):
            if not is_stream:
                uncounted = self._uncounted(group)
                yield from map(Unit, group_pieces(uncounted, total, workers, share=_WAVE_SHARE))
                continue
            for piece in group:
                stream_so_far.update(piece.digest().encode())
                key = f"stream {stream_so_far.hexdigest()}"
                if not self._holds_part(piece, key):
                    yield Unit([piece], key)

    def forget_abandoned(self) -> None:
        """Take out what a stopped ingest began of inputs that were not given again."""
        ledger, names = self.ledger, set()
        for file in ledger.files():
            is_stale = file.is_stream and file.last_run < ledger.run and not ledger.is_sealed(file)
            if is_stale or not file.is_whole:
                ledger.forget(file)
                names.add(file.name)
        for name in sorted(names):
            warn(f"Left out what a stopped ingest had read of {name}, which was not given again.")

    def _holds_part(self, piece: Piece, key: str) -> bool:
        held = self.ledger.file(key)
        if held is None and self._stream_repeats_sealed:
            raise Error(
                f"{piece.file.name} begins as a stream that {self.ledger.path.parent} already "
                "holds, and then differs. Give only the new text, or ingest into a new store."
            )
        if held is None:
            return False
        if self.ledger.is_sealed(held):
            self._stream_repeats_sealed = True
        else:
            self.ledger.update_files({key: replace(held, last_run=self.ledger.run)})
        self._stream_parts_held += 1
        piece.discard()
        return True

    def _uncounted(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        for piece in pieces:
            file = self.ledger.file(str(piece.file.path))
            if file and not self._holds_the_same(file, [piece]):
                self._drop_or_refuse(file, piece)
                file = None
            if file and self.ledger.piece(file, piece.index):
                progress.advance(piece.size)
            else:
                yield piece

    def _check_file(self, pieces: Iterator[Piece]) -> bool:
        """Whether the store holds some of the file that these pieces are of."""
        first = next(pieces)
        now = first.file
        file = self.ledger.file(str(now.path)) or self._moved_from(first)
        if file is None:
            return False
        if not self._holds_the_same(file, chain([first], pieces)):
            self._drop_or_refuse(file, first)
            return False
        self._files_held += file.is_whole
        if (file.path, file.stamp) != (str(now.path), list(now.stamp)):
            moved = replace(file, path=str(now.path), name=now.name, stamp=list(now.stamp))
            self._updates[file.path] = moved
        if len(self._updates) == _UPDATES_AT_A_TIME:
            self.ledger.update_files(self._updates)
            self._updates = {}
        return True

    def _moved_from(self, first: Piece) -> FileRecord | None:
        """The same file under its old name. If another like it is still there, this is a copy."""
        original = None
        for twin in self.ledger.files_like(first):
            is_gone = not os.path.exists(twin.path) or os.path.samefile(twin.path, first.file.path)
            if is_gone and twin.path not in self._updates:
                return twin
            original = original or twin
        if original is not None:
            self._copies += 1
            self._example_copy = f"{first.file.name} looks the same as {original.path}"
        return None

    def _holds_the_same(self, file: FileRecord, pieces: Iterable[Piece]) -> bool:
        for piece in pieces:
            ends_elsewhere = file.pieces is not None and piece.is_last != (
                piece.index + 1 == file.pieces
            )
            if piece.file.size != file.size or ends_elsewhere:
                return False
            if held := self.ledger.piece(file, piece.index):
                digest = held.pop("digest")
                untouched = list(piece.file.stamp) == file.stamp
                if held != place_of(piece) or not (untouched or digest == piece.digest()):
                    return False
        return True

    def _drop_or_refuse(self, file: FileRecord, first: Piece) -> None:
        if not file.is_whole:
            self.ledger.forget(file)  # perhaps it was mended after an error: begin it anew
        elif file.path == str(first.file.path):
            store = self.ledger.path.parent
            touched = list(first.file.stamp) != file.stamp
            why = "has changed since" if touched else "would be read otherwise than when"
            raise Error(
                f"{first.file.name} {why} it was ingested into {store}, and its old counts cannot "
                "be taken out. Restore the inputs, or ingest into a new store."
            )
