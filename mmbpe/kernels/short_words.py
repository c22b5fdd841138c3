"""Merges many short words side by side, to the same tokens as `MergeList`.

Each merge of a word waits for the lookups of the one before, which miss the processor's cache.
So the words take turns, one merge each, and their waits overlap.
"""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i32, i64

from mmbpe.kernels.buffers import assert_within
from mmbpe.kernels.merge_list import MergeList
from mmbpe.kernels.pairs import BREAK, NO_RANK, pair_key

MOST_WORDS: Final = 64
MOST_SYMBOLS: Final = 30

# A word has a row of cells: a BREAK, its symbols, a BREAK.
_ROW_BITS: Final = 5
_ROW: Final = 1 << _ROW_BITS
_CELLS: Final = MOST_WORDS * _ROW
_IN_CELLS: Final = _CELLS - 1
_ROW_STARTS: Final = _CELLS - _ROW
# A bid for a word's next merge is `rank << _ROW_BITS | place in the row`, so the lowest wins.
_NO_BID: Final = NO_RANK << _ROW_BITS


@final
class ShortWords:
    def __init__(self, merges: MergeList) -> None:
        self.merges = merges
        # For the token that starts in a cell: its id, its bid, and where its neighbours start.
        self.tokens = vec[i32]([BREAK] * _CELLS)
        self.bids = vec[i32]([_NO_BID] * _CELLS)  # a finished word leaves none behind
        self.following = vec[i32]([0] * _CELLS)
        self.preceding = vec[i32]([0] * _CELLS)
        self.unfinished = vec[i32]([0] * MOST_WORDS)  # for each such word, a cell in its row
        # The pairs whose ranks are wanted, and the cells where they start.
        self.pairs = vec[i64]([0] * _CELLS)
        self.pair_cells = vec[i32]([0] * _CELLS)
        self.pair_count: i64 = 0

    def put(self, word: i64, symbols: vec[i32], length: i64) -> None:
        tokens, pairs, pair_cells = self.tokens, self.pairs, self.pair_cells
        following, preceding = self.following, self.preceding
        assert len(tokens) == len(following) == len(preceding) == _CELLS
        assert len(pairs) == len(pair_cells) == _CELLS
        row = word * _ROW
        left, count = i64(symbols[0]), self.pair_count
        for place in range(1, length):
            assert_within(place, len(symbols))
            right, cell = i64(symbols[place]), row + place & _IN_CELLS
            tokens[cell], following[cell], preceding[cell] = i32(left), i32(cell + 1), i32(cell - 1)
            pairs[count & _IN_CELLS] = pair_key(left, right)
            pair_cells[count & _IN_CELLS] = i32(cell)
            count += 1
            left = right
        self.pair_count = count
        cell = row + length
        tokens[cell], following[cell], preceding[cell] = i32(left), i32(cell + 1), i32(cell - 1)
        tokens[cell + 1] = BREAK
        self.unfinished[word] = i32(row)

    def merge(self, words: i64) -> None:
        """Merge the words that were put at the numbers below `words`. None may be empty."""
        self._make_bids()
        while (words := self._choose_merges(words)) > 0:
            self._merge_chosen(words)
            self._make_bids()

    def write_tokens(self, word: i64, out: vec[i32]) -> i64:
        """Returns how many there are."""
        tokens, following = self.tokens, self.following
        assert len(tokens) == len(following) == _CELLS
        cell = word * _ROW + 1
        size: i64 = 0
        while (token := tokens[cell & _IN_CELLS]) != BREAK:
            out[size] = token
            size += 1
            cell = i64(following[cell & _IN_CELLS])
        return size

    def _make_bids(self) -> None:
        bids, ranks, pair_cells = self.bids, self.pairs, self.pair_cells
        assert len(bids) == len(ranks) == len(pair_cells) == _CELLS
        self.merges.ranks.rank_all(ranks, self.pair_count)
        for pair in range(self.pair_count & _IN_CELLS):
            cell = i64(pair_cells[pair]) & _IN_CELLS
            bids[cell] = i32(ranks[pair] << _ROW_BITS & _NO_BID | cell & _ROW - 1)
        self.pair_count = 0

    def _choose_merges(self, words: i64) -> i64:
        """Point `unfinished` at each word's best bid, and drop the words that have none."""
        bids, unfinished = self.bids, self.unfinished
        assert len(bids) == _CELLS
        assert len(unfinished) == MOST_WORDS
        assert words <= MOST_WORDS
        kept: i64 = 0
        for word in range(words):
            row = i64(unfinished[word]) & _ROW_STARTS
            best: i32 = _NO_BID
            for place in range(i64(_ROW)):
                best = min(best, bids[row + place])
            unfinished[kept & MOST_WORDS - 1] = i32(row) | best & _ROW - 1
            kept += i64(best < _NO_BID)
        return kept

    def _merge_chosen(self, words: i64) -> None:
        tokens, bids, following, preceding = self.tokens, self.bids, self.following, self.preceding
        merged_ids, first_id = self.merges.merged_ids, self.merges.first_id
        unfinished = self.unfinished
        pairs, pair_cells = self.pairs, self.pair_cells
        assert len(tokens) == len(bids) == len(following) == len(preceding) == _CELLS
        assert len(pairs) == len(pair_cells) == _CELLS
        assert len(unfinished) == MOST_WORDS
        assert words <= MOST_WORDS
        for word in range(words):
            cell = i64(unfinished[word]) & _IN_CELLS
            rank = i64(bids[cell]) >> _ROW_BITS
            tokens[cell] = i32(first_id + rank) if first_id >= 0 else merged_ids[rank]
        for word in range(words):
            cell = i64(unfinished[word]) & _IN_CELLS
            before = i64(preceding[cell]) & _IN_CELLS
            absorbed = i64(following[cell]) & _IN_CELLS
            after = i64(following[absorbed]) & _IN_CELLS
            following[cell], preceding[after] = i32(after), i32(cell)
            bids[absorbed] = _NO_BID
            left, merged, right = i64(tokens[before]), i64(tokens[cell]), i64(tokens[after])
            pairs[2 * word], pair_cells[2 * word] = pair_key(left, merged), i32(before)
            pairs[2 * word + 1], pair_cells[2 * word + 1] = pair_key(merged, right), i32(cell)
        self.pair_count = 2 * words
