"""sources.bin: which input each stretch of a cache's documents came from.

It is the inputs' names in UTF-8, a row of `_ROW` for each stretch, and the number of rows.
"""

import shutil
import struct
import tempfile
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from mmbpe.runtime.files import explained_os_errors

_ROW = struct.Struct("<5q")  # the fields of `Stretch`, with the name as its start and end
_COUNT = struct.Struct("<q")


class DocumentSource(NamedTuple):
    name: str  # of the input, as it was when the cache was built
    record: int | None  # from 0, bad records and those not sampled included


class Stretch(NamedTuple):
    """The documents of one piece."""

    first_document: int
    name: str
    records_before: int  # in the input, from its byte `anchor` up to the piece
    anchor: int  # above 0 only where a shard begins inside a file


@contextmanager
def writing_sources(path: Path) -> Iterator[Callable[[int, str, int, int], None]]:
    """Gives a function that takes the fields of each `Stretch` in turn."""
    with path.open("wb") as file, tempfile.TemporaryFile(dir=path.parent) as rows:
        latest, start, end = None, 0, 0

        def add(first_document: int, name: str, records_before: int, anchor: int) -> None:
            nonlocal latest, start, end
            if name != latest:
                latest, start = name, end
                end += file.write(name.encode(errors="surrogatepass"))
            rows.write(_ROW.pack(first_document, start, end, records_before, anchor))

        yield add
        rows.write(_COUNT.pack(rows.tell() // _ROW.size))
        rows.seek(0)
        shutil.copyfileobj(rows, file)


def stretch_of(path: Path, document: int) -> Stretch:
    with explained_os_errors(path), path.open("rb") as file:
        rows_end = file.seek(-_COUNT.size, 2)
        (count,) = _COUNT.unpack(file.read())

        def row(number: int) -> tuple[int, ...]:
            file.seek(rows_end - (count - number) * _ROW.size)
            return _ROW.unpack(file.read(_ROW.size))

        number = bisect_right(range(count), document, key=lambda number: row(number)[0]) - 1
        first_document, start, end, records_before, anchor = row(number)
        file.seek(start)
        name = file.read(end - start).decode(errors="surrogatepass")
    return Stretch(first_document, name, records_before, anchor)
