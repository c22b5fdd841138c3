"""The order of a `Loader`'s samples, as a pure function of their positions.

Saved states rely on this arithmetic, bit for bit. A change to it needs a new version of the state,
with the old order kept for old states. That is also why it uses none of numpy's random generators.
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from mmbpe.runtime.arrays import Int64s, Integers

_ROUNDS = 8
_WEIGHT_SCALE = 1 << 30  # the product of two weights fits in an int64
_GOLDEN = 0x9E3779B97F4A7C15
_ALL_64 = (1 << 64) - 1


def integer_weights(weights: Sequence[float]) -> list[int]:
    """Weights as integers in nearly the same proportions. Only zero becomes zero."""
    exact = [Fraction(float(weight)) for weight in weights]
    total = sum(exact)
    return [max(round(weight * _WEIGHT_SCALE / total), weight > 0) for weight in exact]


def interleave(positions: Int64s, weights: Sequence[int]) -> Iterator[tuple[Int64s, Int64s]]:
    """Share positions among sources. Yields for each source its indices into `positions`, and how
    many samples it had given before each.

    Of the first p positions, the first half of the sources gets `p * its weight // all weight`,
    and each half is split likewise. So every stretch of the order is close to the weights.
    """

    def split(
        indices: Int64s, draws: Int64s, weights: Sequence[int]
    ) -> Iterator[tuple[Int64s, Int64s]]:
        if len(weights) == 1 or not len(indices):
            yield from [(indices, draws)] * len(weights)
            return
        half = len(weights) // 2
        share, total = sum(weights[:half]), sum(weights)
        periods, rest = np.divmod(draws, total)
        if total <= 2 * _WEIGHT_SCALE:
            whole, remainder = np.divmod(rest * share, total)
        else:
            exact = rest.astype(object) * share
            whole, remainder = (exact // total).astype(np.int64), (exact % total).astype(np.int64)
        before = periods * share + whole
        first = remainder + share >= total
        yield from split(indices[first], before[first], weights[:half])
        yield from split(indices[~first], (draws - before)[~first], weights[half:])

    return split(np.arange(len(positions), dtype=np.int64), positions, weights)


def shares_of(count: int, weights: Sequence[int]) -> list[int]:
    """How many of the first `count` positions `interleave` gives to each source."""
    if len(weights) == 1 or not count:
        return [count] * len(weights)
    half = len(weights) // 2
    first = count * sum(weights[:half]) // sum(weights)
    return shares_of(first, weights[:half]) + shares_of(count - first, weights[half:])


def random_keys(count: int, *keys: int) -> Integers:
    """Random uint64 values that depend on `keys` alone."""
    state: Integers = np.zeros(1, np.uint64)
    for key in keys:
        state = _mixed(state + np.uint64(key & _ALL_64))
    return _mixed(np.add(state, np.arange(count, dtype=np.uint64)))


def shuffled(draws: Int64s, blocks: int, seed: int, source: int) -> Int64s:
    """The block for each draw from a source: every `blocks` draws are a new permutation."""
    epochs, places = (part.astype(np.uint64) for part in np.divmod(draws, blocks))
    key = _mixed(_mixed(np.array([seed & _ALL_64], np.uint64)) + np.uint64(source))
    keys = _mixed(key + epochs)
    bits = max((blocks - 1).bit_length(), 2)
    # Permute the next power of two, again and again where the result lies outside.
    outside = np.arange(len(places))
    while len(outside):
        places[outside] = _feistel(places[outside], keys[outside], bits)
        outside = outside[places[outside] >= blocks]
    return places.astype(np.int64)


def _feistel(values: Integers, keys: Integers, bits: int) -> Integers:
    """A permutation of the numbers of `bits` bits, one for each key."""
    high_bits, low_bits = bits // 2, bits - bits // 2
    high, low = values >> low_bits, values & ((1 << low_bits) - 1)
    for number in range(_ROUNDS):
        step = _mixed((keys + (number * _GOLDEN & _ALL_64)) ^ low)
        high, low = low, (high + step) & ((1 << high_bits) - 1)
        high_bits, low_bits = low_bits, high_bits
    return high << low_bits | low


def _mixed(values: Integers) -> Integers:
    """SplitMix64's output function."""
    values = values + _GOLDEN
    values = (values ^ values >> 30) * 0xBF58476D1CE4E5B9
    values = (values ^ values >> 27) * 0x94D049BB133111EB
    return values ^ values >> 31
