"""The transactional record of an ingest: which pieces are counted, and their counts so far.

A unit's blocks count only once its ledger entry is committed, so a restart is exact. Blocks with
no entry are never read, and vanish when the store is sealed.
"""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from lmdb import Transaction

from mmbpe.corpus.planning.piece import Piece
from mmbpe.corpus.statistics import ReadStatistics
from mmbpe.errors import Error
from mmbpe.runtime.database import Database
from mmbpe.runtime.integrity import Json
from mmbpe.store import records
from mmbpe.store.blocks import spilled_blocks
from mmbpe.store.chunks import Chunk
from mmbpe.store.records import FileRecord
from mmbpe.store.store_layout import DATABASE, MOST_TEXT_BYTES, STORE

DIGEST_MODULUS = 1 << 128


@dataclass(frozen=True)
class Unit:
    """Pieces that are counted and committed together."""

    pieces: list[Piece]
    stream_key: str | None = None  # for a part of a stream, what stands in for a path

    def path_of(self, piece: Piece) -> str:
        return self.stream_key or str(piece.file.path)


@dataclass(frozen=True)
class Counted:
    """What a worker hands back. If there is a `failure`, only the pieces before it are counted."""

    spill: Path
    digests: list[str]
    statistics: ReadStatistics
    text_bytes: float
    failure: Error | None = None


