"""Which row of which cache stands at each position of a run, through its changes of mix.

Saved states rely on this arithmetic, bit for bit. A change to it needs a new version of the state,
with the old order kept for old states.

A shuffle group is caches whose rows are shuffled together. When a new mix parts them, each part
goes on through the old order to the end of that epoch, passing over the rows of the others. From
the next epoch, it has an order of its own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from mmbpe.loader.shuffle import Remainder, SharedOrder
from mmbpe.runtime.arrays import Int64s, bounds_of
from mmbpe.runtime.integrity import Json

_WEIGHT_SCALE = 1 << 30  # the product of two weights fits in an int64
MIXES_KEPT = 8  # only `explain` needs the earlier ones, and a state must stay small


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


@dataclass(frozen=True)
class ShuffleGroup:
    order: SharedOrder
    caches: tuple[int, ...]  # of the order
    members: tuple[int, ...]  # those of them that belong to this group
    drawn: int = 0  # from the order
    # Of a part of the order: its rows in this epoch, and how many of those lie before `drawn`.
    remainder: Remainder | None = field(default=None, compare=False)
    passed: int = field(default=0, compare=False)

    @cached_property
    def size(self) -> int:
        """Its rows in an epoch."""
        return sum(self._own_order.sizes)

    @property
    def done(self) -> int:
        """Its rows that have been read, in all epochs."""
        if self.remainder is None:
            return self.drawn
        return (self._epoch + 1) * self.size - self.remainder.length() + self.passed

    @property
    def left(self) -> int:
        """Its rows until the epoch ends."""
        return self.size - self.done % self.size

    def locate(self, draws: Int64s) -> tuple[Int64s, Int64s]:
        """The caches and rows of coming draws, which ascend, and of which the next is 0."""
        if self.remainder is None:
            places, rows = self.order.locate(self.drawn + draws)
            return np.array(self.caches)[places], rows
        places, rows = self.order.locate(*self.remainder.find(self.passed + draws))
        caches = np.array(self.caches)[places]
        if len(rows) == len(draws):
            return caches, rows
        later_caches, later_rows = self._on_its_own(self.done).locate(draws[len(rows) :])
        return np.append(caches, later_caches), np.append(rows, later_rows)

    def after(self, count: int) -> "ShuffleGroup":
        if self.remainder is None:
            return replace(self, drawn=self.drawn + count)
        draws, _ = self.remainder.find(np.array([self.passed + count]))
        if not len(draws):
            return self._on_its_own(self.done + count)
        return replace(self, drawn=int(draws[0]), passed=self.passed + count)

    def only(self, members: tuple[int, ...]) -> "ShuffleGroup":
        if not self.drawn % sum(self.order.sizes):
            part = replace(self, members=members)
            return part._on_its_own(self._epoch * part.size)
        return self.part(members)

    def part(self, members: tuple[int, ...]) -> "ShuffleGroup":
        if members == self.members:
            return self
        part = ShuffleGroup(self.order, self.caches, members, self.drawn)
        if self.order.seed is not None:
            return replace(part, remainder=Remainder(self.order, part._is_member, self.drawn))
        # With no shuffle, its own order is the shared one without the others.
        bounds = bounds_of(self.order.sizes, np.int64)
        read = np.diff(np.minimum(bounds, self.drawn % bounds[-1]))[part._is_member]
        return part._on_its_own(self._epoch * part.size + int(read.sum()))

    def _on_its_own(self, drawn: int) -> "ShuffleGroup":
        return ShuffleGroup(self._own_order, self.members, self.members, drawn)

    @cached_property
    def _is_member(self) -> np.ndarray:
        return np.isin(self.caches, self.members)

    @cached_property
    def _own_order(self) -> SharedOrder:
        sizes = np.array(self.order.sizes)[self._is_member]
        return self.order._replace(sizes=tuple(sizes.tolist()))

    @property
    def _epoch(self) -> int:
        return self.drawn // sum(self.order.sizes)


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
            if len(groups) == 1:
                yield groups[0].after(count)
                continue
            quotas = self._quotas(groups)
            early = shares_of(min(count, sum(quotas)), quotas)
            late = shares_of(count - sum(early), [group.size for group in groups])
            for group, *taken in zip(groups, early, late, strict=True):
                yield group.after(sum(taken))

    def is_searched(self, position: int) -> bool:
        """Whether a group is still a part of an order there, so that its rows take a search."""
        has_parts = any(group.remainder for group in self.groups)
        return has_parts and any(group.remainder for group in self.groups_at(position))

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
        return Schedule(self.seed, caches, (*earlier, phase)[-MIXES_KEPT:], tuple(paused))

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

    def end(self, epochs: int) -> int:
        """The position at which the last mix has given as many rows as `epochs` epochs hold."""
        phase = self.phases[-1]
        if len(phase.entries) == 1:
            return phase.start + sum(max(epochs * g.size - g.done, 0) for g in phase.groups)
        # Each earlier position took a row of these groups or a paused one, which saves counting.
        rows = epochs * sum(group.size for group in phase.groups)
        return max(rows + sum(group.done for group in self.paused), phase.start)

    def marks(self, position: int, has_end: bool) -> list[list[int | None]]:
        """For each part of an order, what a run that resumes there would have to search for: the
        rows that it has given in this phase, its next draw, and the rows that it began with."""
        phase = self.phases[-1]
        is_counted = [
            len(groups) > 1 or (has_end and len(phase.entries) == 1)
            for groups in phase.entries
            for _ in groups
        ] + [has_end] * len(self.paused)
        groups = [*phase.groups, *self.paused], [*phase.groups_at(position), *self.paused]
        marks: list[list[int | None]] = []
        for group, later, counted in zip(*groups, is_counted, strict=True):
            if group.remainder:
                is_known = counted or not later.remainder
                length = group.remainder.length() - group.passed if is_known else None
                place = later.passed - group.passed, later.drawn
                marks.append([*(place if later.remainder else (0, group.drawn)), length])
        return marks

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

    def as_saved(self, record: Json, marks: Sequence[Sequence[Any]] = ()) -> "Schedule":
        caches = tuple((str(name), int(rows)) for name, rows in record["caches"])

        def groups(listed: list[Any]) -> list[ShuffleGroup]:
            return [_group(caches, self.seed, *fields) for fields in listed]

        phases = tuple(
            Phase(int(start), list(map(int, weights)), list(map(groups, entries)), epochs)
            for start, weights, entries, epochs in record["phases"]
        )
        paused = tuple(groups(record["resting"]))
        parts = [group.remainder for group in (*phases[-1].groups, *paused) if group.remainder]
        for remainder, (number, draw, length) in zip(parts, marks, strict=bool(marks)):
            remainder.mark(int(number), int(draw))
            if length is not None:
                remainder.mark_end(int(length))
        return replace(self, caches=caches, phases=phases, paused=paused)


def _group(
    known: Sequence[tuple[str, int]],
    seed: int | None,
    number: int,
    drawn: int,
    caches: Sequence[int],
    members: Sequence[int] = (),
) -> ShuffleGroup:
    order = SharedOrder(tuple(known[cache][1] for cache in caches), seed, int(number))
    whole = ShuffleGroup(order, tuple(caches), tuple(caches), int(drawn))
    return whole.part(tuple(members or caches))
