"""A shuffle that is worked out for each draw, and the search for some caches' rows in it.

Saved states rely on the shuffle, bit for bit, so it uses none of numpy's random generators.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmbpe.runtime.arrays import Int64s, Integers, bounds_of

_ROUNDS = 8
_GOLDEN = 0x9E3779B97F4A7C15
_ALL_64 = (1 << 64) - 1
_PLACES_AT_ONCE = 1 << 14
_ROWS_HELD = 1 << 21  # by all the remainders of one order
_MARKS_KEPT = 256
_STRETCHES = 256  # at most, in one count


def random_keys(count: int, *keys: int) -> Integers:
    """Random uint64 values that depend on `keys` alone."""
    state: Integers = np.zeros(1, np.uint64)
    for key in keys:
        state = _mixed(state + np.uint64(key & _ALL_64))
    return _mixed(np.add(state, np.arange(count, dtype=np.uint64)))


def shuffled(draws: Int64s, blocks: int, seed: int, source: int, *, undo: bool = False) -> Int64s:
    """The block for each draw from a source: every `blocks` draws are a new permutation."""
    epochs, places = (part.astype(np.uint64) for part in np.divmod(draws, blocks))
    key = _mixed(_mixed(np.array([seed & _ALL_64], np.uint64)) + np.uint64(source))
    keys = _mixed(key + epochs)
    bits = max((blocks - 1).bit_length(), 2)
    # Permute the next power of two, again and again where the result lies outside.
    outside = np.arange(len(places))
    while len(outside):
        places[outside] = _feistel(places[outside], keys[outside], bits, undo)
        outside = outside[places[outside] >= blocks]
    return places.astype(np.int64)


def _feistel(values: Integers, keys: Integers, bits: int, undo: bool) -> Integers:
    """A permutation of the numbers of `bits` bits, one for each key."""
    high_bits, low_bits = bits // 2, bits - bits // 2
    high, low = values >> low_bits, values & ((1 << low_bits) - 1)
    for number in range(_ROUNDS)[:: -1 if undo else 1]:
        step = _mixed((keys + (number * _GOLDEN & _ALL_64)) ^ (high if undo else low))
        if undo:
            high, low = (low - step) & ((1 << low_bits) - 1), high
        else:
            high, low = low, (high + step) & ((1 << high_bits) - 1)
        high_bits, low_bits = low_bits, high_bits
    return high << low_bits | low


def _mixed(values: Integers) -> Integers:
    """SplitMix64's output function."""
    values = values + _GOLDEN
    values = (values ^ values >> 30) * 0xBF58476D1CE4E5B9
    values = (values ^ values >> 27) * 0x94D049BB133111EB
    return values ^ values >> 31


class SharedOrder(NamedTuple):
    """A block is a row's number among those of all its caches, laid end to end."""

    sizes: tuple[int, ...]  # by cache: its rows in an epoch
    seed: int | None
    number: int  # tells it from other orders of the same seed

    def blocks(self, draws: Int64s, *, undo: bool = False) -> Int64s:
        if self.seed is None:
            return draws % sum(self.sizes)
        return shuffled(draws, sum(self.sizes), self.seed, self.number, undo=undo)

    def locate(self, draws: Int64s, blocks: Int64s | None = None) -> tuple[Int64s, Int64s]:
        """Each draw's place in `sizes`, and its row there, counted on through the epochs."""
        bounds = bounds_of(self.sizes, np.int64)
        blocks = self.blocks(draws) if blocks is None else blocks
        caches = bounds.searchsorted(blocks, "right") - 1
        return caches, blocks - bounds[caches] + draws // bounds[-1] * np.diff(bounds)[caches]


def _batches(start: int, stop: int) -> Iterator[Int64s]:
    for first in range(start, stop, _PLACES_AT_ONCE):
        yield np.arange(first, min(first + _PLACES_AT_ONCE, stop), dtype=np.int64)


@lru_cache(32)  # remainders that keep pace share the work
def _page(order: SharedOrder, start: int, stop: int) -> tuple[Int64s, Int64s]:
    """The cache and the block of each of these draws."""
    draws = np.arange(start, stop, dtype=np.int64)
    blocks = order.blocks(draws)
    return order.locate(draws, blocks)[0], blocks


@lru_cache(4 * _STRETCHES)
def _counts_in(order: SharedOrder, start: int, stop: int) -> Int64s:
    """By cache, its rows among these draws."""
    counts = np.zeros(len(order.sizes), np.int64)
    for draws in _batches(start, stop):
        counts += np.bincount(order.locate(draws)[0], minlength=len(counts))
    return counts


