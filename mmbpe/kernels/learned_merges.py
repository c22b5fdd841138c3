"""Applies freshly learned merges to many words at once, one merge after the other.

Each of these merges makes the next id, so it can only give work to later ones. That spares the
search for the best pair in each word, which `MergeList` needs for the merges of any tokenizer.
"""

from typing import Final, TypeAlias, final

from librt.vecs import vec
from mypy_extensions import i32, i64

from mmbpe.kernels.buffers import Array, assert_within, first_of, with_room
from mmbpe.kernels.pairs import BREAK, ID_BITS, ID_MASK, NO_RANK, PairRanks, pair_key

# A token's first cell holds its id. If it has more, its last holds `_INSIDE - id`, and the others
# anything below BREAK.
_INSIDE: Final = -2
_BLOCK: Final = 512  # pairs looked up at a time
_IN_BLOCK: Final = _BLOCK - 1

# The left, right and merged ids, and how many cells the left and the merged token cover.
_Merge: TypeAlias = tuple[i64, i64, i64, i64, i64]


@final
class LearnedMerges:
    """The loops have no branch that depends on the words, since such a one is often mispredicted.

    New tokens wait to have their pairs looked up together, until a merge comes that may need one.
    """

    def __init__(self, keys: Array, first_id: i64) -> None:
        """Merge k joins the pair `keys[k]` (int64) into the id `first_id + k`."""
        self.keys = vec[i64](keys)
        self.first_id = first_id
        self.ranks = PairRanks(keys)
        # How many cells a token covers, at its id less BREAK.
        spans = self.spans = vec[i32]([1] * (first_id + len(self.keys) - BREAK))
        for rank in range(len(self.keys)):
            left, right = self.keys[rank] >> ID_BITS, self.keys[rank] & ID_MASK
            spans[first_id + rank - BREAK] = spans[left - BREAK] + spans[right - BREAK]
        # For each merge, a linked list of the cells where its pair began. An entry is the cell,
        # at an even index, and then the index of the next entry. The last head is for no merge.
        self.heads = vec[i32]([0] * (len(self.keys) + 1))
        self.entries = vec[i32]()
        self.used: i64 = 0
        self.block_keys = vec[i64]([0] * _BLOCK)
        self.block_cells = vec[i32]([0] * _BLOCK)

    def merge_words(self, symbols: Array) -> vec[i32]:
        """Merge a stream of words (int32)."""
        cells, keys, heads, spans = vec[i32](symbols), self.keys, self.heads, self.spans
        self.used = 2  # entry 0 ends a list
        self._note_first_pairs(cells)
        fresh = self.ranks.found  # now the cells of the tokens that wait
        waiting: i64 = 0
        oldest_waiting = self.first_id
        for rank in range(len(keys)):
            left, right, merged = keys[rank] >> ID_BITS, keys[rank] & ID_MASK, self.first_id + rank
            if waiting == 0:
                oldest_waiting = merged
            elif max(left, right) >= oldest_waiting:
                self._note_new_pairs(cells, fresh, waiting)
                waiting, oldest_waiting = 0, merged
            if (entry := i64(heads[rank])) != 0:
                heads[rank] = 0
                merge = left, right, merged, i64(spans[left - BREAK]), i64(spans[merged - BREAK])
                if left == right:
                    waiting = _merge_runs(cells, merge, self.entries, entry, fresh, waiting)
                else:
                    waiting = _merge_pairs(cells, merge, self.entries, entry, fresh, waiting)
        return _tokens_of(cells)

    def _note_first_pairs(self, cells: vec[i32]) -> None:
        count = self.ranks.find(cells, len(self.keys))
        found, keys, starts = self.ranks.found, self.block_keys, self.block_cells
        assert len(keys) == len(starts) == _BLOCK
        for first in range(0, count, _BLOCK):
            size = min(count - first, i64(_BLOCK))
            for index in range(size):
                cell = i64(found[first + index])
                keys[index & _IN_BLOCK] = pair_key(i64(cells[cell]), i64(cells[cell + 1]))
                starts[index & _IN_BLOCK] = i32(cell)
            self._note_block(size)

    def _note_new_pairs(self, cells: vec[i32], fresh: vec[i32], count: i64) -> None:
        spans, keys, starts = self.spans, self.block_keys, self.block_cells
        assert len(keys) == len(starts) == _BLOCK
        for first in range(0, count, _BLOCK >> 1):
            size = min(count - first, i64(_BLOCK >> 1))
            for index in range(size):
                cell = i64(fresh[first + index])
                token, before = i64(cells[cell]), _token_before(cells, cell)
                after = i64(cells[cell + i64(spans[token - BREAK])])
                keys[2 * index & _IN_BLOCK] = pair_key(before, token)
                keys[2 * index + 1 & _IN_BLOCK] = pair_key(token, after)
                starts[2 * index & _IN_BLOCK] = i32(cell) - spans[before - BREAK]
                starts[2 * index + 1 & _IN_BLOCK] = i32(cell)
            self._note_block(2 * size)

    def _note_block(self, size: i64) -> None:
        """Enter each of the block's pairs in the list of its merge."""
        if self.used + 2 * size > len(self.entries):
            self.entries = with_room(self.entries, self.used + 2 * size)
        ranks, starts, heads, entries = self.block_keys, self.block_cells, self.heads, self.entries
        assert len(ranks) == len(starts) == _BLOCK
        self.ranks.rank_all(ranks, size)
        used, no_merge = self.used, len(heads) - 1
        for index in range(size):
            rank = ranks[index & _IN_BLOCK]
            is_merge = i64(rank != NO_RANK)
            rank = no_merge + (rank - no_merge & -is_merge)
            assert_within(rank, len(heads))
            entries[used], entries[used + 1] = starts[index & _IN_BLOCK], heads[rank]
            heads[rank] = i32(used)
            used += 2 * is_merge
        self.used = used


