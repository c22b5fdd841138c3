"""Divides files into pieces, finds those that a limit or a shard leaves, and makes tasks."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from mmbpe.corpus.context import ReadContext
from mmbpe.corpus.cutting import CutFinder
from mmbpe.corpus.formats import format as contract
from mmbpe.corpus.formats.format import format_named
from mmbpe.corpus.piece import Piece, documents
from mmbpe.corpus.recipe import Recipe
from mmbpe.corpus.sources import decoding
from mmbpe.corpus.sources.source import Source
from mmbpe.corpus.steps import Limit
from mmbpe.runtime.files import explained_os_errors
from mmbpe.runtime.sizes import KIB, MIB

BYTES_TO_OPEN = 4 * KIB  # opening a file takes about as long as working on this much text
MOST_PIECES = 1024  # in a task

_LEAST_TASK, _MOST_TASK, _TASK_WITH_NO_TOTAL = 4 * MIB, 256 * MIB, 32 * MIB


def pieces_of(source: Source, recipe: Recipe, cutter: CutFinder | None) -> Iterator[Piece]:
    """A small source is not even opened: its worker finds its encoding and its columns."""
    if not _is_split(source, recipe):
        yield Piece(source.handed_on(), 0, source.size, recipe)
        return
    with explained_os_errors(source.name):
        context = ReadContext(source, 0, None, *recipe)
        for span in format_named(recipe.parsing.format).split(context, cutter):
            yield Piece(source.handed_on(), *span)


def planning_reads(source: Source, recipe: Recipe) -> list[tuple[int, int]]:
    """The ranges that `pieces_of` begins with."""
    if not _is_split(source, recipe):
        return []
    return format_named(recipe.parsing.format).first_reads(source, 0, decoding.BLOCK_BYTES)


def _is_split(source: Source, recipe: Recipe) -> bool:
    """A remote file must be worth the look."""
    if source.size <= contract.PIECE_BYTES * (1 + source.is_remote) or not source.can_seek:
        return False
    return not source.is_remote or format_named(recipe.parsing.format).splits_remotely(
        recipe.parsing
    )


def indexed(pieces: Iterator[Piece]) -> Iterator[Piece]:
    """The pieces taken from one file, each knowing its place among them."""
    index, piece = 0, next(pieces, None)
    while piece is not None:
        following = next(pieces, None)
        if index or following:
            piece = replace(piece, index=index, is_last=following is None)
        yield piece
        index, piece = index + 1, following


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
        steps = (*piece.recipe.steps, Limit(self.documents, self.bytes))
        return replace(piece, recipe=piece.recipe.at(unfinished=False)._replace(steps=steps))

    def refund(self, piece: Piece) -> None:
        self._add(piece, 1)

    def _add(self, piece: Piece, sign: int) -> None:
        with explained_os_errors(piece.source.name):
            for batch in documents(piece.context()):
                if self.documents is not None:
                    self.documents += sign * (batch.size - batch.unfinished)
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
            limit = last.recipe.steps[-1]
            assert isinstance(limit, Limit)
            allowance = Allowance(limit.max_docs, limit.max_bytes)
            recipe = piece.recipe.at(unfinished=last.recipe.position.continued, is_whole=False)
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
            yield replace(piece, recipe=piece.recipe.at(share=share))


def group_pieces(
    pieces: Iterable[Piece],
    total_bytes: int | None,
    workers: int,
    share: float = 0.5,
    passed: Callable[[], int] | None = None,
) -> Iterator[list[Piece]]:
    """Consecutive pieces: whole small files, or pieces of one large file, or a part of a stream.

    They come in waves of one for each worker, and a wave takes `share` of what is left. So tasks
    shrink towards the end, and the workers finish together.

    `passed` is for a job that wants few outputs, and tells how many bytes of the corpus it is past.
    Then any pieces go together. With no total, tasks grow, but a wave stays so small beside what
    came before it that it may well be the last.
    """
    task: list[Piece] = []
    weight = done = begun = target = 0
    try:
        for piece in pieces:
            if task and not (passed or _go_together(task[-1], piece)):
                yield task
                task = []
            if not task:
                if total_bytes is None:
                    grown = passed() // min(8 * workers, 256) if passed else 0
                    target = min(grown, _MOST_TASK)
                elif begun % workers == 0:
                    fair = int((total_bytes - done) * share) // workers
                    target = min(max(fair, _LEAST_TASK), _MOST_TASK)
                weight, begun = 0, begun + 1
            task.append(piece)
            weight += piece.size + BYTES_TO_OPEN
            done += piece.size
            least = _TASK_WITH_NO_TOTAL * (total_bytes is None and not piece.source.is_stream)
            if weight >= max(target, least) or len(task) >= MOST_PIECES:
                yield task
                task = []
    except Exception:
        if task:  # the work before an input that cannot be planned is kept too
            yield task
        raise
    if task:
        yield task


def fewest_tasks(files: int, size: int) -> int:
    return max(files // MOST_PIECES, size // _MOST_TASK)


def _go_together(before: Piece, after: Piece) -> bool:
    """A large file shares no task, even when some of its pieces are done and left out."""
    if after.source.is_stream:
        return False
    return (before.is_alone and after.is_alone) or before.source == after.source