class Ledger:
    def __init__(self, folder: Path, before_change: Callable[[], None]) -> None:
        self.path = folder / DATABASE
        self._before_change = before_change
        self._database = Database(self.path, STORE, writable=True)
        self._state: Json = self._unpacked(self._database.get(records.STATE_KEY)) or {
            "run": 0,
            "next_number": 0,
            "sealed_below": 0,
            "generation": 0,
            "chunks": [],
            "read": ReadStatistics().to_json(),
        }
        self._state["run"] += 1
        self.text_bytes: float = sum(chunk.word_bytes for chunk in self.chunks) + sum(
            unit["text_bytes"] for unit in self.units()
        )

    @property
    def run(self) -> int:
        """How many ingests have written to the store, this one included."""
        return int(self._state["run"])

    @property
    def generation(self) -> int:
        """How many times the store has been sealed."""
        return int(self._state["generation"])

    @property
    def chunks(self) -> list[Chunk]:
        return [Chunk(**chunk) for chunk in self._state["chunks"]]

    def close(self) -> None:
        self._database.close()

    def reopen(self) -> None:
        self._database = Database(self.path, STORE, writable=True)

    def file(self, path: str) -> FileRecord | None:
        record = self._unpacked(self._database.get(records.file_key(path)))
        return FileRecord(**record) if record else None

    def is_sealed(self, file: FileRecord) -> bool:
        return bool(file.number < self._state["sealed_below"])

    def files(self) -> Iterator[FileRecord]:
        return (FileRecord(**record) for record in self._records(records.FILES))

    def files_like(self, first_piece: Piece) -> Iterator[FileRecord]:
        """The files of the same size that begin with the same piece."""
        size = first_piece.file.size
        if any(self._database.items(records.content_key(size))):  # else spare the hashing
            paths = self._records(records.content_key(size, first_piece.digest()))
            yield from filter(None, map(self.file, paths))

    def piece(self, file: FileRecord, index: int) -> Json | None:
        key = records.piece_key(file.number, index)
        record: Json | None = self._unpacked(self._database.get(key))
        return record

    def units(self) -> Iterator[Json]:
        """The units that are counted and not yet sealed."""
        return self._records(records.UNITS)

    def statistics(self) -> ReadStatistics:
        total = ReadStatistics.from_json(self._state["read"])
        for unit in self.units():
            total.add(ReadStatistics.from_json(unit["read"]))
        return total

    def commit(self, unit: Unit, counted: Counted) -> None:
        if self.text_bytes + counted.text_bytes > MOST_TEXT_BYTES:
            raise Error(
                f"{unit.pieces[0].file.name}: the counts add up to more than 64 bits hold. "
                "Divide them all by a common factor."
            )
        # The unit takes the first number, and a new file the one of its first piece.
        number = self._state["next_number"]
        self._state["next_number"] += len(unit.pieces)
        self._write(lambda _: None)
        self._database.put_all(
            (records.block_key(partition, number, serial), block)
            for serial, (partition, block) in enumerate(spilled_blocks(counted.spill))
        )
        entry = {
            "number": number,
            "read": counted.statistics.to_json(),
            "text_bytes": counted.text_bytes,
            "spill_bytes": counted.spill.stat().st_size,
        }

        def enter(transaction: Transaction) -> None:
            files = [
                self._enter_piece(transaction, piece, unit.path_of(piece), digest, number + offset)
                for offset, (piece, digest) in enumerate(
                    zip(unit.pieces, counted.digests, strict=False)
                )
            ]
            transaction.put(records.unit_key(number), records.pack({**entry, "file": files[0]}))

        self._write(enter)
        self.text_bytes += counted.text_bytes

    def update_files(self, by_old_path: dict[str, FileRecord]) -> None:
        """Record that files were touched, moved or given again."""

        def update(transaction: Transaction) -> None:
            for old_path, file in by_old_path.items():
                transaction.delete(records.file_key(old_path))
                self._put_file(transaction, file)

        if by_old_path:
            self._write(update)

    def forget(self, file: FileRecord) -> None:
        """Undo the counting of an input that is in units of its own, none of them sealed."""
        units = [unit for unit in self.units() if unit["file"] == file.number]

        def delete(transaction: Transaction) -> None:
            transaction.delete(records.file_key(file.path))
            for unit in units:
                transaction.delete(records.unit_key(unit["number"]))

        self._write(delete)
        self.text_bytes -= sum(unit["text_bytes"] for unit in units)

    def seal(self, chunks: list[Chunk], scratch: Path) -> None:
        """Let `chunks` stand for all that is counted: a copy without blocks takes over."""
        self._before_change()
        self._state |= {
            "generation": self.generation + 1,
            "sealed_below": self._state["next_number"],
            "chunks": [*map(asdict, chunks)],
            "read": self.statistics().to_json(),
        }
        with Database(scratch / DATABASE, STORE, writable=True) as copy:
            lasting = map(self._database.items, (records.CONTENTS, records.FILES, records.PIECES))
            copy.put_all(chain(*lasting, [(records.STATE_KEY, records.pack(self._state))]))
        self.close()
        copy.path.replace(self.path)
        self.reopen()

    def _enter_piece(
        self, transaction: Transaction, piece: Piece, path: str, digest: str, number: int
    ) -> int:
        """Returns the number of the piece's file, which is `number` if the file is new."""
        record = self._unpacked(transaction.get(records.file_key(path)))
        file = FileRecord(**record) if record else FileRecord.of(piece.file, path, number, self.run)
        file.counted += 1
        file.digest = (file.digest + int(digest, 16)) % DIGEST_MODULUS
        if piece.is_last:
            file.pieces = piece.index + 1
        entry = {**records.place_of(piece), "digest": digest}
        transaction.put(records.piece_key(file.number, piece.index), records.pack(entry))
        self._put_file(transaction, file)
        return file.number

    def _put_file(self, transaction: Transaction, file: FileRecord) -> None:
        transaction.put(records.file_key(file.path), records.pack(vars(file)))
        first = self._unpacked(transaction.get(records.piece_key(file.number, 0)))
        if first and not file.is_stream:
            key = records.content_key(file.size, first["digest"], file.number)
            transaction.put(key, records.pack(file.path))

    def _write(self, change: Callable[[Transaction], None]) -> None:
        def change_with_state(transaction: Transaction) -> None:
            change(transaction)
            transaction.put(records.STATE_KEY, records.pack(self._state))

        self._before_change()
        self._database.write(change_with_state)

    def _records(self, prefix: bytes) -> Iterator[Any]:
        return (self._unpacked(value) for _, value in self._database.items(prefix))

    def _unpacked(self, value: bytes | memoryview | None) -> Any:
        return None if value is None else records.unpack(bytes(value), self.path)