def _merge_pairs(
    cells: vec[i32], merge: _Merge, entries: vec[i32], entry: i64, fresh: vec[i32], waiting: i64
) -> i64:
    """Merge at each listed cell where the pair still stands, and add that cell to the `waiting`."""
    left, right, merged, left_span, span = merge
    while entry != 0:
        cell, entry = i64(entries[entry]), i64(entries[entry + 1])
        first, second = i64(cells[cell]), i64(cells[cell + left_span])
        stands = -i64(first ^ left | second ^ right == 0)  # all ones or none
        cells[cell] = i32(first ^ (first ^ merged) & stands)
        cells[cell + left_span] = i32(second ^ (second ^ _INSIDE) & stands)
        last = i64(cells[cell + span - 1])
        cells[cell + span - 1] = i32(last ^ (last ^ _INSIDE - merged) & stands)
        fresh[waiting] = i32(cell)
        waiting -= stands
    return waiting


def _merge_runs(
    cells: vec[i32], merge: _Merge, entries: vec[i32], entry: i64, fresh: vec[i32], waiting: i64
) -> i64:
    """As `_merge_pairs`, for a token with itself. A run of it merges from its left end."""
    token, _right, merged, token_span, span = merge
    while entry != 0:
        cell, entry = i64(entries[entry]), i64(entries[entry + 1])
        if i64(cells[cell]) == token and i64(cells[cell + token_span]) == token:
            while _token_before(cells, cell) == token:
                cell -= token_span
        while i64(cells[cell]) == token and i64(cells[cell + token_span]) == token:
            cells[cell] = i32(merged)
            cells[cell + token_span] = _INSIDE
            cells[cell + span - 1] = i32(_INSIDE - merged)
            fresh[waiting] = i32(cell)
            waiting += 1
            cell += span
    return waiting


def _token_before(cells: vec[i32], cell: i64) -> i64:
    """Before the first cell, the index wraps round to the last BREAK."""
    held = i64(cells[cell - 1])
    is_inside = held - BREAK >> 63  # all ones or none
    return (held ^ is_inside) + is_inside


def _tokens_of(cells: vec[i32]) -> vec[i32]:
    size: i64 = 0
    for cell in range(len(cells)):
        assert_within(size, len(cells))
        held = cells[size] = cells[cell]
        size += i64(held >= BREAK)
    return first_of(cells, size)
