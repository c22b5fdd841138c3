"""sources.bin: which input each stretch of a cache's documents came from.

It is the inputs' names in UTF-8, a row of `_ROW` for each stretch, and the number of rows.
"""

import json
import os
import shutil
import struct
import sys
import tempfile
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmbpe.cache.manifest import Manifest
from mmbpe.errors import Error, warn
from mmbpe.runtime.arrays import Int64s
from mmbpe.runtime.files import explained_os_errors
from mmbpe.runtime.integrity import Json

_ROW = struct.Struct("<5q")  # the fields of `Stretch`, with the name as its start and end
_COUNT = struct.Struct("<q")
_UNLIMITED: Json = {"shard": None, "max_docs": None, "max_bytes": None, "split": "all"}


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


def stretch_of(path: Path, document: int) -> tuple[Stretch, int]:
    """With the first document past it."""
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
        stop = row(number + 1)[0] if number + 1 < count else sys.maxsize
    return Stretch(first_document, name, records_before, anchor), stop


def first_documents(path: Path) -> Int64s:
    """That of each stretch."""
    with explained_os_errors(path), path.open("rb") as file:
        rows_end = file.seek(-_COUNT.size, 2)
        (count,) = _COUNT.unpack(file.read())
        file.seek(rows_end - count * _ROW.size)
        return np.fromfile(file, "<i8", 5 * count)[::5].copy()


def records_before_shard(cache: Path, manifest: Manifest) -> int | None:
    """How many records of a file lie before a shard that begins inside it.

    The shard's job never read them, so they are counted in the file. None, with a warning, if that
    is no longer as it was.
    """
    start = (manifest.sources or {}).get("shard_start")
    if start is None:
        return 0
    if "records" in start:
        return start["records"] and int(start["records"])
    from mmbpe.corpus.corpus import Corpus
    from mmbpe.corpus.options import ReadOptions
    from mmbpe.corpus.piece import PieceReader

    options = ReadOptions(
        **manifest.reading | {"whole_records": start["whole_records"]} | _UNLIMITED
    )
    if not options.columns and manifest.is_older and len(chosen := manifest.account.columns) == 1:
        options = replace(options, presumed_column=json.loads(chosen[0]))
    try:
        if not os.path.isfile(start["location"]):  # a look-up must not start a download
            raise Error(f"There is no local file {start['location']}.")
        corpus, records = Corpus(start["location"], None, options), 0
        if [list(source.version[:2]) for source in corpus.sources] != [start["version"]]:
            raise Error(f"{start['location']} has another size or time than it had.")
        for piece in corpus.pieces(None, None):
            if piece.start == start["byte"]:
                return records
            deque(read := PieceReader([piece], None), maxlen=0)
            records += read.accounts[0].get("records", 0) + read.accounts[0].get("skipped", 0)
        raise Error(f"{start['location']} is now divided at other places.")
    except Error as error:
        warn(
            f"{cache} is a shard that begins at byte {start['byte']:,} of its first input, and its "
            f"records there have no numbers unless that file is at hand, unchanged. {error}"
        )
        return None
