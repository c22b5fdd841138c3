"""A shuffle group: caches whose rows are shuffled together, and how far they have been read.

When a new mix parts such caches, each part goes on through the old order to the end of that epoch,
passing over the rows of the others. From the next epoch, it has an order of its own.
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from mmbpe.loader.order import shuffled
from mmbpe.runtime.arrays import Int64s, bounds_of

_PLACES_AT_ONCE = 1 << 14
_MOST_COUNTS = 1 << 22


class SharedOrder(NamedTuple):
    sizes: tuple[int, ...]  # by cache: its rows in an epoch
    seed: int | None
    number: int  # tells it from other orders of the same seed

    def locate(self, draws: Int64s) -> tuple[Int64s, Int64s]:
        """Each draw's place in `sizes`, and its row there, counted on through the epochs."""
        bounds = bounds_of(self.sizes, np.int64)
        epochs, rows = np.divmod(draws, bounds[-1])
        if self.seed is not None:
            rows = shuffled(draws, int(bounds[-1]), self.seed, self.number)
        caches = bounds.searchsorted(rows, "right") - 1
        return caches, rows - bounds[caches] + epochs * np.diff(bounds)[caches]

    def pages(self, epoch: int) -> range:
        """The first draws of the stretches in which an epoch is searched."""
        size = sum(self.sizes)
        step = max(_PLACES_AT_ONCE, size * len(self.sizes) // _MOST_COUNTS)
        return range(epoch * size, (epoch + 1) * size, step)

    def caches_in(self, pages: range, page: int) -> Int64s:
        return self.locate(np.arange(pages[page], min(pages[page] + pages.step, pages.stop)))[0]


@lru_cache(4)  # the parts of one order share the pass
def _counts_in(order: SharedOrder, epoch: int) -> Int64s:
    """The rows of each cache in each page."""
    pages = order.pages(epoch)
    caches = (order.caches_in(pages, page) for page in range(len(pages)))
    return np.array([np.bincount(page, minlength=len(order.sizes)) for page in caches])


@dataclass(frozen=True)
class ShuffleGroup:
    order: SharedOrder
    caches: tuple[int, ...]  # of the order
    members: tuple[int, ...]  # those of them that belong to this group
    drawn: int = 0  # from the order

    @cached_property
    def size(self) -> int:
        """Its rows in an epoch."""
        return sum(self._own_order.sizes)

    @cached_property
    def done(self) -> int:
        """Its rows that have been read, in all epochs."""
        if self._is_whole:
            return self.drawn
        page = (self.drawn - self._pages.start) // self._pages.step
        within = self._draws_in(page).searchsorted(self.drawn)
        return self._epoch * self.size + int(self._page_bounds[page] + within)

    @property
    def left(self) -> int:
        """Its rows until the epoch ends."""
        return self.size - self.done % self.size

    def locate(self, draws: Int64s) -> tuple[Int64s, Int64s]:
        """The caches and rows of coming draws, of which the next is 0."""
        if self._is_whole:
            places, rows = self.order.locate(self.drawn + draws)
            return np.array(self.caches)[places], rows
        draws = self.done + draws
        is_old = draws < (self._epoch + 1) * self.size
        places, old_rows = self.order.locate(self._old_draws(draws[is_old]))
        caches, rows = np.empty_like(draws), np.empty_like(draws)
        caches[is_old], rows[is_old] = np.array(self.caches)[places], old_rows
        caches[~is_old], rows[~is_old] = self._on_its_own(0).locate(draws[~is_old])
        return caches, rows

    def after(self, count: int) -> "ShuffleGroup":
        if self._is_whole:
            return replace(self, drawn=self.drawn + count)
        done = self.done + count
        if done >= (self._epoch + 1) * self.size:
            return self._on_its_own(done)
        return replace(self, drawn=int(self._old_draws(np.array([done]))[0]))

    def only(self, members: tuple[int, ...]) -> "ShuffleGroup":
        part = replace(self, members=members)
        if self.drawn == self._pages.start:
            return part._on_its_own(self._epoch * part.size)
        return part

    def _on_its_own(self, drawn: int) -> "ShuffleGroup":
        return ShuffleGroup(self._own_order, self.members, self.members, drawn)

    def _old_draws(self, draws: Int64s) -> Int64s:
        """Where in the shared order its rows of this epoch come, given their own numbers."""
        ranks, found = draws - self._epoch * self.size, np.empty_like(draws)
        pages = self._page_bounds.searchsorted(ranks, "right") - 1
        for page in np.unique(pages).tolist():
            here = pages == page
            found[here] = self._draws_in(page)[ranks[here] - self._page_bounds[page]]
        return found

    def _draws_in(self, page: int) -> Int64s:
        caches = self.order.caches_in(self._pages, page)
        return self._pages[page] + np.flatnonzero(self._is_member[caches])

    @cached_property
    def _page_bounds(self) -> Int64s:
        return bounds_of(_counts_in(self.order, self._epoch)[:, self._is_member].sum(1), np.int64)

    @cached_property
    def _is_member(self) -> np.ndarray:
        return np.isin(self.caches, self.members)

    @cached_property
    def _own_order(self) -> SharedOrder:
        sizes = np.array(self.order.sizes)[self._is_member]
        return self.order._replace(sizes=tuple(sizes.tolist()))

    @property
    def _is_whole(self) -> bool:
        return len(self.members) == len(self.caches)

    @cached_property
    def _epoch(self) -> int:
        return self.drawn // sum(self.order.sizes)

    @cached_property
    def _pages(self) -> range:
        return self.order.pages(self._epoch)
