"""Lets a reader check any stretch of a file without reading the rest.

A table in the file has the running CRC-32 of all its other bytes at each block's bound, so one
call checks any number of blocks. Each entry is XORed with the last CRC, which the manifest holds.
So another file fails too, however sound it is in itself.
"""

import struct
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from isal.isal_zlib import crc32

from mmbpe.kernels.checked_reads import CHECKED_BYTES
from mmbpe.runtime.integrity import OutputFile
from mmbpe.runtime.sizes import MIB

_CRC = np.dtype("<u4")


class Checks(NamedTuple):
    at: int  # the table's place in the file. A block ends there, and one begins behind it.
    size: int  # 0 if the file has none
    crc: int


class CheckedOutput:
    """Writes a file and its table, which waits in `scratch`."""

    def __init__(self, file: OutputFile, scratch: Path, *, has_table: bool = True) -> None:
        self._file, self._crc, self._open_bytes, self._has_table = file, 0, 0, has_table
        self._table = tempfile.SpooledTemporaryFile(MIB // 2, dir=str(scratch))  # noqa: SIM115
        self._table.write(bytes(_CRC.itemsize))

    def write(self, data: bytes | memoryview) -> None:
        self._file.write(data)
        self._add(data)

    def finish(self, last: Iterable[IO[bytes]] = ()) -> Checks:
        """Write the table at a multiple of 8 bytes, and behind it all of the files in `last`."""
        self.write(bytes(-self._file.size % 8))
        self._end_block()
        for data in _contents(last := list(last)):
            self._add(data)
        self._end_block()
        at = self._file.size
        if self._table.tell() > _CRC.itemsize:  # an empty file stays so
            self._table.write(bytes(self._table.tell() % 8))
            for data in _contents([self._table]):
                self._file.write((np.frombuffer(data, _CRC) ^ self._crc).astype(_CRC).data)
        checks = Checks(at, self._file.size - at, self._crc)
        for data in _contents(last):
            self._file.write(data)
        return checks

    def close(self) -> None:
        self._table.close()

    def _add(self, data: bytes | memoryview) -> None:
        if not self._has_table:
            return
        view, crc, start, crcs = memoryview(data).cast("B"), self._crc, 0, []
        for end in range(CHECKED_BYTES - self._open_bytes, len(view) + 1, CHECKED_BYTES):
            crcs.append(crc := crc32(view[start:end], crc))
            start = end
        self._table.write(struct.pack(f"<{len(crcs)}I", *crcs))
        self._crc = crc32(view[start:], crc)
        self._open_bytes = (self._open_bytes + len(view)) % CHECKED_BYTES

    def _end_block(self) -> None:
        if self._open_bytes:
            self._table.write(self._crc.to_bytes(_CRC.itemsize, "little"))
            self._open_bytes = 0


def _contents(files: Iterable[IO[bytes]]) -> Iterator[bytes]:
    for file in files:
        file.seek(0)
        while data := file.read(MIB):
            yield data
