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
    pairs = ranks.find(stream, hot)
    starts = ranks.found  # of the hot pairs
    starts[pairs] = -1
    fragments: i64 = 0
    for index in range(pairs):
        fragments += i64(starts[index + 1] != starts[index] + 1)
    out = vec[i32]([0] * (pairs + 2 * fragments))
    bounds = vec[i32]([0] * (fragments + 1))
    sources = vec[i32]([0] * fragments)  # where in the stream each fragment's last pair is
    size: i64 = 0
    fragment: i64 = 0
    for index in range(pairs):  # each step writes a whole ending, and keeps it only if it is one
        start = i64(starts[index])
        closes = i64(i64(starts[index + 1]) != start + 1)
        out[size], out[size + 1], out[size + 2] = stream[start], stream[start + 1], BREAK
        size += 1 + 2 * closes
        bounds[fragment + 1] = i32(size)
        sources[fragment] = i32(start)
        fragment += closes

    word: i32 = 0
    for position in range(len(stream)):  # the copy of the stream now says whose each cell is
        symbol = stream[position]
        stream[position] = word
        word += i32(symbol == BREAK)
    fragment_weights = vec[i64]([0] * fragments)
    for fragment in range(fragments):
        fragment_weights[fragment] = word_weights[i64(stream[i64(sources[fragment])])]
    return out, bounds, fragment_weights
