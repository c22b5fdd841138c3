"""Groups pieces into tasks: what a worker takes, and a restart skips."""

from collections.abc import Iterable, Iterator

from mmbpe.corpus.planning.piece import Piece
from mmbpe.runtime.sizes import KIB, MIB

BYTES_TO_OPEN = 4 * KIB  # opening a file takes about as long as working on this much text
MOST_PIECES = 1024

_LEAST_BYTES = 4 * MIB
_MOST_BYTES = 256 * MIB
_BYTES_WITH_NO_TOTAL = 32 * MIB


def group_pieces(
    pieces: Iterable[Piece], total_bytes: int | None, workers: int, share: float = 0.5
) -> Iterator[list[Piece]]:
    """Consecutive pieces: whole small files, or pieces of one large file, or a part of a stream.

    They come in waves of one for each worker, and a wave takes `share` of what is left. So tasks
    shrink towards the end, and the workers finish together.
    """
    task: list[Piece] = []
    weight = done = begun = 0
    target = _BYTES_WITH_NO_TOTAL
    try:
        for piece in pieces:
            if task and not _go_together(task[-1], piece):
                yield task
                task = []
            if not task:
                if total_bytes is not None and begun % workers == 0:
                    fair = int((total_bytes - done) * share) // workers
                    target = min(max(fair, _LEAST_BYTES), _MOST_BYTES)
                weight, begun = 0, begun + 1
            task.append(piece)
            weight += piece.size + BYTES_TO_OPEN
            done += piece.size
            if weight >= target or len(task) >= MOST_PIECES or piece.source.is_stream:
                yield task
                task = []
    except Exception:
        if task:  # the work before an input that cannot be planned is kept too
            yield task
        raise
    if task:
        yield task


def _go_together(before: Piece, after: Piece) -> bool:
    """A large file shares no task, even when some of its pieces are done and left out."""
    if after.source.is_stream:
        return False
    return (before.is_alone and after.is_alone) or before.source == after.source