class Remainder:
    """The rows that some caches have in a shuffled order, from the draw `first` to the end of its
    epoch. They are numbered from 0.

    No formula gives the n-th, so it is searched for from the nearest mark: a number of rows, and a
    draw before which so many lie. Marks and the window only save work; they change no result.
    """

    def __init__(self, order: SharedOrder, is_member: NDArray[np.bool_], first: int) -> None:
        self._order, self._is_member, self._first = order, is_member, first
        self._size, self._total = int(np.array(order.sizes)[is_member].sum()), sum(order.sizes)
        self._start = first - first % self._total
        self._stop = self._start + self._total
        self._held = max(_ROWS_HELD * int(is_member.sum()) // len(is_member), 1)
        self._marks, self._searched = [(0, first)], 0
        self._length: int | None = None
        # The number of its first row, and its rows' draws and blocks.
        self._window: tuple[int, Int64s] = 0, np.empty((2, 0), np.int64)

    def length(self) -> int:
        """Unless a search has reached the end, this costs a count."""
        if (length := self._length) is None:
            if self._first - self._start < self._stop - self._first:
                length = self._size - self._count(self._start, self._first)
            else:
                length = self._count(self._first, self._stop)
            self.mark_end(length)
        return length

    def mark(self, number: int, draw: int) -> None:
        if not (0 <= number <= self._size and self._first <= draw <= self._stop):
            raise ValueError("The mark lies outside the epoch.")
        marks = sorted({*self._marks, (number, draw)})
        if len(marks) > _MARKS_KEPT:  # the older, the further apart
            marks = marks[: _MARKS_KEPT // 2 : 2] + marks[_MARKS_KEPT // 2 :]
        self._marks = marks

    def mark_end(self, length: int) -> None:
        self.mark(length, self._stop)
        self._length = length

    def find(self, numbers: Int64s) -> Int64s:
        """The draws and the blocks of rows in ascending order, but for those past the end."""
        found = [np.empty((2, 0), np.int64)]
        while len(numbers) and (window := self._window_of(int(numbers[0]))):
            first, rows = window
            count = numbers.searchsorted(first + rows.shape[1])
            found.append(rows[:, numbers[:count] - first])
            numbers = numbers[count:]
        return np.concatenate(found, axis=1)

    def _window_of(self, number: int) -> tuple[int, Int64s] | None:
        first, rows = self._window
        if first <= number < first + rows.shape[1]:
            return first, rows
        marks = self._marks
        first, draw = marks[bisect_right(marks, (number, self._stop)) - 1]
        while draw < self._stop:
            if (gap := number - first) > _PLACES_AT_ONCE:  # count up to just short of it
                stop = self._past(draw, gap - min(8 * math.isqrt(gap), gap // 2))
                if (passed := self._count(draw, stop)) <= gap:
                    first, draw = first + passed, stop
                    continue
            rows, stop = self._rows_from(draw)
            if number < first + rows.shape[1]:
                self.mark(first, draw)
                self.mark(first + rows.shape[1], stop)
                self._window = first, rows
                return first, rows
            first, draw = first + rows.shape[1], stop
        self.mark_end(first)
        return None

    def _rows_from(self, draw: int) -> tuple[Int64s, int]:
        """The next rows, and the draw up to which they are all."""
        stop = self._past(draw, self._held)
        # Few rows among many are found sooner by asking where each went. That is done all at once,
        # so it waits until the search has cost as much.
        if self._size <= min(self._searched, stop - draw):
            rows = np.concatenate([*self._traced(self._is_member, draw, stop)], axis=1)
            return rows[:, rows[0].argsort()], stop
        start = draw - (draw - self._start) % _PLACES_AT_ONCE
        stop = min(start + _PLACES_AT_ONCE, self._stop)
        caches, blocks = _page(self._order, start, stop)
        self._searched += stop - draw
        places = draw - start + np.flatnonzero(self._is_member[caches[draw - start :]])
        return np.stack([start + places, blocks[places]]), stop

    def _past(self, draw: int, rows: int) -> int:
        """The draw that lies about so many rows on."""
        return min(draw + rows * self._total // self._size, self._stop)

    def _count(self, start: int, stop: int) -> int:
        """Its rows among these draws, by the least work: the draws, its rows, or the others'."""
        others = self._total - self._size
        if stop - start <= min(self._size, others):
            # Between round numbers, so that other remainders find most of the counts made.
            step = (
                _PLACES_AT_ONCE << ((stop - start) // (_PLACES_AT_ONCE * _STRETCHES)).bit_length()
            )
            edges = [start, *range(start - start % step + step, stop, step), stop]
            counts = (_counts_in(self._order, *stretch) for stretch in pairwise(edges))
            return sum(int(by_cache[self._is_member].sum()) for by_cache in counts)
        is_fewer = self._size <= others
        traced = self._traced(self._is_member == is_fewer, start, stop)
        count = sum(rows.shape[1] for rows in traced)
        return count if is_fewer else stop - start - count

    def _traced(self, caches: NDArray[np.bool_], start: int, stop: int) -> Iterator[Int64s]:
        """The draws and blocks that these caches have among these draws, in no order."""
        bounds = bounds_of(self._order.sizes, np.int64).tolist()
        for cache in np.flatnonzero(caches).tolist():
            for blocks in _batches(bounds[cache], bounds[cache + 1]):
                draws = self._start + self._order.blocks(self._start + blocks, undo=True)
                yield np.stack([draws, blocks])[:, (start <= draws) & (draws < stop)]
