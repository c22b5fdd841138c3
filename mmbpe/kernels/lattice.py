"""Sums over all the ways to spell words in the pieces of a Unigram model: forward-backward.

Words come as a stream of symbols, each word followed by a BREAK. Every symbol is a piece with the
same id, and each place where a longer piece stands in a word is an *edge*.
"""

import math
from typing import Final, final

from librt.vecs import append, vec
from mypy_extensions import i32, i64

from mmbpe.kernels.buffers import Array, assert_within, with_room
from mmbpe.kernels.pairs import BREAK
from mmbpe.kernels.piece_trie import BASE, MARK, MARK_OFFSET, PIECE, SLOT_CELLS

WINDOW: Final = 2047  # symbols at a time. A longer word is cut after every so many.
ONE_USE: Final = 1 << 16  # uses are summed in fixed point, so that their order does not matter

_PLACES: Final = 2048  # the window, and a BREAK after it
_MASK: Final = _PLACES - 1
_ONE: Final = 65536.0
_NEGLIGIBLE: Final = 1e-4  # of `_ONE`
# A long word's probability would underflow, so it is kept as a float times `_TINY` ** level.
_TINY: Final = 1e-100


@final
class Lattice:
    def __init__(self, trie: Array, probabilities: Array) -> None:
        """`trie` is from `build_trie`. `probabilities` (float64) is by piece, none below 1e-100."""
        self.trie = vec[i32](trie)
        self.probabilities = vec[float](probabilities)
        self.uses = vec[i64]([0] * len(self.probabilities))
        # By place in the window:
        self.symbols = vec[i32]([0] * _PLACES)
        self.longest = vec[i32]([0] * _PLACES)  # the longest edge from here, or 0
        self.rest = vec[float]([0.0] * _PLACES)  # the probability of the rest of the word
        self.levels = vec[i32]([0] * _PLACES)
        self.alone = vec[float]([0.0] * _PLACES)  # the part of `total` that begins with no edge
        self.total = vec[float]([0.0] * _PLACES)  # `rest` on the scale of `alone` and `masses`
        self.reached = vec[float]([0.0] * _PLACES)  # the chance that a piece starts here
        # The walks down the trie that are still under way:
        self.walk_starts = vec[i32]([0] * _PLACES)
        self.walk_bases = vec[i32]([0] * _PLACES)
        # By edge, from 1:
        self.pieces = vec[i32]()
        self.ends = vec[i32]()
        self.shorter = vec[i32]()  # the next edge from the same place, or 0
        self.masses = vec[float]()  # the part of `total` that begins with this edge

    def add_words(self, symbols: Array, weights: Array) -> None:
        """Add to `uses` how often each piece is expected in words with these int64 weights."""
        stream, word_weights = vec[i32](symbols), vec[i64](weights)
        start: i64 = 0
        word: i64 = 0
        while start < len(stream):
            size = self._load(stream, start)
            self._sum_backward(size)
            word = self._count_forward(size, word_weights, word)
            start += size

    def split_log_probabilities(self, symbols: Array) -> vec[float]:
        """For each word, which is itself a piece, that of all its spellings in several pieces."""
        stream, result = vec[i32](symbols), vec[float]()
        start: i64 = 0
        while start < len(stream):
            size = self._load(stream, start)
            for place in range(size):
                if place == 0 or self.symbols[place - 1] == BREAK:
                    self.longest[place] = self.shorter[i64(self.longest[place])]
            self._sum_backward(size)
            for place in range(size):
                if place == 0 or self.symbols[place - 1] == BREAK:
                    scale = float(self.levels[place]) * math.log(_TINY)
                    result = append(result, math.log(self.rest[place]) + scale)
            start += size
        return result

    def _load(self, stream: vec[i32], start: i64) -> i64:
        """Take the next whole words, or a window of a long one. Returns how many symbols."""
        size = most = min(len(stream) - start, i64(WINDOW))
        while size > 0 and stream[start + size - 1] != BREAK:
            size -= 1
        if size == 0:
            size = most
        symbols = self.symbols
        assert len(symbols) == _PLACES
        for place in range(size):
            symbols[place & _MASK] = stream[start + place]
        symbols[size] = BREAK
        edges = self._find_edges(size)
        if len(self.masses) < edges:
            self.masses = vec[float]([0.0] * len(self.pieces))
        masses, pieces, probabilities = self.masses, self.pieces, self.probabilities
        for edge in range(i64(1), edges):
            masses[edge] = probabilities[i64(pieces[edge])]
        return size

    def _find_edges(self, size: i64) -> i64:
        """All walks take a step in turn, with no branch, so that their cache misses overlap."""
        trie, symbols, longest = self.trie, self.symbols, self.longest
        starts, bases = self.walk_starts, self.walk_bases
        assert len(symbols) == _PLACES and len(longest) == _PLACES
        assert len(starts) == _PLACES and len(bases) == _PLACES
        walks: i64 = 0
        for place in range(size):
            longest[place & _MASK] = 0
            symbol = i64(symbols[place & _MASK])
            if symbol != BREAK:
                starts[walks & _MASK] = i32(place)
                bases[walks & _MASK] = trie[SLOT_CELLS * symbol + BASE]
                walks += i64(bases[walks & _MASK] != 0)
        edges: i64 = 1
        depth: i64 = 1
        while walks > 0:
            pieces = self.pieces = with_room(self.pieces, edges + walks)
            ends = self.ends = with_room(self.ends, edges + walks)
            shorter = self.shorter = with_room(self.shorter, edges + walks)
            first = edges
            for walk in range(walks):
                symbol = i64(symbols[(i64(starts[walk & _MASK]) + depth) & _MASK])
                cell = SLOT_CELLS * (i64(bases[walk & _MASK]) + symbol)
                assert_within(cell, len(trie) - PIECE)
                found = -i32(i64(trie[cell + MARK]) == symbol + MARK_OFFSET)
                bases[walk & _MASK] = trie[cell + BASE] & found
                assert_within(first + walk, len(pieces))
                pieces[first + walk] = trie[cell + PIECE] & found
            depth += 1
            left: i64 = 0
            for walk in range(walks):
                place, base = i64(starts[walk & _MASK]) & _MASK, bases[walk & _MASK]
                piece, before = pieces[first + walk], longest[place]
                assert_within(edges, len(pieces))
                pieces[edges], ends[edges], shorter[edges] = piece, i32(place + depth), before
                longest[place] = before + ((i32(edges) - before) & -i32(piece != 0))
                edges += i64(piece != 0)
                starts[left & _MASK], bases[left & _MASK] = i32(place), base
                left += i64(base != 0)
            walks = left
        return edges

    def _sum_backward(self, size: i64) -> None:
        symbols, longest, rest, levels = self.symbols, self.longest, self.rest, self.levels
        ends, shorter, masses = self.ends, self.shorter, self.masses
        alone, totals, probabilities = self.alone, self.total, self.probabilities
        assert len(symbols) == _PLACES and len(longest) == _PLACES and len(rest) == _PLACES
        assert len(levels) == _PLACES and len(alone) == _PLACES and len(totals) == _PLACES
        is_scaled = False
        for index in range(size + 1):
            place = (size - index) & _MASK
            levels[place] = 0
            if symbols[place] == BREAK:
                rest[place], is_scaled = 1.0, False
                continue
            total = alone[place] = probabilities[i64(symbols[place])] * rest[(place + 1) & _MASK]
            edge = i64(longest[place])
            while edge != 0:
                assert_within(edge, len(masses))
                masses[edge] *= rest[i64(ends[edge]) & _MASK]
                total += masses[edge]
                edge = i64(shorter[edge])
            if is_scaled:
                total = self._sum_on_one_level(place)
            totals[place] = total
            if total < _TINY:
                total, is_scaled = total / _TINY, True
                levels[place] += 1
            rest[place] = total

    def _sum_on_one_level(self, place: i64) -> float:
        """Bring the ways on from `place` to the lowest of their levels, and add them up."""
        levels, ends = self.levels, self.ends
        level = levels[place + 1]
        edge = i64(self.longest[place])
        while edge != 0:
            level = min(level, levels[i64(ends[edge])])
            edge = i64(self.shorter[edge])
        levels[place] = level
        total = self.alone[place] = _lowered(self.alone[place], levels[place + 1] - level)
        edge = i64(self.longest[place])
        while edge != 0:
            self.masses[edge] = _lowered(self.masses[edge], levels[i64(ends[edge])] - level)
            total += self.masses[edge]
            edge = i64(self.shorter[edge])
        return total

    def _count_forward(self, size: i64, weights: vec[i64], word: i64) -> i64:
        """Share each place's chance out among the ways on from it. Returns the next word."""
        symbols, longest, reached, uses = self.symbols, self.longest, self.reached, self.uses
        pieces, ends, shorter, masses = self.pieces, self.ends, self.shorter, self.masses
        assert len(symbols) == _PLACES and len(longest) == _PLACES and len(reached) == _PLACES
        for place in range(size + 1):
            reached[place & _MASK] = 0.0
        reached[0] = _ONE
        for index in range(size):
            place = index & _MASK
            if symbols[place] == BREAK:
                reached[(place + 1) & _MASK] = _ONE
                word += 1
            elif reached[place] > _NEGLIGIBLE:
                weight, share = weights[word], reached[place] / self.total[place]
                chance = share * self.alone[place]
                reached[(place + 1) & _MASK] += chance
                uses[i64(symbols[place])] += weight * i64(int(chance + 0.5))
                edge = i64(longest[place])
                while edge != 0:
                    assert_within(edge, len(masses))
                    chance = share * masses[edge]
                    reached[i64(ends[edge]) & _MASK] += chance
                    uses[i64(pieces[edge])] += weight * i64(int(chance + 0.5))
                    edge = i64(shorter[edge])
        return word


def _lowered(mass: float, levels: i32) -> float:
    if levels > 2:
        return 0.0
    for _ in range(levels):
        mass *= _TINY
    return mass
