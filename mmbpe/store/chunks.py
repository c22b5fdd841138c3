"""Chunks: the distinct words of one hash range, as a zstd-compressed series of `.npy` arrays.

The arrays come in pages of three: the words' lengths, their counts, and their bytes.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import zstandard
from numpy.lib import format as npy

from mmbpe.runtime.arrays import bounds_of
from mmbpe.runtime.files import atomic_write, explained_os_errors
from mmbpe.runtime.integrity import file_checksum
from mmbpe.store.store_layout import STORE
from mmbpe.store.words import NO_WORDS, HashRange, WordList

# A page holds the words that start within this many symbols: a word's bytes and one for its end.
PAGE_SYMBOLS = 1 << 17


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
            zstandard.ZstdDecompressor().stream_reader(path.open("rb")) as stream,
        ):
            for _ in range(self.pages):
                lengths, counts, data = (
                    npy.read_array(stream, allow_pickle=False) for _ in range(3)
                )
                yield WordList(
                    data.tobytes(), bounds_of(lengths, np.int32), counts.astype(np.int64)
                )


def write_chunk(path: Path, hash_range: HashRange, sorted_words: Iterable[WordList]) -> Chunk:
    """The same words give the same file, however they are handed over."""
    pages = distinct_words = distinct_bytes = longest_word = words = word_bytes = 0
    compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
    with atomic_write(path) as file, compressor.stream_writer(file, closefd=False) as stream:
        for page in _pages(sorted_words):
            lengths = page.lengths
            for numbers in (lengths, page.counts):
                narrow = np.min_scalar_type(int(numbers.max())).newbyteorder("<")
                npy.write_array(stream, numbers.astype(narrow))
            npy.write_array(stream, np.frombuffer(page.data, np.uint8))
            pages += 1
            distinct_words += len(lengths)
            distinct_bytes += len(page.data)
            longest_word = max(longest_word, int(lengths.max()))
            words += int(page.counts.sum())
            word_bytes += int((page.counts * lengths).sum())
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
