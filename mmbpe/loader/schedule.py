"""Which row of which cache stands at each position of a run, through its changes of mix.

Saved states rely on this arithmetic, bit for bit. A change to it needs a new version of the state,
with the old order kept for old states. That is also why it uses none of numpy's random generators.

A shuffle group is caches whose rows are shuffled together. When a new mix parts them, each part
goes on through the old order to the end of that epoch, passing over the rows of the others. From
the next epoch, it has an order of its own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from mmbpe.runtime.arrays import Int64s, Integers, bounds_of
from mmbpe.runtime.integrity import Json

_ROUNDS = 8
_WEIGHT_SCALE = 1 << 30  # the product of two weights fits in an int64
_GOLDEN = 0x9E3779B97F4A7C15
_ALL_64 = (1 << 64) - 1
_PLACES_AT_ONCE = 1 << 14
_MOST_COUNTS = 1 << 22
_MIXES_KEPT = 8  # only `explain` needs the earlier ones, and a state must stay small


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


class MixEntry(NamedTuple):
    weight: int
    caches: list[tuple[str, int]]  # each by name, with its rows in an epoch


@dataclass(frozen=True)
class Phase:
    """One mix, from the position `start` on. Its groups are as they stood then.

    The groups of an entry take turns so that all reach their goal together: the end of the epoch
    that each is in, or of `epochs`. After that, they go by their sizes.
    """

    start: int
    weights: list[int]
    entries: list[list[ShuffleGroup]]
    epochs: int | None = None

    @property
    def groups(self) -> list[ShuffleGroup]:
        return list(chain.from_iterable(self.entries))

    def locate(self, positions: Int64s) -> tuple[Int64s, Int64s]:
        caches, rows = np.empty_like(positions), np.empty_like(positions)
        interleaved = interleave(positions - self.start, self.weights)
        for groups, (indices, draws) in zip(self.entries, interleaved, strict=True):
            for group, places, own_draws in self._shared_out(groups, draws):
                if len(own_draws):
                    caches[indices[places]], rows[indices[places]] = group.locate(own_draws)
        return caches, rows

    def groups_at(self, position: int) -> Iterator[ShuffleGroup]:
        counts = shares_of(position - self.start, self.weights)
        for groups, count in zip(self.entries, counts, strict=True):
            quotas = self._quotas(groups)
            early = shares_of(min(count, sum(quotas)), quotas)
            late = shares_of(count - sum(early), [group.size for group in groups])
            for group, *taken in zip(groups, early, late, strict=True):
                yield group.after(sum(taken))

    def end(self, epochs: int) -> int:
        """The position at which as many rows have been read as `epochs` epochs hold."""
        left = [epochs * group.size - group.done for group in self.groups]
        if len(self.entries) == 1:
            left = [max(rows, 0) for rows in left]
        return self.start + max(sum(left), 0)

    def _quotas(self, groups: list[ShuffleGroup]) -> list[int]:
        if self.epochs is None:
            return [group.left for group in groups]
        return [max(self.epochs * group.size - group.done, 0) for group in groups]

    def _shared_out(
        self, groups: list[ShuffleGroup], draws: Int64s
    ) -> Iterator[tuple[ShuffleGroup, Int64s | slice, Int64s]]:
        if len(groups) == 1:
            yield groups[0], slice(None), draws
            return
        quotas, sizes = self._quotas(groups), [group.size for group in groups]
        early, late = np.flatnonzero(draws < sum(quotas)), np.flatnonzero(draws >= sum(quotas))
        for group, (indices, own) in zip(groups, interleave(draws[early], quotas), strict=True):
            yield group, early[indices], own
        interleaved = interleave(draws[late] - sum(quotas), sizes)
        for group, quota, (indices, own) in zip(groups, quotas, interleaved, strict=True):
            yield group, late[indices], quota + own


@dataclass(frozen=True)
class Schedule:
    """Groups know a cache by its place in `caches`."""

    seed: int | None
    caches: tuple[tuple[str, int], ...] = ()  # all that were ever in the mix
    phases: tuple[Phase, ...] = ()
    paused: tuple[ShuffleGroup, ...] = ()  # left out for now

    def with_mix(
        self, mix: Sequence[MixEntry], position: int, *, separate: bool, epochs: int | None = None
    ) -> "Schedule":
        """Go on from `position` with another mix. With `separate`, each new cache is a group."""
        caches = tuple(dict.fromkeys(chain(self.caches, *(entry.caches for entry in mix))))
        numbers = {cache: number for number, cache in enumerate(caches)}
        entry_of = {numbers[cache]: k for k, entry in enumerate(mix) for cache in entry.caches}
        held = [*(self.phases[-1].groups_at(position) if self.phases else ()), *self.paused]
        entries: list[list[ShuffleGroup]] = [[] for _ in range(len(mix) + 1)]  # the last: paused
        for group in held:
            parts: dict[int, list[int]] = {}
            for cache in group.members:
                parts.setdefault(entry_of.get(cache, -1), []).append(cache)
            for entry, members in parts.items():
                entries[entry].append(group.only(tuple(members)))

        number = max((group.order.number for group in held), default=-1) + 1
        for groups, wanted in zip(entries, mix, strict=False):
            new = [numbers[cache] for cache in wanted.caches if numbers[cache] >= len(self.caches)]
            for together in [(cache,) for cache in new] if separate or not new else [tuple(new)]:
                groups.append(_group(caches, self.seed, number, 0, together))
                number += 1
        *entries, paused = entries
        weights = [entry.weight for entry in mix]
        phase = Phase(position, weights, entries, epochs if len(mix) == 1 else None)
        earlier = [earlier for earlier in self.phases if earlier.start < position]
        return Schedule(self.seed, caches, (*earlier, phase)[-_MIXES_KEPT:], tuple(paused))

    def locate(self, positions: Int64s) -> tuple[Int64s, Int64s]:
        """The cache and the row at each position. None may lie before the first phase."""
        if positions.min(initial=self.phases[-1].start) == self.phases[-1].start:
            return self.phases[-1].locate(positions)
        caches, rows = np.empty_like(positions), np.empty_like(positions)
        numbers = np.searchsorted([phase.start for phase in self.phases], positions, "right") - 1
        for number in np.unique(numbers):
            here = numbers == number
            caches[here], rows[here] = self.phases[number].locate(positions[here])
        return caches, rows

    def to_json(self) -> Json:
        def listed(groups: Sequence[ShuffleGroup]) -> list[Any]:
            return [
                [group.order.number, group.drawn, list(group.caches)]
                + [list(group.members)] * (group.members != group.caches)
                for group in groups
            ]

        phases = [
            [phase.start, list(phase.weights), list(map(listed, phase.entries)), phase.epochs]
            for phase in self.phases
        ]
        caches = list(map(list, self.caches))
        return {"caches": caches, "phases": phases, "resting": listed(self.paused)}

    def as_saved(self, record: Json) -> "Schedule":
        caches = tuple((str(name), int(rows)) for name, rows in record["caches"])

        def groups(listed: list[Any]) -> list[ShuffleGroup]:
            return [_group(caches, self.seed, *fields) for fields in listed]

        phases = tuple(
            Phase(int(start), list(map(int, weights)), list(map(groups, entries)), epochs)
            for start, weights, entries, epochs in record["phases"]
        )
        return replace(self, caches=caches, phases=phases, paused=(*groups(record["resting"]),))


def _group(
    known: Sequence[tuple[str, int]],
    seed: int | None,
    number: int,
    drawn: int,
    caches: Sequence[int],
    members: Sequence[int] = (),
) -> ShuffleGroup:
    order = SharedOrder(tuple(known[cache][1] for cache in caches), seed, int(number))
    return ShuffleGroup(order, tuple(caches), tuple(members or caches), int(drawn))
