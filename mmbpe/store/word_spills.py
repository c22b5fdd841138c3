"""Word counts in spill files, where they wait until the store is sealed."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import zstandard

from mmbpe.kernels.word_counts import WordCounts
from mmbpe.runtime import progress
from mmbpe.runtime.arrays import Int32s, Int64s, bounds_of, view
from mmbpe.runtime.budget import table_memory
from mmbpe.runtime.files import Sink, attempt_path, explained_os_errors
from mmbpe.runtime.spill import PARTITION_BITS, PARTITIONS, append_run, read_blocks
from mmbpe.store.store_layout import STORE
from mmbpe.store.words import ALL_HASHES, HashRange, WordList

_LEAST_WORDS_IN_BLOCK = 1 << 9
_WORD_COUNT = struct.Struct("<I")
# Spills last only until the store is sealed, so speed counts for more than size.
_LEVEL = -5


class WordSpill(NamedTuple):
    """The runs of one store's words in a spill file."""

    path: Path
    start: int
    end: int


def spill_words(table: WordCounts, file: Sink) -> None:
    """Append the table's words to a spill file as one run, and empty the table."""
    entries = view(table.entries(), np.int32)
    compress = zstandard.ZstdCompressor(level=_LEVEL).compress
    append_run(
        file,
        view(table.hashes(entries), np.uint64),
        lambda rows: compress(_pack(WordList.from_table(table, entries[rows]))),
        _LEAST_WORDS_IN_BLOCK,
    )
    table.clear()


def add_or_spill(
    table: WordCounts, file: Sink, data: bytes, bounds: Int32s, counts: Int64s | None
) -> None:
    """As `table.add`, spilling the table whenever it is full."""
    while (fitted := table.add(data, bounds, counts)) < len(bounds) - 1:
        spill_words(table, file)
        bounds, counts = bounds[fitted:], None if counts is None else counts[fitted:]


def spilled_words(spills: list[WordSpill], wanted: HashRange) -> Iterator[WordList]:
    """The words of a hash range, from every run of every spill."""
    shift = max(wanted.bits - PARTITION_BITS, 0)
    covering = HashRange(wanted.prefix >> shift, wanted.bits - shift)
    width = PARTITIONS >> covering.bits
    partitions = range(covering.prefix * width, (covering.prefix + 1) * width)
    decompress = zstandard.ZstdDecompressor().decompress
    for path, start, end in spills:
        for data, first, last in read_blocks(path, partitions, STORE, (start, end)):
            words = unpack_words(decompress(data))
            if last - first < len(words.counts):
                words = words.between(first, last)
            yield wanted.select(words, covering)


@dataclass(frozen=True)
class MergeSpills:
    """Sums a group of small spills into a new one."""

    scratch: Path

    def __call__(self, spills: list[WordSpill]) -> WordSpill:
        path = attempt_path(self.scratch, ".spill")
        table = WordCounts(table_memory())
        with explained_os_errors(path), path.open("wb") as file:
            for words in spilled_words(spills, ALL_HASHES):
                add_or_spill(table, file, *words)
            spill_words(table, file)
        progress.keep_alive()
        return WordSpill(path, 0, path.stat().st_size)


def _pack(words: WordList) -> bytes:
    counts, lengths = words.counts.astype("<i8"), words.lengths.astype("<i4")
    return _WORD_COUNT.pack(len(counts)) + counts.tobytes() + lengths.tobytes() + words.data


def unpack_words(packed: bytes) -> WordList:
    (words,) = _WORD_COUNT.unpack_from(packed)
    counts = np.frombuffer(packed, "<i8", words, _WORD_COUNT.size)
    lengths = np.frombuffer(packed, "<i4", words, _WORD_COUNT.size + counts.nbytes)
    data = packed[_WORD_COUNT.size + counts.nbytes + lengths.nbytes :]
    return WordList(data, bounds_of(lengths, np.int32), counts.astype(np.int64))
