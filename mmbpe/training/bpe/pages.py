"""Checksummed files of words as token ids, read back through a memory map one page at a time."""

import mmap
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from mmbpe.runtime.arrays import Int32s, Int64s, view
from mmbpe.runtime.files import atomic_write, explained_os_errors
from mmbpe.runtime.integrity import Format

# Words, symbols, bytes a symbol, checksum. A file ends with a header that has no bytes a symbol.
_HEADER = struct.Struct("<QQQQ")
# The version seeds the checksums, so that pages in another layout are never taken for sound.
_PAGES = Format("mmbpe word pages", 1, "Run the same command again; the merges so far are kept.")


class Page(NamedTuple):
    """A stream of words, each followed by a `BREAK`, and a weight for each word."""

    symbols: Int32s
    weights: Int64s

    @classmethod
    def of(cls, symbols: object, weights: object) -> "Page":
        """From a kernel's vecs."""
        return cls(view(symbols, np.int32), view(weights, np.int64))


def symbol_dtype(vocab_size: int) -> np.dtype[np.int16] | np.dtype[np.int32]:
    return np.dtype(np.int16) if vocab_size <= 1 << 15 else np.dtype(np.int32)


@contextmanager
def writing_pages(path: Path, vocab_size: int) -> Iterator[Callable[[Page], None]]:
    """Pages are written with plain calls, so that a full disk is an error and not a SIGBUS."""
    dtype = symbol_dtype(vocab_size)
    with atomic_write(path, durable=False) as file:

        def append(weights: Int64s, symbols: np.ndarray, width: int) -> None:
            sizes = len(weights), len(symbols), width
            file.write(_HEADER.pack(*sizes, _checksum(file.tell(), sizes, weights, symbols)))
            file.write(weights.data)
            file.write(symbols.data)

        yield lambda page: append(page.weights, page.symbols.astype(dtype), dtype.itemsize)
        append(np.zeros(0, np.int64), np.zeros(0, dtype), 0)


def read_pages(path: Path) -> Iterator[Page]:
    with explained_os_errors(path), path.open("rb") as file:
        at, file_size, width = 0, path.stat().st_size, -1
        while width:
            file.seek(at)
            words, symbols, width, expected = _HEADER.unpack(
                file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
            )
            start = at + _HEADER.size
            end = start + 8 * words + width * symbols
            if end > file_size:
                raise _PAGES.damaged(path, "it ends too early")
            lead = at % mmap.ALLOCATIONGRANULARITY
            with (
                mmap.mmap(
                    file.fileno(), lead + end - at, access=mmap.ACCESS_READ, offset=at - lead
                ) as mapped,
                memoryview(mapped)[lead + _HEADER.size :] as body,
            ):
                if _checksum(at, (words, symbols, width), body) != expected:
                    raise _PAGES.damaged(path)
                page = _page_in(body, words, width) if words else None
            if page is not None:
                yield page
            at = end


def _page_in(body: memoryview, words: int, width: int) -> Page:
    symbols = np.frombuffer(body, f"i{width}", offset=8 * words).astype(np.int32)
    return Page(symbols, np.frombuffer(body, np.int64, words).copy())


def _checksum(position: int, sizes: tuple[int, int, int], *body: Any) -> int:
    hasher = xxhash.xxh3_64(_HEADER.pack(*sizes, position), seed=_PAGES.version)
    for part in body:
        hasher.update(part)
    return hasher.intdigest()
