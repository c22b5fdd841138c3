"""Keeps what a loader finds in a pass over a whole cache, so that one process makes that pass.

The pass goes window by window. Each gives a few numbers, which are held in memory, and perhaps
some bytes of detail, which are read when they are needed. A file is a header, a row for each window
of its numbers and the checksum of its detail, and the details. The header says how many rows are
done, so a count that was killed goes on from there.
"""

import io
import logging
import os
import shutil
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeAlias

import numpy as np
import xxhash

from mmbpe.cache import layout
from mmbpe.cache.read.stored_file import StoredFile
from mmbpe.cache.read.token_cache import TokenCache, manifest_of, runs_of
from mmbpe.cache.segment import OFFSET
from mmbpe.corpus.sources.remote.addresses import is_remote
from mmbpe.errors import Error, printable
from mmbpe.runtime.arrays import Int64s
from mmbpe.runtime.files import locked, make_folder, sync_file
from mmbpe.runtime.integrity import Hasher, Json, json_checksum
from mmbpe.runtime.progress import advance, show_progress

_VERSION = 1  # of the layout; it is a part of the name
_HEADER = struct.Struct("<16s3q")  # the checksum; the windows, a row's values, the rows done
_LEAST_DOCUMENTS = 1 << 15  # fewer are counted in milliseconds
_MASK_TOKENS_FOR_A_DOCUMENT = 256  # which take as long
_SECONDS_BETWEEN_SAVES = 1.0

log = logging.getLogger(__name__)


class CountingPass(NamedTuple):
    what: str  # for people, such as "the packed rows"
    settings: Json  # all that decides the result, besides the cache
    documents: int  # whose lengths it reads
    mask_tokens: int  # whose mask it reads
    windows: int
    numbers: int  # for each window
    detail_bytes: int  # for each window


# Gives the numbers and the detail of each window from this one on.
CountFrom: TypeAlias = Callable[[int], Iterator[tuple[tuple[int, ...], bytes]]]


class RowCounts:
    """A cache's stored counts. It finds them, waits for them or makes them."""

    def __init__(self, cache: TokenCache, work: CountingPass, count: CountFrom) -> None:
        self._work, self._label = work, f"{work.what} of {printable(str(cache.path))}"
        manifest, runs = manifest_of(cache), runs_of(cache)
        content = [manifest.identity, runs.tokens, runs.documents, runs.has_mask]
        key = json_checksum([_VERSION, content, work.windows, work.detail_bytes, work.settings])
        self._name = f"{manifest.identity[:24]}-{key[:24]}{layout.COUNTS_SUFFIX}"
        self._details_at = _HEADER.size + work.windows * (work.numbers + 1) * OFFSET.itemsize
        self._details: Path | bytes = b""
        cost = work.documents + work.mask_tokens // _MASK_TOKENS_FOR_A_DOCUMENT
        self._is_long = cost >= _LEAST_DOCUMENTS
        is_exported = self._is_long and is_remote(cache.path)
        self._exported = cache.path / self._name if is_exported else None
        rows = self._stored(cache, count) if self._is_long else None
        if rows is None:
            rows = self._completed(memory := io.BytesIO(), count)
            self._details = memory.getvalue() if work.detail_bytes else b""
        self.numbers, self._checksums = rows[:, :-1], rows[:, -1]

    def detail(self, window: int, count: CountFrom) -> bytes:
        """One that is damaged or deleted is counted again, and put back for the other ranks."""
        size, details = self._work.detail_bytes, self._details
        position = self._details_at + window * size
        if isinstance(details, bytes):
            return details[position : position + size]
        with suppress(Error):
            data = StoredFile(details).read(position, size)
            if _checksum_of(data) == self._checksums[window]:
                return data
        _, data = next(count(window))
        with suppress(OSError), _for_update(details) as file:
            file.seek(position)
            file.write(data)
        return data

    def _stored(self, cache: TokenCache, count: CountFrom) -> Int64s | None:
        paths = [folder / self._name for folder in folders_of_counts(cache)]
        for path in paths:
            with suppress(OSError):
                if (rows := _whole_rows(path)) is not None:
                    with suppress(OSError):
                        os.utime(path)  # its last use, for `cache prune`
                    self._details = path
                    return rows
        for path in paths:
            with suppress(OSError), ExitStack() as stack:
                try:
                    if path is paths[-1]:
                        make_folder(path.parent)
                    if not os.access(path.parent, os.W_OK):
                        continue
                    rival = f"another process that counts {self._label}"
                    lock = path.with_name(path.name + ".lock")
                    stack.enter_context(locked(lock, rival, keep_file=False))
                except Error:
                    continue
                if (rows := _whole_rows(path)) is None:
                    with _for_update(path) as file:
                        rows = self._completed(file, count)
                    sync_file(path)
                self._details = path
                return rows
        log.warning(
            "Cannot store the count of %s in %s, so each start counts them. Set MMBPE_HOME to a "
            "folder that is writable and has room.",
            self._label,
            " or ".join(printable(str(path.parent)) for path in paths),
        )
        return None

    def _completed(self, file: BinaryIO, count: CountFrom) -> Int64s:
        """Count the windows that `file` lacks into it."""
        if self._exported:
            _download(self._exported, file)
        work, (known, _) = self._work, _sound_rows(file, self._name)
        rows, saved = np.empty((work.windows, work.numbers + 1), OFFSET), len(known)
        rows[:saved] = known.reshape(saved, work.numbers + 1)
        hasher, due = Hasher(self._name.encode() + rows[:saved].tobytes()), 0.0
        details: list[bytes] = []
        label, left = f"Counting {self._label}", work.windows - saved
        with show_progress(label, left, "windows", enabled=self._is_long):
            for done, (numbers, detail) in enumerate(count(saved), saved + 1):
                rows[done - 1] = *numbers, _checksum_of(detail)
                details.append(detail)
                advance(1)
                if done == work.windows or time.monotonic() >= due:
                    hasher.update(data := rows[saved:done].tobytes())
                    for position, part in (
                        (self._details_at + saved * work.detail_bytes, b"".join(details)),
                        (_HEADER.size + saved * rows.strides[0], data),
                        (0, _header(hasher, *rows.shape, done)),
                    ):
                        file.seek(position)
                        file.write(part)
                    file.flush()
                    saved, details, due = done, [], time.monotonic() + _SECONDS_BETWEEN_SAVES
        return rows


