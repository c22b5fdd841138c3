"""Groups pieces into the units of work that a worker takes and a restart skips."""

from collections.abc import Iterable, Iterator

from mmbpe.corpus.piece import Piece
from mmbpe.runtime.sizes import KIB, MIB

_BYTES_TO_OPEN = 16 * KIB  # opening a file takes about as long as working on this much text


def group_pieces(
    pieces: Iterable[Piece],
    total_bytes: int | None,
    workers: int,
    *,
    most_bytes: int = 256 * MIB,
    least_bytes: int = 4 * MIB,
    most_pieces: int = 1024,
) -> Iterator[list[Piece]]:
    """Consecutive pieces: whole small files, or pieces of one large file, or parts of streams.

    Units shrink towards the end, so that the workers finish together. With no total they stay
    small, since the parts of a stream wait on the disk.
    """
    unit: list[Piece] = []
    weight = done = 0
    target = least_bytes
    for piece in pieces:
        is_large = piece.index > 0 or not piece.is_last
        if unit and (
            (is_large and piece.index == 0) or piece.file.is_stream != unit[0].file.is_stream
        ):
            yield unit
            unit = []
        if not unit:
            fair = 32 * MIB if total_bytes is None else (total_bytes - done) // (2 * workers)
            weight, target = 0, min(max(fair, least_bytes), most_bytes)
        unit.append(piece)
        weight += piece.size + _BYTES_TO_OPEN
        done += piece.size
        if weight >= target or len(unit) >= most_pieces or (is_large and piece.is_last):
            yield unit
            unit = []
    if unit:
        yield unit
