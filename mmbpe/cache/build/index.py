"""What a family has encoded already, so that a build need not do it again.

The index only saves time. No cache depends on it, so a damaged one is thrown away.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from mmbpe.cache.cache_layout import FORMAT, Damaged, KeyFolder
from mmbpe.cache.segment import Run, Segment
from mmbpe.corpus.statistics import ReadStatistics
from mmbpe.errors import warn
from mmbpe.runtime.integrity import checksum
from mmbpe.runtime.locks import locked

if TYPE_CHECKING:
    from mmbpe.runtime.database import Database

Value = TypeVar("Value")

_DATABASE, _LOCK = "pieces.mdb", "lock"
_DIGEST, _PLACE = b"d", b"p"  # the first byte of a key
_SEAL_BYTES = 8


class Encoded(NamedTuple):
    """What came of encoding one piece of the corpus."""

    digest: str
    run: Run
    statistics: ReadStatistics
    dropped_bytes: int

    def to_record(self) -> list[Any]:
        """Without empty fields, which would double the index of many small files."""
        statistics = {name: value for name, value in vars(self.statistics).items() if value}
        return [self.run, statistics, self.dropped_bytes]

    @classmethod
    def from_record(cls, digest: str, record: list[Any]) -> "Encoded":
        (segment, *bounds), statistics, dropped_bytes = record
        run = Run(Segment(*segment), *bounds)
        return cls(
            digest, run, ReadStatistics.from_json({"bad_records": [], **statistics}), dropped_bytes
        )


class Index:
    """Each call opens the database under its lock, so builds can share it and no page stays mapped.

    A digest is filed under its piece's `origin`: a checksum of the file's stamp and the piece's
    place in it. The same digest may have several places, one for each time it was encoded.
    """

    def __init__(self, family: KeyFolder) -> None:
        self._family = family

    def digests(self, origins: Sequence[str]) -> list[str | None]:
        def read(database: "Database") -> list[str | None]:
            keys = (_DIGEST + bytes.fromhex(origin) for origin in origins)
            return [_unsealed(key, database.get(key)) for key in keys]

        return self._use(read)

    def find(
        self, digests: Sequence[str], is_usable: Callable[[Run], bool], before: Run | None
    ) -> list[Encoded | None]:
        """A place for each digest, if it has one.

        The place right after the last is preferred, so that repeated files still make one run.
        """

        def places(database: "Database", digest: str, last: Run | None) -> Iterator[Encoded]:
            following = [_place_key(digest, last.stop)] if last else []
            entries = [(key, database.get(key)) for key in following]
            for key, value in chain(entries, database.items(_place_key(digest, None))):
                if record := _unsealed(key, value):
                    yield Encoded.from_record(digest, record)

        def read(database: "Database") -> list[Encoded | None]:
            found, last = [], before
            for digest in digests:
                usable = (place for place in places(database, digest, last) if is_usable(place.run))
                found.append(chosen := next(usable, None))
                if chosen and not chosen.run.is_empty:
                    last = chosen.run
            return found

        return self._use(read)

    def add(self, digests: dict[str, str], places: Iterable[Encoded] = ()) -> None:
        """Record digests by origin, and the places of newly encoded pieces."""
        records: list[tuple[bytes, object]] = [
            *((_DIGEST + bytes.fromhex(origin), digest) for origin, digest in digests.items()),
            *((_place_key(new.digest, new.run.start), new.to_record()) for new in places),
        ]

        def put(transaction: Any) -> None:
            for key, record in records:
                transaction.put(key, _sealed(key, record))

        if records:
            self._use(lambda database: database.write(put))

    def _use(self, action: Callable[["Database"], Value]) -> Value:
        from mmbpe.runtime.database import Database

        folder = self._family.index
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder / _LOCK, f"another build to let go of {folder}"):
            try:
                with Database(folder / _DATABASE, FORMAT, writable=True) as database:
                    return action(database)
            except Damaged:
                warn(f"{folder / _DATABASE} is damaged, and is begun anew. No cache is lost.")
                (folder / _DATABASE).unlink()
            with Database(folder / _DATABASE, FORMAT, writable=True) as database:
                return action(database)


def has_index(family: KeyFolder) -> bool:
    return (family.index / _DATABASE).exists()


def delete_index(family: KeyFolder) -> None:
    """Only while no build of the family runs."""
    for name in (_DATABASE, _LOCK):
        (family.index / name).unlink(missing_ok=True)


def _place_key(digest: str, start: tuple[Segment, int, int] | None) -> bytes:
    """With no `start`, the prefix of all the keys of `digest`. A segment's places sort in order."""
    key = _PLACE + bytes.fromhex(digest)
    if start is not None:
        segment, token, document = start
        key += bytes.fromhex(segment.checksum) + token.to_bytes(8) + document.to_bytes(8)
    return key


def _sealed(key: bytes, record: object) -> bytes:
    """LMDB has no checksums, and a wrong number here would put wrong ids into a cache."""
    data = json.dumps(record, separators=(",", ":")).encode()
    return _seal(key, data) + data


def _unsealed(key: bytes, value: bytes | None) -> Any:
    if value is None or value[:_SEAL_BYTES] != _seal(key, value[_SEAL_BYTES:]):
        return None
    return json.loads(value[_SEAL_BYTES:])


def _seal(key: bytes, data: bytes) -> bytes:
    return bytes.fromhex(checksum(key + data))[:_SEAL_BYTES]