def folders_of_counts(cache: TokenCache) -> list[Path]:
    own = [] if is_remote(cache.path) else [cache.path]
    return [*own, layout.counts_folder(layout.cache_folder(None))]


def copy_counts(cache: TokenCache, target: Path) -> list[str]:
    """For an export: copy those that are finished into a folder, and give their names."""
    pattern = f"{manifest_of(cache).identity[:24]}-*{layout.COUNTS_SUFFIX}"
    names = []
    for path in (path for folder in folders_of_counts(cache) for path in folder.glob(pattern)):
        if path.name not in names and os.access(path, os.R_OK) and _whole_rows(path) is not None:
            shutil.copyfile(path, target / path.name)
            names.append(path.name)
    return sorted(names)


def _download(exported: Path, file: BinaryIO) -> None:
    """Rows would each wait for their detail, so a machine keeps a copy. Its header comes last."""
    # Some services deny access to a file that is missing.
    with suppress(Error), exported.open("rb", buffering=0) as stream:
        header = b"".join([stream.read(1) for _ in range(_HEADER.size)])  # reads may be short
        file.seek(0)
        file.write(bytes(len(header)))
        shutil.copyfileobj(stream, file)
        file.seek(0)
        file.write(header)
        file.flush()


def _whole_rows(path: Path) -> Int64s | None:
    with suppress(FileNotFoundError), path.open("rb") as file:
        rows, windows = _sound_rows(file, path.name)
        if 0 < len(rows) == windows:
            return rows
    return None


def _sound_rows(file: BinaryIO, name: str) -> tuple[Int64s, int]:
    """Those that are done, or none if the file is damaged; and how many there are to be."""
    size = file.seek(0, os.SEEK_END) - _HEADER.size
    if size > 0:
        file.seek(0)
        _, windows, width, done = _HEADER.unpack(header := file.read(_HEADER.size))
        if min(width, done) > 0 and done <= windows and done * width * OFFSET.itemsize <= size:
            hasher = Hasher(name.encode())
            hasher.update(data := file.read(done * width * OFFSET.itemsize))
            if _header(hasher, windows, width, done) == header:
                return np.frombuffer(data, OFFSET).reshape(done, width), windows
    return np.empty((0, 1), OFFSET), 0


def _header(rows: Hasher, *sizes: int) -> bytes:
    return _HEADER.pack(Hasher(_HEADER.pack(rows.digest(), *sizes)).digest(), *sizes)


def _for_update(path: Path) -> BinaryIO:
    """Makes the file if need be, and empties none."""
    return open(path, "r+b", opener=lambda name, flags: os.open(name, flags | os.O_CREAT, 0o666))


def _checksum_of(detail: bytes) -> int:
    return xxhash.xxh3_64_intdigest(detail) >> 1
