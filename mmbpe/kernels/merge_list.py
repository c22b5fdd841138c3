"""Applies a list of merges to words: the earliest merge first, and the leftmost place first."""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i32, i64

from mmbpe.kernels.buffers import Array, first_of
from mmbpe.kernels.pairs import BREAK, NO_RANK, PairRanks, pair_key

_WINDOW: Final = 1024
# A bid for the next merge is `rank << 32 | position`, so the lowest bid wins.
_POSITION_MASK: Final = (1 << 32) - 1
_NO_BID: Final = NO_RANK << 32


def ranks_of(merges: Array, layout: Array = None) -> PairRanks:
    """The table of a `MergeList`, which never changes it. So many may share one."""
    triples = vec[i32](merges)
    keys = vec[i64]([0] * (len(triples) // 3))
    for rank in range(len(keys)):
        keys[rank] = pair_key(i64(triples[3 * rank]), i64(triples[3 * rank + 1]))
    return PairRanks(keys, layout)


@final
class MergeList:
    def __init__(self, merges: Array, ranks: PairRanks | None = None) -> None:
        """`merges` is int32: the left, right and merged id of each merge, in order of priority."""
        triples = vec[i32](merges)
        count = len(triples) // 3
        self.merged_ids = vec[i32]([0] * count)
        for rank in range(count):
            self.merged_ids[rank] = triples[3 * rank + 2]
        self.ranks = ranks_of(merges) if ranks is None else ranks
        # Where each merge makes the next id, as is usual, the first of them. Else -1.
        self.first_id = i64(triples[2]) if count > 0 else i64(-1)
        for rank in range(count):
            if i64(self.merged_ids[rank]) != self.first_id + rank:
                self.first_id = -1
                break
        # The window being merged is a linked list: for the token that starts at a position,
        # its id and where its neighbours start. Position 0 and the last hold a BREAK.
        self.tokens = vec[i32]()
        self.following = vec[i32]()
        self.preceding = vec[i32]()
        # A tournament over the bids: node n holds the lower of nodes 2n and 2n + 1.
        self.bids = vec[i64]()

    def merge_word(self, symbols: vec[i32], start: i64, end: i64, out: vec[i32], size: i64) -> i64:
        """Write the tokens of `symbols[start:end]` at `out[size:]`, and return the new size."""
        window: i64 = _WINDOW
        while True:
            written = self._merge_in_windows(symbols, start, end, window, out, size)
            if written >= 0:
                return written
            window *= 4

    def merge_words(self, symbols: Array, weights: Array) -> tuple[vec[i32], vec[i64]]:
        """Merge a stream of words (int32) with their weights (int64). One-token words go."""
        stream = vec[i32](symbols)
        kept_weights = vec[i64](weights)
        out = vec[i32]([0] * len(stream))
        size: i64 = 0
        kept: i64 = 0
        start: i64 = 0
        for word in range(len(kept_weights)):
            end = start
            while stream[end] != BREAK:
                end += 1
            written = self.merge_word(stream, start, end, out, size)
            out[written] = BREAK
            kept_weights[kept] = kept_weights[word]
            has_pair = i64(written - size > 1)
            kept += has_pair
            size += (written + 1 - size) * has_pair
            start = end + 1
        return first_of(out, size), kept_weights[:kept]

    def _merge_in_windows(
        self, symbols: vec[i32], start: i64, end: i64, window: i64, out: vec[i32], size: i64
    ) -> i64:
        """Merge a long word in flat memory, or return -1 if `window` is too narrow for it.

        Tokens are a word's encoding exactly when every two neighbours, alone, encode to
        themselves. So two windows' tokens may be joined at a token that both of them produce.
        """
        shared_token: i32 = BREAK
        shared_length: i64 = 0
        while start < end:
            length = min(end - start, window)
            self._merge_window(symbols, start, length)
            tokens, following = self.tokens, self.following
            if shared_length > 0 and (
                tokens[1] != shared_token or i64(following[1]) - 1 != shared_length
            ):
                return -1
            settled = length if start + length == end else length - (length >> 2)
            position: i64 = 1
            while i64(following[position]) <= settled + 1:
                out[size] = tokens[position]
                size += 1
                position = i64(following[position])
            if position == 1:
                return -1
            shared_token = tokens[position]
            shared_length = i64(following[position]) - position
            start += position - 1
        return size

    def _merge_window(self, symbols: vec[i32], start: i64, length: i64) -> None:
        if len(self.tokens) < length + 2:
            self._widen(max(length, i64(_WINDOW)) + 2)
        tokens, following, preceding = self.tokens, self.following, self.preceding
        bids, ranks = self.bids, self.ranks
        leaves = length + 1  # the bid of position p is node `leaves + p`
        tokens[0] = BREAK
        left: i64 = BREAK
        for position in range(leaves):
            right = i64(symbols[start + position]) if position < length else i64(BREAK)
            bids[leaves + position] = ranks.rank(left, right) << 32 | position
            tokens[position + 1] = i32(right)
            following[position + 1] = i32(position + 2)
            preceding[position + 1] = i32(position)
            left = right
        node = leaves - 1
        while node > 0:
            bids[node] = min(bids[2 * node], bids[2 * node + 1])
            node -= 1

        while bids[1] < _NO_BID:
            position = bids[1] & _POSITION_MASK
            merged = i64(self.merged_ids[bids[1] >> 32])
            before = i64(preceding[position])
            absorbed = i64(following[position])
            after = i64(following[absorbed])
            tokens[position] = i32(merged)
            following[position] = i32(after)
            preceding[after] = i32(position)
            left_bid = ranks.rank(i64(tokens[before]), merged) << 32 | before
            right_bid = ranks.rank(merged, i64(tokens[after])) << 32 | position
            _replay(bids, leaves + absorbed, _NO_BID)
            _replay(bids, leaves + before, left_bid)
            _replay(bids, leaves + position, right_bid)

    def _widen(self, size: i64) -> None:
        self.tokens = vec[i32]([0] * size)
        self.following = vec[i32]([0] * size)
        self.preceding = vec[i32]([0] * size)
        self.bids = vec[i64]([0] * (2 * size))


def _replay(bids: vec[i64], node: i64, bid: i64) -> None:
    """Give a leaf a new bid, and replay its matches up to the root."""
    while node > 1:
        bids[node] = bid
        bid = min(bid, bids[node ^ 1])
        node >>= 1
    bids[1] = bid
