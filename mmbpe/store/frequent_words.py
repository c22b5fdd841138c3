"""Ranks words by their counts. Of equal counts, the first in the store's order wins."""

from collections.abc import Iterable
from heapq import merge
from itertools import islice

import numpy as np

from mmbpe.store.words import WordList

# Minus the count, a serial number in the store's order, and the word or what stands for it.
Ranked = tuple[int, int, bytes]


class FrequentWords:
    """The `wanted` most frequent words of the pages that it is shown, in the store's order."""

    def __init__(self, wanted: int) -> None:
        self.wanted = wanted
        self._held: list[Ranked] = []
        self._floor = 0  # a later word has to beat this count
        self._serial = 0

    def candidates(self, page: WordList) -> list[tuple[int, int, bytes]]:
        """The row, count and bytes of each word of a page that may be among them."""
        rows = np.flatnonzero(page.counts > self._floor)
        if len(rows) > self.wanted:
            rows = np.sort(rows[np.argsort(-page.counts[rows], kind="stable")[: self.wanted]])
        columns = (rows, page.counts[rows], page.bounds[rows], page.bounds[rows + 1])
        return [
            (row, count, page.data[start:end])
            for row, count, start, end in zip(*(each.tolist() for each in columns), strict=True)
        ]

    def add(self, candidates: Iterable[tuple[int, bytes]]) -> None:
        for count, word in candidates:
            self._held.append((-count, self._serial, word))
            self._serial += 1
        if len(self._held) >= self.wanted + self.wanted // 2:
            self._floor = self.best()[-1][0]

    def best(self) -> list[tuple[int, bytes]]:
        """Counts and words, the most frequent first."""
        self._held.sort()
        del self._held[self.wanted :]
        return [(-count, word) for count, _, word in self._held]


def merged_rankings(
    rankings: list[tuple[list[tuple[int, bytes]], bool]], wanted: int
) -> list[tuple[int, bytes]]:
    """The beginning of the ranking of all chunks, from each one's, and whether that is whole.

    It ends where a partial ranking does, since the word that this left out might come next.
    """
    marked = (
        [
            (count, word, not is_whole and place == len(best))
            for place, (count, word) in enumerate(best, 1)
        ]
        for best, is_whole in rankings
    )
    ranking = []
    for count, word, is_last in islice(merge(*marked, key=lambda entry: -entry[0]), wanted):
        ranking.append((count, word))
        if is_last:
            break
    return ranking
