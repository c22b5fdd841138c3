"""The two passes over a corpus: one that only hashes it, and one that encodes what is new."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

from mmbpe.cache.build.index import Encoded, Index
from mmbpe.cache.build.ledger import Content, Ledger
from mmbpe.cache.build.stamps import origin_of, wait_until_settled
from mmbpe.cache.build.tasks import EncodeUnit, Item, Written, digest_of, hash_items
from mmbpe.cache.cache_layout import Damaged, KeyFolder
from mmbpe.cache.segment import Run, Segment
from mmbpe.corpus.planning.piece import Piece
from mmbpe.jobs.grouping import group_pieces
from mmbpe.runtime import progress
from mmbpe.runtime.pool.pool import Pool
from mmbpe.runtime.sizes import MIB

# How much is looked up, or hashed, in one go. A stream's pieces wait on disk meanwhile.
_CHUNK_PIECES, _CHUNK_BYTES = 512, 32 * MIB
# Units are cut for at least this many workers, so that fewer give the very same segments.
_WORKERS_PLANNED_FOR = 8


class Reuse:
    """Finds pieces that are encoded already, in segments that are still sound."""

    def __init__(self, family: KeyFolder, on_damage: Callable[[Damaged], None]) -> None:
        self._family, self.index, self._on_damage = family, Index(family), on_damage
        self._is_there: dict[Segment, bool] = {}  # a damaged one is not
        self._checked: set[Segment] = set()
        self._last: Run | None = None

    def bytes_to_encode(self, items: list[Item]) -> int:
        """An estimate: it checks no segment."""
        found = self.index.find([item.digest for item in items], self._is_present, None)
        return sum(item.piece.size for item, place in zip(items, found, strict=True) if not place)

    def find(self, items: list[Item]) -> list[Encoded | None]:
        """Segments are read outside the index's lock, so a damaged one means asking again."""
        digests = [item.digest for item in items]
        while True:
            found = self.index.find(digests, self._is_present, self._last)
            runs = [place.run for place in found if place and not place.run.is_empty]
            if all(self._verified(run.segment) for run in runs):
                self._last = runs[-1] if runs else self._last
                return found

    def _is_present(self, run: Run) -> bool:
        if run.segment not in self._is_there:
            self._is_there[run.segment] = run.segment.path_in(self._family.segments).exists()
        return run.is_empty or self._is_there[run.segment]

    def _verified(self, segment: Segment) -> bool:
        if segment not in self._checked:
            self._checked.add(segment)
            try:
                segment.verify(self._family.segments)
            except Damaged as damage:
                self._is_there[segment] = False
                self._on_damage(damage)
        return self._is_there[segment]


def hash_corpus(pool: Pool, pieces: Iterable[Piece], content: Content, reuse: Reuse | None) -> int:
    """Add every piece's digest to `content`, and return about how many bytes are not encoded yet.

    With `reuse`, digests are recalled from the index and recorded in it.
    """
    index = reuse.index if reuse else None
    to_encode = 0

    def take(items: list[Item]) -> None:
        nonlocal to_encode
        for item in items:
            content.add(item.number, item.digest)
            item.piece.discard()
        to_encode += reuse.bytes_to_encode(items) if reuse and items else 0

    def unknown() -> Iterator[list[Item]]:
        for chunk in _chunks(_numbered(pieces), index):
            take(known := [item for item in chunk if item.digest])
            progress.advance(sum(item.piece.size for item in known))
            if len(known) < len(chunk):
                yield [item for item in chunk if not item.digest]

    for items, digests in pool.map(hash_items, unknown()):
        if index:
            index.add(_by_origin(items, digests))
        take([item._replace(digest=new) for item, new in zip(items, digests, strict=True)])
    return to_encode


def encode_corpus(
    pool: Pool,
    job: EncodeUnit,
    pieces: Iterable[Piece],
    bytes_to_encode: int | None,
    *,
    family: KeyFolder,
    ledger: Ledger,
    reuse: Reuse | None,
) -> int:
    """Enter every piece in `ledger`, and return the bytes of text that had to be encoded."""
    items = _numbered(pieces)
    if reuse:
        items = _not_encoded_yet(items, reuse, ledger)
    family.segments.mkdir(parents=True, exist_ok=True)
    encoded_bytes = 0
    for unit, written in pool.map(job, _units(items, bytes_to_encode, pool.shares.workers)):
        _keep_segment(family, unit, written)
        for item, encoded in zip(unit, written.pieces, strict=True):
            ledger.add(item.number, encoded)
            item.piece.discard()
            encoded_bytes += encoded.statistics.bytes
    return encoded_bytes


def _not_encoded_yet(items: Iterable[Item], reuse: Reuse, ledger: Ledger) -> Iterator[Item]:
    for chunk in _chunks(items, reuse.index):
        chunk = [item._replace(digest=item.digest or digest_of(item.piece)) for item in chunk]
        for item, encoded in zip(chunk, reuse.find(chunk), strict=True):
            if encoded is None:
                yield item
            else:
                ledger.add(item.number, encoded)
                progress.advance(item.piece.size)
                item.piece.discard()


def _keep_segment(family: KeyFolder, unit: list[Item], written: Written) -> None:
    """The index comes first. It copes with a missing segment, but nothing finds an unlisted one."""
    digests = _by_origin(unit, [encoded.digest for encoded in written.pieces])
    Index(family).add(digests, written.pieces)
    if (segment := written.pieces[0].run.segment).size:
        written.path.replace(segment.path_in(family.segments))
    else:
        written.path.unlink()


def _by_origin(items: list[Item], digests: list[str]) -> dict[str, str]:
    pairs = zip(items, digests, strict=True)
    return {
        origin_of(item.piece): digest for item, digest in pairs if not item.piece.file.is_stream
    }


def _numbered(pieces: Iterable[Piece]) -> Iterator[Item]:
    for number, piece in enumerate(pieces):
        if not piece.file.is_stream:
            wait_until_settled(piece.file)
        yield Item(number, piece)


def _chunks(items: Iterable[Item], index: Index | None) -> Iterator[list[Item]]:
    """The items a few at a time, with the digests that `index` remembers."""

    def recalled(chunk: list[Item]) -> list[Item]:
        if index is None:
            return chunk
        digests = index.digests([origin_of(item.piece) for item in chunk])
        return [item._replace(digest=old or "") for item, old in zip(chunk, digests, strict=True)]

    chunk, size = [], 0
    for item in items:
        chunk.append(item)
        size += item.piece.size
        if len(chunk) == _CHUNK_PIECES or size >= _CHUNK_BYTES:
            yield recalled(chunk)
            chunk, size = [], 0
    if chunk:
        yield recalled(chunk)


def _units(items: Iterable[Item], total_bytes: int | None, workers: int) -> Iterator[list[Item]]:
    waiting: deque[Item] = deque()

    def pieces() -> Iterator[Piece]:
        for item in items:
            waiting.append(item)
            yield item.piece

    for group in group_pieces(pieces(), total_bytes, max(workers, _WORKERS_PLANNED_FOR)):
        yield [waiting.popleft() for _ in group]
