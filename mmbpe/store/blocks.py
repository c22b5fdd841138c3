"""Blocks: the form in which one work unit's counts travel to the database and wait there.

A block holds words of one partition, which is the first byte of their hash.
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import zstandard

from mmbpe.kernels.word_counts import WordCounts
from mmbpe.runtime.arrays import bounds_of, view
from mmbpe.store.store_layout import STORE
from mmbpe.store.words import WordList

PARTITION_BITS = 8

_MOST_WORDS = 1 << 14
_WORD_COUNT = struct.Struct("<I")
_SPILL_HEADER = struct.Struct("<BI")  # partition, size of the block
# Blocks last only until the store is sealed, so speed counts for more than size.
_LEVEL = -5


def spill(table: WordCounts, file: BinaryIO) -> None:
    """Append the table's words to a spill file as blocks, and empty the table."""
    entries = view(table.entries(), np.int32)
    partitions = (view(table.hashes(entries), np.uint64) >> 64 - PARTITION_BITS).astype(np.uint8)
    entries = entries[np.argsort(partitions, kind="stable")]
    compressor = zstandard.ZstdCompressor(level=_LEVEL, write_checksum=True)
    first = 0
    for partition, end in enumerate(np.cumsum(np.bincount(partitions)).tolist()):
        while first < end:
            last = min(first + _MOST_WORDS, end)
            block = compressor.compress(_pack(WordList.from_table(table, entries[first:last])))
            file.write(_SPILL_HEADER.pack(partition, len(block)) + block)
            first = last
    table.clear()


def spilled_blocks(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each block of a spill file, after its partition."""
    with path.open("rb") as file:
        while header := file.read(_SPILL_HEADER.size):
            partition, size = _SPILL_HEADER.unpack(header)
            yield partition, file.read(size)


def unpack(block: bytes, decompressor: zstandard.ZstdDecompressor, database: Path) -> WordList:
    try:
        packed = decompressor.decompress(block)
    except (zstandard.ZstdError, MemoryError):
        raise STORE.damaged(database, "a block of counts fails its checksum") from None
    (words,) = _WORD_COUNT.unpack_from(packed)
    counts = np.frombuffer(packed, "<i8", words, _WORD_COUNT.size)
    lengths = np.frombuffer(packed, "<i4", words, _WORD_COUNT.size + counts.nbytes)
    data = packed[_WORD_COUNT.size + counts.nbytes + lengths.nbytes :]
    return WordList(data, bounds_of(lengths, np.int32), counts.astype(np.int64))


def _pack(words: WordList) -> bytes:
    counts, lengths = words.counts.astype("<i8"), words.lengths.astype("<i4")
    return _WORD_COUNT.pack(len(counts)) + counts.tobytes() + lengths.tobytes() + words.data
