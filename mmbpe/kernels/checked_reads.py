"""Reads of a stored file that are checked against its running CRCs. See cache/checks.py."""

from collections.abc import Callable
from itertools import count
from typing import Any, Final, TypeAlias, final

from librt.strings import read_u32_le
from mypy_extensions import i64

Read: TypeAlias = Callable[[int, int], bytes]  # takes a position and a size

CHECKED_BYTES: Final = 1 << 10  # for each CRC
BULK_BYTES: Final = 1 << 16  # so long a read is one of a pass, which will not need its pages again

_CRCS_IN_A_PAGE: Final = 256
_MOST_PAGES_KEPT: Final = 3 << 13  # about 25 MB in the whole process

_kept: Final[dict[int, bytes]] = {}
_tables: Final = count()


@final
class QuickReads:
    """Reads with no Python frame. Whatever does not succeed at once is left to `carefully`."""

    def __init__(self, opened: Any, name: str, pread: Any, carefully: Read) -> None:
        self.opened, self.name, self.pread, self.carefully = opened, name, pread, carefully

    def read(self, position: Any, size: Any) -> bytes:
        try:
            file = self.opened(self.name)
            data: bytes = self.pread(file.descriptor, size, position)
        except OSError:
            return self.carefully(position, size)
        # Compiled code lets go of `file` at its last use, and another thread could then close it.
        return data if file is not None and len(data) == size else self.carefully(position, size)


@final
class Pages:
    """A table of which the latest pages stay in memory. Each has a copy of the next one's start."""

    def __init__(self, read: Read, start: i64, size: i64, page_bytes: i64, overlap: i64) -> None:
        self.read, self.start, self.size = read, start, size
        self.page_bytes, self.overlap = page_bytes, overlap
        self.first_key: int = next(_tables) << 40

    def page(self, number: i64, keeps: bool) -> bytes:
        key = self.first_key + int(number)
        if (page := _kept.get(key)) is None:
            at = number * self.page_bytes
            page = self.read(self.start + at, min(self.page_bytes + self.overlap, self.size - at))
            if keeps:
                if len(_kept) >= _MOST_PAGES_KEPT:
                    _kept.clear()
                _kept[key] = page
        return page


@final
class CheckedReader:
    def __init__(
        self,
        read: Read,
        size: i64,
        checks: tuple[i64, i64, i64],
        crc32: Callable[[bytes, int], int],
        damaged: Callable[[int, int], Exception],
    ) -> None:
        """`checks` has the fields of `Checks`. `damaged` words the error for a range of bytes."""
        self.unchecked, self.size, self.crc32, self.damaged = read, size, crc32, damaged
        self.table_at: i64 = checks[0]
        self.table_end: i64 = checks[0] + checks[1]
        self.salt: i64 = checks[2]
        self.crcs = Pages(read, checks[0], checks[1], 4 * _CRCS_IN_A_PAGE, 4 * 64)

    def read(self, position: i64, size: i64) -> bytes:
        """Some bytes on one side of the table."""
        if size == 0:
            return b""
        start: i64 = 0
        limit, blocks_before = self.table_at, i64(0)
        if position >= limit:
            start, limit, blocks_before = self.table_end, self.size, _blocks_in(limit)
        first, stop = (position - start) // CHECKED_BYTES, _blocks_in(position + size - start)
        low, high = start + first * CHECKED_BYTES, min(start + stop * CHECKED_BYTES, limit)
        first, stop = first + blocks_before, stop + blocks_before
        data = self.unchecked(low, high - low)
        page = self.crcs.page(first // _CRCS_IN_A_PAGE, size < BULK_BYTES)
        at, last = 4 * (first % _CRCS_IN_A_PAGE), 4 * (stop - first + first % _CRCS_IN_A_PAGE)
        before = i64(read_u32_le(page, at)) ^ self.salt
        if last >= len(page):
            page, last = self.unchecked(self.table_at + 4 * stop, 4), 0
        if i64(self.crc32(data, before)) != i64(read_u32_le(page, last)) ^ self.salt:
            raise self.damaged(low, high)
        return data[position - low : position - low + size]


def _blocks_in(size: i64) -> i64:
    return (size + CHECKED_BYTES - 1) // CHECKED_BYTES
