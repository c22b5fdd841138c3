"""Applies freshly learned merges to many words at once, one merge after the other.

Each of these merges makes the next id, so it can only give work to later ones. That spares the
search for the best pair in each word, which `MergeList` needs for the merges of any tokenizer.
"""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i32, i64

from mmbpe.kernels.buffers import Array, first_of, with_room
from mmbpe.kernels.pairs import BREAK, ID_BITS, ID_MASK, NO_RANK, PairRanks

# A token's first cell holds its id. If it has more, its last holds `_INSIDE - id`, and the others
# anything below BREAK.
_INSIDE: Final = -2


@final
class LearnedMerges:
    def __init__(self, keys: Array, first_id: i64) -> None:
        """Merge k joins the pair `keys[k]` (int64) into the id `first_id + k`."""
        self.keys = vec[i64](keys)
        self.first_id = first_id
        self.ranks = PairRanks(keys)
        self.spans = vec[i32]([1] * (first_id + len(self.keys)))  # by id, how many cells it covers
        for rank in range(len(self.keys)):
            left, right = self.keys[rank] >> ID_BITS, self.keys[rank] & ID_MASK
            self.spans[first_id + rank] = self.spans[left] + self.spans[right]
        # For each merge, a linked list of the cells where its pair began. An entry is the cell,
        # at an even index, and then the index of the next entry.
        self.heads = vec[i32]([0] * len(self.keys))
        self.entries = vec[i32]()
        self.used: i64 = 0

    def merge_words(self, symbols: Array, weights: Array) -> tuple[vec[i32], vec[i64]]:
        """Merge a stream of words (int32) with their weights (int64). One-token words go."""
        cells = vec[i32](symbols)
        self.used = 2  # entry 0 ends a list
        for index in range(self.ranks.find(cells, len(self.keys))):
            cell = i64(self.ranks.found[index])
            self._note_pair(cell, i64(cells[cell]), i64(cells[cell + 1]))
        for rank in range(len(self.keys)):
            if self.heads[rank] != 0:
                self._merge_everywhere(cells, rank)
        return _tokens_of(cells, vec[i64](weights))

    def _note_pair(self, cell: i64, left: i64, right: i64) -> None:
        rank = self.ranks.rank(left, right)
        if rank != NO_RANK:
            entry = self.used
            if entry + 2 > len(self.entries):
                self.entries = with_room(self.entries, entry + 2)
            self.entries[entry] = i32(cell)
            self.entries[entry + 1] = self.heads[rank]
            self.heads[rank] = i32(entry)
            self.used = entry + 2

    def _merge_everywhere(self, cells: vec[i32], rank: i64) -> None:
        left, right = self.keys[rank] >> ID_BITS, self.keys[rank] & ID_MASK
        merged = self.first_id + rank
        left_span, span = i64(self.spans[left]), i64(self.spans[merged])
        entry = i64(self.heads[rank])
        self.heads[rank] = 0
        while entry != 0:
            cell = i64(self.entries[entry])
            entry = i64(self.entries[entry + 1])
            if left == right and i64(cells[cell]) == left and i64(cells[cell + left_span]) == left:
                while _token_before(cells, cell) == left:  # a run merges from its left end
                    cell -= left_span
            while i64(cells[cell]) == left and i64(cells[cell + left_span]) == right:
                cells[cell] = i32(merged)
                cells[cell + left_span] = _INSIDE
                cells[cell + span - 1] = i32(_INSIDE - merged)
                before = _token_before(cells, cell)
                self._note_pair(cell - i64(self.spans[before]), before, merged)
                self._note_pair(cell, merged, i64(cells[cell + span]))
                cell += span


def _token_before(cells: vec[i32], cell: i64) -> i64:
    """Before the first cell, the index wraps round to the last BREAK."""
    held = i64(cells[cell - 1])
    return max(held, _INSIDE - held)


def _tokens_of(cells: vec[i32], weights: vec[i64]) -> tuple[vec[i32], vec[i64]]:
    size: i64 = 0
    kept: i64 = 0
    cell: i64 = 0
    for word in range(len(weights)):
        start = size
        held: i32 = 0
        while held != BREAK:
            held = cells[cell]
            cells[size] = held
            size += i64(held >= BREAK)
            cell += 1
        has_pair = i64(size - start > 2)
        weights[kept] = weights[word]
        kept += has_pair
        size = start + (size - start) * has_pair
    return first_of(cells, size), weights[:kept]
