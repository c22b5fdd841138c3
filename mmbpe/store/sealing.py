"""Sealing: sums the blocks in the database, and any older chunks, into new chunks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import zstandard

from mmbpe.kernels.word_counts import WordCounts
from mmbpe.runtime import progress
from mmbpe.runtime.budget import table_memory
from mmbpe.runtime.database import Database
from mmbpe.runtime.files import attempt_path
from mmbpe.runtime.pool.pool import Pool
from mmbpe.runtime.sizes import MIB
from mmbpe.store import records
from mmbpe.store.blocks import PARTITION_BITS, unpack
from mmbpe.store.chunks import Chunk, words_of_chunks, write_chunk
from mmbpe.store.ledger import Ledger
from mmbpe.store.store_layout import CHUNKS, DATABASE, STORE
from mmbpe.store.words import ALL_HASHES, HashRange, WordList, summed

_TEXT_BYTES_IN_ONE_CHUNK = 4 * MIB
_SPILL_BYTES_AT_A_TIME = MIB  # few enough that their table stays in the processor's cache


def seal(ledger: Ledger, pool: Pool, scratch: Path, *, show_progress: bool) -> None:
    folder = ledger.path.parent
    (folder / CHUNKS).mkdir(exist_ok=True)
    units = {unit["number"]: unit["spill_bytes"] for unit in ledger.units()}
    stored = sum(units.values()) + sum(chunk.size for chunk in ledger.chunks)
    job = _SealChunk(
        folder,
        scratch,
        frozenset(units),
        ledger.chunks,
        summing_bits=_bits_for(stored / _SPILL_BYTES_AT_A_TIME),
    )
    # Distinct words grow more slowly than the text. The chunks depend on nothing but the corpus.
    ranges = ALL_HASHES.parts(_bits_for((ledger.text_bytes / _TEXT_BYTES_IN_ONE_CHUNK) ** (2 / 3)))
    ledger.close()  # a process may open the database only once, and the driver may be the worker
    try:
        with progress.show_progress("Sealing", len(ranges), "chunks", enabled=show_progress):
            drafts = [chunk for _, chunk in pool.map(job, ranges)]
    finally:
        ledger.reopen()
    chunks = []
    for draft in sorted(drafts, key=lambda chunk: chunk.prefix):
        chunks.append(replace(draft, name=f"{ledger.generation + 1}-{draft.prefix:03}.npy.zst"))
        (scratch / draft.name).replace(folder / CHUNKS / chunks[-1].name)
    ledger.seal(chunks, scratch)


def _bits_for(parts: float) -> int:
    return min(math.ceil(math.log2(max(parts, 1))), PARTITION_BITS)


@dataclass(frozen=True)
class _SealChunk:
    folder: Path
    scratch: Path
    units: frozenset[int]
    older_chunks: list[Chunk]
    summing_bits: int

    def __call__(self, hash_range: HashRange) -> Chunk:
        path = attempt_path(self.scratch, ".npy.zst")
        table = WordCounts(table_memory())
        with Database(self.folder / DATABASE, STORE) as database:
            words_in = partial(self._words_in, database)
            parts = hash_range.parts(self.summing_bits)
            lists = (words for part in parts for words in summed(words_in, part, table))
            chunk = write_chunk(path, hash_range, lists)
        progress.advance(1)
        return chunk

    def _words_in(self, database: Database, wanted: HashRange) -> Iterator[WordList]:
        yield from words_of_chunks(self.folder / CHUNKS, self.older_chunks, wanted)
        decompressor = zstandard.ZstdDecompressor()
        for partition in wanted.covered_by(PARTITION_BITS):
            for key, block in database.items(records.block_key(partition.prefix)):
                if records.unit_of_block(key) in self.units:
                    yield wanted.select(unpack(block, decompressor, database.path), partition)
