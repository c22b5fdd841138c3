"""Which row of which cache stands at each position of a run, through its changes of mix."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from mmbpe.loader.order import deal, shares_of
from mmbpe.loader.strand import JointOrder, Strand
from mmbpe.runtime.arrays import Int64s
from mmbpe.runtime.integrity import Json

_MIXES_KEPT = 8  # only `explain` needs the earlier ones, and a state must stay small


class MixEntry(NamedTuple):
    weight: int
    caches: list[tuple[str, int]]  # each by name, with its rows in an epoch


@dataclass(frozen=True)
class Phase:
    """One mix, from the position `start` on. Its strands are as they stood then.

    The strands of an entry take turns so that all reach their goal together: the end of the epoch
    that each is in, or of `epochs`. After that, they go by their sizes.
    """

    start: int
    weights: list[int]
    entries: list[list[Strand]]
    epochs: int | None = None

    @property
    def strands(self) -> list[Strand]:
        return list(chain.from_iterable(self.entries))

    def locate(self, positions: Int64s) -> tuple[Int64s, Int64s]:
        caches, rows = np.empty_like(positions), np.empty_like(positions)
        dealt = deal(positions - self.start, self.weights)
        for strands, (indices, draws) in zip(self.entries, dealt, strict=True):
            for strand, places, own_draws in self._shared_out(strands, draws):
                if len(own_draws):
                    caches[indices[places]], rows[indices[places]] = strand.locate(own_draws)
        return caches, rows

    def strands_at(self, position: int) -> Iterator[Strand]:
        counts = shares_of(position - self.start, self.weights)
        for strands, count in zip(self.entries, counts, strict=True):
            quotas = self._quotas(strands)
            early = shares_of(min(count, sum(quotas)), quotas)
            late = shares_of(count - sum(early), [strand.size for strand in strands])
            for strand, *taken in zip(strands, early, late, strict=True):
                yield strand.after(sum(taken))

    def end(self, epochs: int) -> int:
        """The position at which as many rows have been read as `epochs` epochs hold."""
        left = [epochs * strand.size - strand.done for strand in self.strands]
        if len(self.entries) == 1:
            left = [max(rows, 0) for rows in left]
        return self.start + max(sum(left), 0)

    def _quotas(self, strands: list[Strand]) -> list[int]:
        if self.epochs is None:
            return [strand.left for strand in strands]
        return [max(self.epochs * strand.size - strand.done, 0) for strand in strands]

    def _shared_out(
        self, strands: list[Strand], draws: Int64s
    ) -> Iterator[tuple[Strand, Int64s | slice, Int64s]]:
        if len(strands) == 1:
            yield strands[0], slice(None), draws
            return
        quotas, sizes = self._quotas(strands), [strand.size for strand in strands]
        early, late = np.flatnonzero(draws < sum(quotas)), np.flatnonzero(draws >= sum(quotas))
        for strand, (indices, own) in zip(strands, deal(draws[early], quotas), strict=True):
            yield strand, early[indices], own
        dealt = deal(draws[late] - sum(quotas), sizes)
        for strand, quota, (indices, own) in zip(strands, quotas, dealt, strict=True):
            yield strand, late[indices], quota + own


@dataclass(frozen=True)
class Schedule:
    """Strands know a cache by its place in `caches`."""

    seed: int | None
    caches: tuple[tuple[str, int], ...] = ()  # all that were ever in the mix
    phases: tuple[Phase, ...] = ()
    resting: tuple[Strand, ...] = ()  # left out for now

    def with_mix(
        self, mix: Sequence[MixEntry], position: int, *, apart: bool, epochs: int | None = None
    ) -> "Schedule":
        """Go on from `position` with another mix. With `apart`, each new cache is a strand."""
        caches = tuple(dict.fromkeys(chain(self.caches, *(entry.caches for entry in mix))))
        numbers = {cache: number for number, cache in enumerate(caches)}
        entry_of = {numbers[cache]: k for k, entry in enumerate(mix) for cache in entry.caches}
        held = [*(self.phases[-1].strands_at(position) if self.phases else ()), *self.resting]
        entries: list[list[Strand]] = [[] for _ in range(len(mix) + 1)]  # the last is for resting
        for strand in held:
            parts: dict[int, list[int]] = {}
            for cache in strand.members:
                parts.setdefault(entry_of.get(cache, -1), []).append(cache)
            for entry, members in parts.items():
                entries[entry].append(strand.only(tuple(members)))

        number = max((strand.order.number for strand in held), default=-1) + 1
        for strands, wanted in zip(entries, mix, strict=False):
            new = [numbers[cache] for cache in wanted.caches if numbers[cache] >= len(self.caches)]
            for group in [(cache,) for cache in new] if apart or not new else [tuple(new)]:
                strands.append(_strand(caches, self.seed, number, 0, group))
                number += 1
        *entries, resting = entries
        weights = [entry.weight for entry in mix]
        phase = Phase(position, weights, entries, epochs if len(mix) == 1 else None)
        earlier = [earlier for earlier in self.phases if earlier.start < position]
        return Schedule(self.seed, caches, (*earlier, phase)[-_MIXES_KEPT:], tuple(resting))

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
        def listed(strands: Sequence[Strand]) -> list[Any]:
            return [
                [strand.order.number, strand.drawn, list(strand.caches)]
                + [list(strand.members)] * (strand.members != strand.caches)
                for strand in strands
            ]

        phases = [
            [phase.start, list(phase.weights), list(map(listed, phase.entries)), phase.epochs]
            for phase in self.phases
        ]
        caches = list(map(list, self.caches))
        return {"caches": caches, "phases": phases, "resting": listed(self.resting)}

    def as_saved(self, record: Json) -> "Schedule":
        caches = tuple((str(name), int(rows)) for name, rows in record["caches"])

        def strands(listed: list[Any]) -> list[Strand]:
            return [_strand(caches, self.seed, *fields) for fields in listed]

        phases = tuple(
            Phase(int(start), list(map(int, weights)), list(map(strands, entries)), epochs)
            for start, weights, entries, epochs in record["phases"]
        )
        return replace(self, caches=caches, phases=phases, resting=(*strands(record["resting"]),))


def _strand(
    known: Sequence[tuple[str, int]],
    seed: int | None,
    number: int,
    drawn: int,
    caches: Sequence[int],
    members: Sequence[int] = (),
) -> Strand:
    order = JointOrder(tuple(known[cache][1] for cache in caches), seed, int(number))
    return Strand(order, tuple(caches), tuple(members or caches), int(drawn))
