"""Sealing: sums the spills, and any older chunks, into new chunks and their index."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from mmbpe.kernels.word_counts import WordCounts
from mmbpe.runtime import progress
from mmbpe.runtime.budget import table_memory
from mmbpe.runtime.files import attempt_path, explained_os_errors, move, sync_file, sync_folder
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.pool.pool import Pool
from mmbpe.runtime.sizes import MIB
from mmbpe.runtime.spill import PARTITION_BITS
from mmbpe.store.chunks import Chunk, words_of_chunks, write_chunk
from mmbpe.store.layout import CHUNKS, DATABASE, STORE
from mmbpe.store.word_index import ChunkIndex, FrequentWords, write_index
from mmbpe.store.words import (
    ALL_HASHES,
    HashRange,
    WordList,
    WordSpill,
    merge_spills,
    spilled_words,
    summed,
)

_TEXT_BYTES_IN_ONE_CHUNK = 4 * MIB
_SPILL_BYTES_AT_A_TIME = MIB  # few enough that their table stays in the processor's cache
_BYTES_WORTH_A_VISIT = 2 << 10  # summing this much costs what opening a spill does
_BYTES_IN_MERGED_SPILL = 8 * MIB
_LEAST_SPILLS_TO_MERGE = 32
# A small store ranks fewer words, so that its index stays a small part of it.
_TEXT_BYTES_PER_RANKED_WORD = 16 << 10
_LEAST_RANKED, _MOST_RANKED = 500, 10_000


def seal(
    folder: Path,
    generation: int,
    spills: list[WordSpill],
    older: list[Chunk],
    word_bytes: int,
    pool: Pool,
    scratch: Path,
    show_progress: bool = False,
) -> Json:
    """Write the chunks of a generation and their index, which must stand for `word_bytes` of text.

    Returns their record. No spill or older chunk is deleted, so a stopped seal can be run again.
    """
    folder, scratch = folder.absolute(), scratch.absolute()
    sizes = {spill: spill.end - spill.start for spill in spills}
    stored = sum(sizes.values()) + sum(chunk.size for chunk in older)
    summing_bits = _bits_for(stored / _SPILL_BYTES_AT_A_TIME)
    # Distinct words grow more slowly than the text. The chunks depend on nothing but the corpus.
    ranges = ALL_HASHES.parts(_bits_for((word_bytes / _TEXT_BYTES_IN_ONE_CHUNK) ** (2 / 3)))
    ranked = min(max(word_bytes // _TEXT_BYTES_PER_RANKED_WORD, _LEAST_RANKED), _MOST_RANKED)
    # Hashes spread the frequent words evenly, so a chunk need offer little more than its share.
    share = ranked / len(ranges)
    offered = min(math.ceil(share + 6 * math.sqrt(share)), ranked)
    with progress.show_progress("Sealing", len(ranges), "chunks", enabled=show_progress):
        spills = _without_small_spills(sizes, max(1 << summing_bits, len(ranges)), pool, scratch)
        job = _SealChunk(folder, scratch, spills, older, summing_bits, offered)
        results = dict(pool.map(job, ranges, ahead=True))

    drafts = {f"{generation}-{each.prefix:03}.npy.zst": results[each] for each in ranges}
    if (found := sum(draft.word_bytes for draft, _ in drafts.values())) != word_bytes:
        how = f"its counts stand for {found:,} bytes of text, and should for {word_bytes:,}"
        raise STORE.damaged(folder, how)
    with explained_os_errors(folder):
        indexes = {name: index for name, (_, index) in drafts.items()}
        database, record = write_index(indexes, ranked, scratch)
        (folder / CHUNKS).mkdir(exist_ok=True)
        for name, (draft, _) in drafts.items():
            move(scratch / draft.name, folder / CHUNKS / name)
        sync_folder(folder / CHUNKS)
        move(database, folder / DATABASE)
        sync_folder(folder)
    chunks = [asdict(draft) | {"name": name} for name, (draft, _) in drafts.items()]
    return {"chunks": chunks, "index": record}


def _bits_for(parts: float) -> int:
    return min(math.ceil(math.log2(max(parts, 1))), PARTITION_BITS)


def _without_small_spills(
    sizes: dict[WordSpill, int], visits: int, pool: Pool, scratch: Path
) -> list[WordSpill]:
    """Each hash range visits every spill, so those too small to repay that are merged first."""
    small = {spill: size for spill, size in sizes.items() if size < visits * _BYTES_WORTH_A_VISIT}
    if visits == 1 or len(small) < _LEAST_SPILLS_TO_MERGE:
        return list(sizes)
    groups = max(math.ceil(sum(small.values()) / _BYTES_IN_MERGED_SPILL), pool.shares.workers)
    listed = list(small)
    merged = pool.map(partial(merge_spills, scratch), (listed[k::groups] for k in range(groups)))
    return [spill for spill in sizes if spill not in small] + [spill for _, spill in merged]


@dataclass(frozen=True)
class _SealChunk:
    folder: Path
    scratch: Path
    spills: list[WordSpill]
    older_chunks: list[Chunk]
    summing_bits: int
    offered: int  # how many of its most frequent words

    def __call__(self, hash_range: HashRange) -> tuple[Chunk, ChunkIndex]:
        path = attempt_path(self.scratch, ".npy.zst")
        table = WordCounts(table_memory())
        index = ChunkIndex(FrequentWords(self.offered))
        parts = hash_range.parts(self.summing_bits)
        lists = (words for part in parts for words in summed(self._words_in, part, table))
        chunk = write_chunk(path, hash_range, lists, on_page=index.add)
        with explained_os_errors(path):
            sync_file(path)
        progress.advance(1)
        return chunk, index

    def _words_in(self, wanted: HashRange) -> Iterator[WordList]:
        yield from words_of_chunks(self.folder / CHUNKS, self.older_chunks, wanted)
        yield from spilled_words(self.spills, wanted)
