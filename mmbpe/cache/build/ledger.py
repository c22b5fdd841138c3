"""Adds up the pieces of a build, which finish in any order, in memory that does not grow."""

import struct
from typing import BinaryIO

from mmbpe.cache.build.index import Encoded
from mmbpe.cache.segment import Run, Segment
from mmbpe.corpus.statistics import ReadStatistics
from mmbpe.runtime.integrity import checksum, json_checksum

_SLOT = struct.Struct("<32s7q")  # a run: its segment's four fields, then its four bounds


class Content:
    """A checksum of the digests of a corpus's pieces and of their order."""

    def __init__(self, settings: str) -> None:
        self._settings, self._sum = settings, 0

    def add(self, number: int, digest: str) -> None:
        self._sum += int(checksum(f"{number} {digest}".encode()), 16)

    def identity(self) -> str:
        return json_checksum([self._settings, self._sum])


class Ledger:
    """Keeps each piece's run in `file`, in a slot of its own."""

    def __init__(self, settings: str, file: BinaryIO) -> None:
        self.content, self.statistics, self.dropped_bytes = Content(settings), ReadStatistics(), 0
        self._file = file
        self._next_slot = 0

    def add(self, number: int, encoded: Encoded) -> None:
        self.content.add(number, encoded.digest)
        self.statistics.add(encoded.statistics)
        self.dropped_bytes += encoded.dropped_bytes
        if number != self._next_slot:
            self._file.seek(number * _SLOT.size)
        segment = encoded.run.segment
        self._file.write(_SLOT.pack(segment.checksum.encode(), *segment[1:], *encoded.run[1:]))
        self._next_slot = number + 1

    def runs(self) -> list[Run]:
        """The runs in the order of the corpus, with adjacent ones joined."""
        runs: list[Run] = []
        self._file.seek(0)
        while slot := self._file.read(_SLOT.size):
            name, size, tokens, documents, *bounds = _SLOT.unpack(slot)
            run = Run(Segment(name.decode(), size, tokens, documents), *bounds)
            if runs and runs[-1].stop == run.start:
                runs[-1] = runs[-1]._replace(
                    token_stop=run.token_stop, document_stop=run.document_stop
                )
            elif not run.is_empty:
                runs.append(run)
        return runs
