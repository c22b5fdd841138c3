"""The keys and values of a store's database. docs/formats.md lists them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from mmbpe.corpus.listing.walk import SourceFile
from mmbpe.corpus.planning.piece import Piece
from mmbpe.runtime.integrity import Json, json_checksum
from mmbpe.store.store_layout import STORE

STATE_KEY = b"state"
FILES = b"f"
PIECES = b"p"
CONTENTS = b"c"
UNITS = b"u"
BLOCKS = b"b"

_CHECKSUM_BYTES = 8


@dataclass
class FileRecord:
    """An input of which at least one piece is counted. A part of a stream is one too."""

    number: int
    path: str  # for a part of a stream, a checksum of the stream up to its end
    name: str
    size: int
    stamp: list[int]
    is_stream: bool
    last_run: int  # the last ingest that was given it
    counted: int = 0
    pieces: int | None = None  # known once the last one is counted
    digest: int = 0  # the sum of its pieces' digests

    @classmethod
    def of(cls, file: SourceFile, path: str, number: int, run: int) -> "FileRecord":
        return cls(number, path, file.name, file.size, list(file.stamp), file.is_stream, run)

    @property
    def is_whole(self) -> bool:
        return self.counted == self.pieces


def place_of(piece: Piece) -> Json:
    """Which part of its file a piece takes, and how."""
    return {"start": piece.start, "end": piece.end, "recipe": json_checksum(piece.recipe)}


def file_key(path: str) -> bytes:
    return FILES + xxhash.xxh3_128_digest(path.encode(errors="surrogatepass"))


def piece_key(file_number: int, index: int) -> bytes:
    return PIECES + _number(file_number) + _number(index)


def content_key(size: int, first_digest: str = "", file_number: int | None = None) -> bytes:
    """Finds a file by its size and the digest of its first piece. Any prefix of these works."""
    number = b"" if file_number is None else _number(file_number)
    return CONTENTS + _number(size) + bytes.fromhex(first_digest) + number


def unit_key(unit: int) -> bytes:
    return UNITS + _number(unit)


def block_key(partition: int, *unit_and_serial: int) -> bytes:
    return BLOCKS + bytes([partition]) + b"".join(map(_number, unit_and_serial))


def unit_of_block(key: bytes) -> int:
    return int.from_bytes(key[2:10], "big")


def pack(record: object) -> bytes:
    text = json.dumps(record).encode()
    return xxhash.xxh3_64_digest(text) + text


def unpack(value: bytes, database: Path) -> Any:
    text = value[_CHECKSUM_BYTES:]
    if value[:_CHECKSUM_BYTES] != xxhash.xxh3_64_digest(text):
        raise STORE.damaged(database, "a record fails its checksum")
    return json.loads(text)


def _number(number: int) -> bytes:
    return number.to_bytes(8, "big")
