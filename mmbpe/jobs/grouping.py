"""Groups pieces into the units of work that a worker takes and a restart skips."""

from collections.abc import Iterable, Iterator

from mmbpe.corpus.planning.piece import Piece
from mmbpe.runtime.sizes import KIB, MIB

_LEAST_BYTES = 4 * MIB
_MOST_BYTES = 256 * MIB
_STREAM_BYTES = 32 * MIB
_BYTES_TO_OPEN = 16 * KIB  # opening a file takes about as long as working on this much text


def group_pieces(
    pieces: Iterable[Piece],
    total_bytes: int | None,
    workers: int,
    *,
    share: float = 0.5,
    most_pieces: int = 1024,
) -> Iterator[list[Piece]]:
    """Consecutive pieces: whole small files, or pieces of one large file, or parts of streams.

    They come in waves of one for each worker, and a wave takes `share` of what is left. So units
    shrink towards the end, and the workers finish together. With no total they stay small, since
    the parts of a stream wait on the disk.
    """
    unit: list[Piece] = []
    weight = done = begun = 0
    target = _STREAM_BYTES
    for piece in pieces:
        if unit and not _go_together(unit[-1], piece):
            yield unit
            unit = []
        if not unit:
            if total_bytes is not None and begun % workers == 0:
                fair = int((total_bytes - done) * share) // workers
                target = min(max(fair, _LEAST_BYTES), _MOST_BYTES)
            weight, begun = 0, begun + 1
        unit.append(piece)
        weight += piece.size + _BYTES_TO_OPEN
        done += piece.size
        if weight >= target or len(unit) >= most_pieces:
            yield unit
            unit = []
    if unit:
        yield unit


def _go_together(before: Piece, after: Piece) -> bool:
    """A large file shares no unit, even when some of its pieces are done and left out."""
    if before.file == after.file:
        return True
    are_whole = all(piece.index == 0 and piece.is_last for piece in (before, after))
    return are_whole and before.file.is_stream == after.file.is_stream
