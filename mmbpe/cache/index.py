"""What a family has encoded already, so that a build need not do it again.

The index only saves time. No cache depends on it, so a damaged one is thrown away.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from mmbpe.cache.layout import FORMAT, Damaged, Family
from mmbpe.cache.segment import Run, Segment
from mmbpe.errors import warn
from mmbpe.runtime.files import locked
from mmbpe.runtime.integrity import Json, checksum

Value = TypeVar("Value")

_DATABASE, _LOCK = "pieces.mdb", "lock"
_DIGEST, _PLACE = b"d", b"p"  # the first byte of a key
_SEAL_BYTES = 8


class Encoded(NamedTuple):
    """What came of encoding one piece of the corpus."""

    digest: str
    run: Run
    tally: Json
    dropped_bytes: int


class Index:
    """Each call opens the database under its lock, so builds can share it and no page stays mapped.

    A digest is filed under its piece's `origin`: a checksum of the file's stamp and the piece's
    place in it. The same digest may have several places, one for each time it was encoded.
    """

    def __init__(self, family: Family) -> None:
        self._family = family

    def digests(self, origins: Sequence[str]) -> list[str | None]:
        def read(database: Any) -> list[str | None]:
            keys = (_DIGEST + bytes.fromhex(origin) for origin in origins)
            return [_unsealed(key, database.get(key)) for key in keys]

        return self._use(read)

    def find(
        self, digests: Sequence[str], is_usable: Callable[[Run], bool], before: Run | None
    ) -> list[Encoded | None]:
        """A place for each digest, if it has one.

        The place right after the last is preferred, so that repeated files still make one run.
        """

        def read(database: Any) -> list[Encoded | None]:
            found: list[Encoded | None] = []
            last = before
            for digest in digests:
                key = _place_key(digest, last and last.stop)
                encoded = first_usable([(key, database.get(key))]) if last else None
                found.append(encoded or first_usable(database.items(_place_key(digest, None))))
                if (encoded := found[-1]) and not encoded.run.is_empty:
                    last = encoded.run
            return found

        def first_usable(entries: Iterable[tuple[bytes, bytes | None]]) -> Encoded | None:
            for key, value in entries:
                if record := _unsealed(key, value):
                    digest, (segment, *bounds), tally, dropped = record
                    if is_usable(run := Run(Segment(*segment), *bounds)):
                        return Encoded(digest, run, tally, dropped)
            return None

        return self._use(read)

    def add(self, digests: dict[str, str], places: Iterable[Encoded] = ()) -> None:
        """Record digests by origin, and the places of newly encoded pieces."""
        records: list[tuple[bytes, object]] = [
            *((_DIGEST + bytes.fromhex(origin), digest) for origin, digest in digests.items()),
            *((_place_key(encoded.digest, encoded.run.start), encoded) for encoded in places),
        ]

        def put(transaction: Any) -> None:
            for key, record in records:
                transaction.put(key, _sealed(key, record))

        if records:
            self._use(lambda database: database.write(put))

    def _use(self, action: Callable[[Any], Value]) -> Value:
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


def has_index(family: Family) -> bool:
    return (family.index / _DATABASE).exists()


def delete_index(family: Family) -> None:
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
