"""Chunks: the distinct words of one hash range, as a zstd-compressed series of `.npy` arrays.

The arrays come in pages of three: the words' lengths, their counts, and their bytes. Each page
is a zstd frame, so it can be read by itself. In a version 1 store, one frame holds all pages.
"""

import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import zstandard
from numpy.lib import format as npy
from xxhash import xxh3_64_intdigest

from mmbpe.runtime.arrays import bounds_of
from mmbpe.runtime.files import explained_os_errors
from mmbpe.runtime.integrity import file_checksum
from mmbpe.store.layout import STORE
from mmbpe.store.words import NO_WORDS, HashRange, WordList

# A page holds the words that start within this many symbols: a word's bytes and one for its end.
PAGE_SYMBOLS = 1 << 17


class Frame(NamedTuple):
    """Where one page lies in its chunk."""

    offset: int
    size: int
    checksum: int


@dataclass(frozen=True)
class Chunk:
    name: str
    prefix: int
    bits: int
    size: int
    checksum: str
    pages: int
    distinct_words: int
    distinct_bytes: int
    longest_word: int
    words: int
    word_bytes: int  # of all occurrences

    @property
    def hash_range(self) -> HashRange:
        return HashRange(self.prefix, self.bits)

    @property
    def symbols(self) -> int:
        return self.distinct_bytes + self.distinct_words

    def check(self, folder: Path) -> None:
        STORE.check_file(folder / self.name, self.size, self.checksum)

    def read(self, folder: Path) -> Iterator[WordList]:
        self.check(folder)
        path = folder / self.name
        with (
            explained_os_errors(path),
            zstandard.ZstdDecompressor().stream_reader(
                path.open("rb"), read_across_frames=True
            ) as stream,
        ):
            for _ in range(self.pages):
                yield _unpack(stream)


def read_page(path: Path, frame: Frame) -> WordList:
    """One page of a chunk, checked without a look at the others."""
    with explained_os_errors(path):
        if not path.is_file():
            raise STORE.damaged(path, "the file is missing")
        with path.open("rb") as file:
            file.seek(frame.offset)
            data = file.read(frame.size)
    if xxh3_64_intdigest(data) != frame.checksum:
        raise STORE.damaged(path)
    return _unpack(io.BytesIO(zstandard.decompress(data)))


def write_chunk(
    path: Path,
    hash_range: HashRange,
    sorted_words: Iterable[WordList],
    on_page: Callable[[WordList, Frame], None] | None = None,
) -> Chunk:
    """Into a scratch file. The same words give the same bytes, however they are handed over."""
    pages = distinct_words = distinct_bytes = longest_word = words = word_bytes = 0
    compress = zstandard.ZstdCompressor(level=1, write_checksum=True).compress
    with explained_os_errors(path), path.open("wb") as file:
        for page in _pages(sorted_words):
            data = compress(_pack(page))
            if on_page:
                on_page(page, Frame(file.tell(), len(data), xxh3_64_intdigest(data)))
            file.write(data)
            lengths = page.lengths
            pages += 1
            distinct_words += len(lengths)
            distinct_bytes += len(page.data)
            longest_word = max(longest_word, int(lengths.max()))
            words += int(page.counts.sum())
            word_bytes += int((page.counts * lengths).sum())
        if not pages:
            file.write(compress(b""))  # an empty file is not valid zstd
    return Chunk(
        path.name,
        *hash_range,
        size=path.stat().st_size,
        checksum=file_checksum(path),
        pages=pages,
        distinct_words=distinct_words,
        distinct_bytes=distinct_bytes,
        longest_word=longest_word,
        words=words,
        word_bytes=word_bytes,
    )


def words_of_chunks(folder: Path, chunks: Iterable[Chunk], wanted: HashRange) -> Iterator[WordList]:
    for chunk in chunks:
        if wanted.overlaps(chunk.hash_range):
            for page in chunk.read(folder):
                yield wanted.select(page, chunk.hash_range)


def _pack(page: WordList) -> bytes:
    packed = io.BytesIO()
    for numbers in (page.lengths, page.counts):
        narrow = np.min_scalar_type(int(numbers.max())).newbyteorder("<")
        npy.write_array(packed, numbers.astype(narrow))
    npy.write_array(packed, np.frombuffer(page.data, np.uint8))
    return packed.getvalue()


def _unpack(stream: BinaryIO) -> WordList:
    lengths, counts, data = (npy.read_array(stream, allow_pickle=False) for _ in range(3))
    return WordList(data.tobytes(), bounds_of(lengths, np.int32), counts.astype(np.int64))


def _pages(lists: Iterable[WordList]) -> Iterator[WordList]:
    held = NO_WORDS
    for words in lists:
        held = held.followed_by(words)
        while len(held.data) + len(held.counts) >= PAGE_SYMBOLS:
            last = int(np.searchsorted(held.bounds + np.arange(len(held.bounds)), PAGE_SYMBOLS))
            yield held.between(0, last)
            held = held.between(last, len(held.counts))
    if held.data:
        yield held
