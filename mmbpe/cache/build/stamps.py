"""When a file's size, times and inode may stand for its content."""

import time
from typing import NamedTuple

from mmbpe.corpus.corpus import Corpus
from mmbpe.corpus.listing.walk import SourceFile
from mmbpe.corpus.planning.piece import Piece
from mmbpe.runtime.integrity import Hasher, json_checksum
from mmbpe.version import VERSION

_NANOSECONDS = 10**9
# How long a file system may give two writes the same time: FAT's step, and above any system tick.
_COARSE_TICK, _FINE_TICK = 2 * _NANOSECONDS, 20_000_000


class Stamps(NamedTuple):
    of_files: str  # equal only for the same files, unchanged
    of_sizes: str  # equal for copies of them too


def take_stamps(corpus: Corpus, settings: str) -> Stamps:
    # Another release may read the same bytes as other documents, which only the digests show.
    files, sizes = Hasher(f"{VERSION} {settings}".encode()), Hasher(settings.encode())
    for file in corpus.files():
        files.update(ascii((str(file.path), file.stamp, file.is_named)).encode())
        sizes.update(b"%d " % file.size)
    return Stamps(files.hexdigest(), sizes.hexdigest())


def origin_of(piece: Piece) -> str:
    """Equal origins have equal digests, provided that the file was settled when it was read."""
    file = piece.file
    return json_checksum(
        [VERSION, str(file.path), file.stamp, piece.start, piece.end, piece.recipe]
    )


def wait_until_settled(file: SourceFile) -> None:
    """Wait out the clock tick of the file's last change, so that the next one moves its stamp."""
    _, modified, changed, _ = file.stamp
    for moment in (modified, changed):
        tick = _FINE_TICK if moment % _NANOSECONDS else _COARSE_TICK + _FINE_TICK
        age = time.time_ns() - moment
        if -tick < age < tick:
            time.sleep(min(tick - age, tick) / _NANOSECONDS)
