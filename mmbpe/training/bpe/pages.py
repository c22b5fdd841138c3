"""Scratch files of words as token ids, read back through a memory map one page at a time."""

import mmap
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmbpe.runtime.arrays import Int32s, Int64s, view
from mmbpe.runtime.files import atomic_write, explained_os_errors

_HEADER = struct.Struct("<QQQ")  # words, symbols, bytes a symbol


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

        def write(page: Page) -> None:
            file.write(_HEADER.pack(len(page.weights), len(page.symbols), dtype.itemsize))
            file.write(page.weights.data)
            file.write(page.symbols.astype(dtype).data)

        yield write


def read_pages(path: Path) -> Iterator[Page]:
    with explained_os_errors(path), path.open("rb") as file:
        while header := file.read(_HEADER.size):
            words, symbols, width = _HEADER.unpack(header)
            start, size = file.tell(), 8 * words + width * symbols
            file.seek(start + size)
            if words:
                lead = start % mmap.ALLOCATIONGRANULARITY
                with mmap.mmap(
                    file.fileno(), lead + size, access=mmap.ACCESS_READ, offset=start - lead
                ) as mapped:
                    page = Page(
                        np.frombuffer(mapped, f"i{width}", symbols, lead + 8 * words).astype(
                            np.int32
                        ),
                        np.frombuffer(mapped, np.int64, words, lead).copy(),
                    )
                yield page
