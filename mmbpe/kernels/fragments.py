"""Cuts words at their cold pairs."""

from librt.vecs import vec
from mypy_extensions import i32, i64

from mmbpe.kernels.buffers import Array
from mmbpe.kernels.pairs import BREAK, PairRanks


def cut_fragments(
    symbols: Array, weights: Array, ranks: PairRanks, hot: i64
) -> tuple[vec[i32], vec[i32], vec[i64]]:
    """The stretches of a stream of words (int32) in which every pair ranks below `hot`.

    Returns them as a stream of words again, with their bounds in it and their weights. A token
    that stands alone between two cold pairs is left out.
    """
    stream, word_weights = vec[i32](symbols), vec[i64](weights)
    out = vec[i32]([0] * (len(stream) + (len(stream) >> 1) + 2))
    bounds = vec[i32]([0] * ((len(stream) >> 1) + 2))
    sources = vec[i32]([0] * len(bounds))  # the word that each fragment comes from
    size: i64 = 0
    fragments: i64 = 0
    word: i64 = 0
    joins_left: i64 = 0
    # Hot and cold alternate at random, so each step writes and then moves on by zero or one.
    for position in range(len(stream) - 1):
        symbol = stream[position]
        joins_right = i64(ranks.rank(i64(symbol), i64(stream[position + 1])) < hot)
        closes = joins_left & ~joins_right
        out[size] = symbol
        out[size + 1] = BREAK
        size += (joins_left | joins_right) + closes
        bounds[fragments + 1] = i32(size)
        sources[fragments] = i32(word)
        fragments += closes
        word += i64(symbol == BREAK)
        joins_left = joins_right
    fragment_weights = vec[i64]([0] * fragments)
    for fragment in range(fragments):
        fragment_weights[fragment] = word_weights[i64(sources[fragment])]
    return out[:size], bounds[: fragments + 1], fragment_weights
