"""Counts pairs in a plain square of cells, which beats hashing while the vocabulary is small."""

from typing import Final, final

from librt.vecs import append, vec
from mypy_extensions import i32, i64

from mmbpe.kernels.buffers import Array, assert_within
from mmbpe.kernels.pairs import BREAK, pair_key

MOST_GRID_IDS: Final = 1023  # for a grid of 8 MiB


@final
class PairGrid:
    """As `PairCounts`, but it never fills. Row and column 0 take the pairs with a BREAK."""

    def __init__(self, vocab_size: i64) -> None:
        self.side = vocab_size + 1
        self.cells = vec[i64]([0] * (self.side * self.side))

    def add_words(self, symbols: Array, weights: Array, _resume_at: i64) -> i64:
        stream, word_weights = vec[i32](symbols), vec[i64](weights)
        cells, side = self.cells, self.side
        word: i64 = 0
        row: i64 = 0
        for position in range(len(stream)):
            column = i64(stream[position]) - BREAK
            assert_within(word, len(word_weights))
            cell, weight = row + column, word_weights[word]
            assert_within(cell, len(cells))
            cells[cell] += weight
            row = column * side
            word += i64(column == 0)
        return len(stream)

    def drain(self) -> tuple[vec[i64], vec[i64]]:
        cells, side = self.cells, self.side
        keys, counts = vec[i64](), vec[i64]()
        for left in range(side - 1):
            for right in range(side - 1):
                cell = (left + 1) * side + right + 1
                if cells[cell] > 0:
                    keys, counts = append(keys, pair_key(left, right)), append(counts, cells[cell])
                    cells[cell] = 0
        return keys, counts
