"""A zip's central directory, an entry at a time. `zipfile` would hold all of it in memory."""

import io
import struct
from collections.abc import Iterator
from typing import IO, NamedTuple

from mmbpe.corpus.reading.compression import BlockFile
from mmbpe.corpus.source import Source

_END = struct.Struct("<4s2H4x2L2x")  # mark, two disk numbers, the directory's size and offset
_END_64 = struct.Struct("<4s36x2Q")
_LOCATOR_BYTES = 20
_ENTRY = struct.Struct("<4s4x2H4x3L3H4x2L")
_LONGEST_COMMENT = 0xFFFF
_IN_EXTRA = 0xFFFFFFFF  # the true number is in the Zip64 field


class IndexEntry(NamedTuple):
    path: str
    offset: int  # of its own header
    method: int
    flags: int
    crc: int
    stored: int
    size: int
    mode: int  # as in `stat`, or 0


def entries_of(source: Source) -> Iterator[IndexEntry]:
    """Raises ValueError or struct.error for a damaged one."""
    start, end, shift = _directory_of(source)
    file = io.BufferedReader(BlockFile(source.blocks(start, end)))
    while header := file.read(_ENTRY.size):
        mark, flags, method, crc, stored, size, *lengths, attributes, offset = _ENTRY.unpack(header)
        if mark != b"PK\1\2":
            raise ValueError("its index makes no sense")
        name, extra, _comment = map(file.read, lengths)
        wide = _zip64_field(extra)
        size, stored, offset = (
            struct.unpack("<Q", wide.read(8))[0] if number == _IN_EXTRA else number
            for number in (size, stored, offset)
        )
        try:  # many programs write UTF-8 and do not say so
            path = name.decode()
        except UnicodeDecodeError:
            path = name.decode("cp437")
        yield IndexEntry(path, offset + shift, method, flags, crc, stored, size, attributes >> 16)


def _directory_of(source: Source) -> tuple[int, int, int]:
    """Where it begins and ends, and the bytes that were put before the archive."""
    tail_start = max(source.size - _LONGEST_COMMENT - _END.size - _LOCATOR_BYTES - _END_64.size, 0)
    tail = source.read(tail_start)
    if (at := tail.rfind(b"PK\5\6", 0, max(len(tail) - _END.size + 4, 0))) < 0:
        raise ValueError("it does not end as a zip does")
    _, disk, _, size, offset = _END.unpack_from(tail, at)
    if disk not in (0, 0xFFFF):
        raise ValueError("it is one part of a split zip")
    if tail[:at][-_LOCATOR_BYTES:].startswith(b"PK\6\7"):
        at -= _LOCATOR_BYTES + _END_64.size
        mark, size, offset = _END_64.unpack_from(tail, at)
        if mark != b"PK\6\6":
            raise ValueError("its index makes no sense")
    end = tail_start + at
    if size + offset > end:
        raise ValueError("its index makes no sense")
    return end - size, end, end - size - offset


def _zip64_field(extra: bytes) -> IO[bytes]:
    while len(extra) >= 4:
        kind, length = struct.unpack_from("<2H", extra)
        if kind == 1:
            return io.BytesIO(extra[4 : 4 + length])
        extra = extra[4 + length :]
    return io.BytesIO()
