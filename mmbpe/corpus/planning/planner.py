"""Divides files into pieces, and finds the pieces that a limit or a shard leaves."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from mmbpe.corpus.batch import CutFinder, size_of
from mmbpe.corpus.planning.piece import Piece, fetch_ends
from mmbpe.corpus.read_options import ReadOptions
from mmbpe.corpus.reading import reading as layout
from mmbpe.corpus.reading.pipeline import documents, reader_of
from mmbpe.corpus.reading.reading import Reading
from mmbpe.corpus.reading.recipe import Recipe, recipe_for
from mmbpe.corpus.source import Source
from mmbpe.runtime.files import explained_os_errors


def pieces_of(source: Source, options: ReadOptions, cutter: CutFinder | None) -> Iterator[Piece]:
    """A small source is not even opened: its worker finds its encoding and its columns."""
    recipe = recipe_for(source, options)
    if source.size <= layout.PIECE_BYTES or not _is_divided(source, recipe):
        yield Piece(source, 0, source.size, recipe)
        return
    with explained_os_errors(source.name):
        reading = Reading(source.for_a_glance(), 0, source.size, recipe)
        for span in reader_of(recipe.format).plan(reading, cutter):
            yield Piece(source, *span)


def _is_divided(source: Source, recipe: Recipe) -> bool:
    if source.is_remote:  # it must be worth the look, and need no round trip for each header
        is_sealed = recipe.compression and recipe.format != "parquet"
        if is_sealed or recipe.format in ("arrow", "tar") or source.size <= 2 * layout.PIECE_BYTES:
            return False
    return source.can_seek and hasattr(reader_of(recipe.format), "plan")


def fetch_for_planning(source: Source, options: ReadOptions) -> None:
    """Ask for what `pieces_of` will look at first."""
    if source.size > layout.PIECE_BYTES and _is_divided(
        source, each := recipe_for(source, options)
    ):
        fetch_ends(source, is_parquet=each.format == "parquet")


def numbered(pieces: Iterator[Piece]) -> Iterator[Piece]:
    """The pieces taken from one file, each knowing its place among them."""
    index, piece = 0, next(pieces, None)
    while piece is not None:
        following = next(pieces, None)
        if index or following:
            piece = replace(piece, index=index, is_last=following is None)
        yield piece
        index, piece = index + 1, following


class AnyCharacter:
    """A cutter for measuring text, where the words do not matter."""

    def cut_within(self, window: bytes) -> int | None:
        return next((at for at, byte in enumerate(window) if byte & 0xC0 != 0x80), None)

    def last_cut(self, text: bytes) -> int | None:
        return len(text) or None


@dataclass
class Allowance:
    """What --max-docs and --max-bytes still allow."""

    documents: int | None
    bytes: int | None

    @property
    def is_spent(self) -> bool:
        return any(left is not None and left <= 0 for left in (self.documents, self.bytes))

    def spend(self, piece: Piece) -> Piece:
        """Read `piece` as far as the allowance goes. If it ends there, the piece says so."""
        last = self.imposed_on(piece)
        self._add(piece, -1)
        return last if self.is_spent else piece

    def imposed_on(self, piece: Piece) -> Piece:
        recipe = piece.recipe._replace(
            max_docs=self.documents, max_bytes=self.bytes, unfinished=False
        )
        return replace(piece, recipe=recipe)

    def refund(self, piece: Piece) -> None:
        self._add(piece, 1)

    def _add(self, piece: Piece, sign: int) -> None:
        with explained_os_errors(piece.source.name):
            for batch in documents(piece.reading()):
                if self.documents is not None:
                    self.documents += sign * (size_of(batch) - batch.unfinished)
                if self.bytes is not None:
                    self.bytes += sign * len(batch.data)
                if self.is_spent:
                    return


def up_to(last: Piece, pieces: Iterable[Piece]) -> Iterator[Piece]:
    """The pieces of the file in which a limit was reached, in `last`.

    That may begin at an unsafe cut. Then it grows backwards to the start of one of `pieces`.
    """
    for piece in pieces:
        if piece.end <= last.start:
            yield piece
            continue
        if piece.start < last.start:
            allowance = Allowance(last.recipe.max_docs, last.recipe.max_bytes)
            recipe = piece.recipe._replace(unfinished=last.recipe.continued, is_whole=False)
            allowance.refund(replace(piece, end=last.start, recipe=recipe))
            last = allowance.imposed_on(replace(piece, end=last.end))
        yield last
        return


def within(pieces: Iterable[Piece], low: int, high: int) -> Iterator[Piece]:
    """What lies between two positions of a file. A piece across one is divided by documents."""
    for piece in pieces:
        if piece.start >= high:
            return
        if low <= piece.start and piece.end <= high:
            yield piece
        elif low < piece.end:
            share = (max(low - piece.start, 0), min(high, piece.end) - piece.start, piece.size)
            yield replace(piece, recipe=piece.recipe._replace(share=share))
