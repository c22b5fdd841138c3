"""`select --dedup`: keeps the first of the documents that have equal ids, and equal loss masks.

1. Hash each document, and spill its row by that hash: [hash, number, first token, length].
2. Pair each document with the first of its hash, and spill the pair by the later one's part. A
   pair is the first one's row, with the later one's number for a key.
3. Compare the two, and drop the later one if they are equal.

Those that differ had only their hash in common, as a few among billions do. They may still equal
each other, so they go through these passes again by themselves, under another hash.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from mmbpe.cache.read.token_cache import TokenCache, runs_of
from mmbpe.cache.select.grouping import NO_ROWS, ReadRows, Rows, groups, spilled_rows, spilling
from mmbpe.cache.select.hashes import ReadTokens, blocks_of, hashes_of, in_blocks
from mmbpe.cache.select.passes import ROWS, Bools, DocumentStretch, Facts, Kept, Parts, Passes
from mmbpe.cache.select.step import SelectionStep
from mmbpe.runtime import progress
from mmbpe.runtime.arrays import Int64s
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.spill import PARTITION_BITS, PARTITIONS

_PARTITION_SHIFT = 63 - PARTITION_BITS  # a key is a hash without its last bit, so never negative


class Deduplication(SelectionStep):
    title, label, identity = "--dedup", "Hashing", "dedup"

    def __init__(self, caches: Sequence[TokenCache]) -> None:
        has_mask = any(runs_of(cache).has_mask for cache in caches)
        self._read: ReadTokens = _ids_with_mask if has_mask else _ids

    def seconds(self, documents: int, tokens: int) -> float:
        return documents * 8e-7 + tokens * 1.5e-9

    def apply(self, passes: Passes, name: str, before: Kept) -> tuple[Kept, Json]:
        kept, hashed, seed = before, f"{name}-hashed", 0
        facts = passes.run(hashed, self.label, partial(self._hash, before))
        while facts["hashed"] > 1:
            seed += 1
            paired = f"{name}-paired-{seed}"
            if not passes.run(paired, "Pairing", partial(_pair, hashed))["pairs"]:
                break
            hashed = f"{name}-compared-{seed}"
            facts = passes.run(hashed, "Comparing", partial(self._compare, kept, paired, seed))
            kept = Kept(hashed, facts["documents"], facts["tokens"])
        return kept, {}

    def _hash(self, kept: Kept, parts: Parts, name: str, part: int) -> Facts:
        with spilling(parts.path(name, part, ROWS), _partitions_of_hashes) as spill:
            for stretch in parts.stretches(part, kept):
                spill.add(self._rows(stretch, np.flatnonzero(stretch.kept), 0))
        return Counter(hashed=int(spill.counts.sum()))

    def _rows(self, stretch: DocumentStretch, documents: Int64s, seed: int) -> Rows:
        keys = (hashes_of(stretch, documents, self._read, seed) >> 1).astype(np.int64)
        starts = stretch.bounds[documents]
        lengths = stretch.bounds[documents + 1] - starts
        return np.stack(
            [keys, documents + stretch.first, starts + stretch.tokens_before, lengths], 1
        )

    def _compare(
        self, kept: Kept, paired: str, seed: int, parts: Parts, name: str, part: int
    ) -> Facts:
        low, high = parts.bounds[part : part + 2]
        read = _reader(parts, paired, range(part, part + 1))
        tables = (table for table, _ in groups(read, low, high, parts.scratch))

        def masks() -> Iterator[tuple[DocumentStretch, Bools]]:
            for stretch, pairs in _with_pairs(parts.stretches(part, kept), tables):
                documents = pairs[:, 0] - stretch.first
                is_equal = self._are_equal(parts, stretch, documents, pairs)
                stretch.kept[documents[is_equal]] = False
                spill.add(self._rows(stretch, documents[~is_equal], seed))
                yield stretch, stretch.kept

        with spilling(parts.path(name, part, ROWS), _partitions_of_hashes) as spill:
            facts = parts.write_kept(name, part, masks())
        facts["hashed"] = int(spill.counts.sum())
        return facts

    def _are_equal(
        self, parts: Parts, stretch: DocumentStretch, documents: Int64s, pairs: Rows
    ) -> Bools:
        """Whether each of these documents equals the one that it is paired with."""
        is_equal: Bools = np.diff(stretch.bounds)[documents] == pairs[:, 3]
        documents, pairs = documents[is_equal], pairs[is_equal]
        which = np.searchsorted(parts.token_bounds[:-1], pairs[:, 2], "right") - 1
        places = np.stack([which, pairs[:, 2] - np.take(parts.token_bounds, which), pairs[:, 3]])
        outcomes: list[bool] = []
        for among, data, starts, stops in blocks_of(stretch, documents, self._read):
            if data is None:
                cache, start, length = places[:, among.start].tolist()
                other = in_blocks(parts.caches[cache], start, length, self._read)
                start = int(stretch.bounds[documents[among.start]])
                own = in_blocks(stretch.cache, start, length, self._read)
                outcomes.append(all(map(bytes.__eq__, own, other)))
            else:
                others, offsets = self._gathered(parts.caches, places[:, among])
                spans = zip(starts, stops, offsets, strict=True)
                outcomes += [others.startswith(data[start:stop], at) for start, stop, at in spans]
        is_equal[np.flatnonzero(is_equal)] = outcomes
        return is_equal

    def _gathered(self, caches: Sequence[TokenCache], places: Int64s) -> tuple[bytes, list[int]]:
        """The bytes of documents given by cache, start and length, and where each begins in them.

        A repeated one, or neighbours as in a copied file, take one read.
        """
        order = np.lexsort(places[::-1])
        which, starts, lengths = places[:, order]
        stops, is_first = starts + lengths, np.ones(len(order), bool)
        is_first[1:] = (which[1:] != which[:-1]) | (starts[1:] - stops[:-1] > lengths[1:])
        firsts = np.flatnonzero(is_first)
        counts = np.maximum.reduceat(stops, firsts) - starts[firsts]
        sources = [caches[cache] for cache in which[firsts].tolist()]
        data = b"".join(map(self._read, sources, starts[firsts].tolist(), counts.tolist()))
        shifts = counts.cumsum() - counts - starts[firsts]
        offsets = np.empty_like(starts)
        offsets[order] = starts + shifts[is_first.cumsum() - 1]
        return data, (offsets * (len(data) // max(counts.sum(), 1))).tolist()


def _pair(hashed: str, parts: Parts, name: str, part: int) -> Facts:
    """This task's share is not a part of the documents, but as large a part of the hashes."""
    share = range(PARTITIONS * part // len(parts), PARTITIONS * (part + 1) // len(parts))
    low, high = share.start << _PARTITION_SHIFT, share.stop << _PARTITION_SHIFT
    ends: Int64s = np.array(parts.bounds[1:])
    with spilling(
        parts.path(name, part, ROWS), lambda keys: ends.searchsorted(keys, "right")
    ) as spill:
        for table, read in groups(_reader(parts, hashed, share), low, high, parts.scratch):
            keys = table[:, 0].copy()
            for rows in read():
                pairs = table.take(keys.searchsorted(rows[:, 0]), 0)
                pairs[:, 0] = rows[:, 1]
                spill.add(pairs[pairs[:, 0] != pairs[:, 1]])
    progress.advance(parts.size(part))
    return Counter(pairs=int(spill.counts.sum()))


def _with_pairs(
    stretches: Iterator[DocumentStretch], tables: Iterator[Rows]
) -> Iterator[tuple[DocumentStretch, Rows]]:
    """Both come in the order of the documents."""
    left = NO_ROWS
    for stretch in stretches:
        end = stretch.first + len(stretch.kept)
        while not (len(left) and left[-1, 0] >= end) and (more := next(tables, None)) is not None:
            left = np.concatenate([left, more])
        count = left[: len(stretch.kept), 0].searchsorted(end)
        yield stretch, left[:count]
        left = left[count:]


def _reader(parts: Parts, name: str, partitions: range) -> ReadRows:
    paths = [parts.path(name, part, ROWS) for part in range(len(parts))]
    return partial(spilled_rows, paths, partitions)


def _partitions_of_hashes(keys: Int64s) -> Int64s:
    return keys >> _PARTITION_SHIFT


def _ids(cache: TokenCache, start: int, count: int) -> bytes:
    return runs_of(cache).raw_ids(start, count)


def _ids_with_mask(cache: TokenCache, start: int, count: int) -> bytes:
    """Chats that learn different turns of one conversation are different examples."""
    ids = np.frombuffer(_ids(cache, start, count), cache.dtype).astype(np.uint32)
    return (ids << 1 | runs_of(cache).mask(start, start + count)).tobytes()
