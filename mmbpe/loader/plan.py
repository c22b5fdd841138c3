"""The order that the ranks share: the mix it draws from, one rank's place, and the saved state."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from mmbpe.cache.read.token_cache import TokenCache, as_cache, manifest_of
from mmbpe.corpus.shards import Shard, refuse_missing_shards, refuse_repeated_shards
from mmbpe.errors import Error, UsageError, require_at_least
from mmbpe.loader.packing import PackedRows
from mmbpe.loader.rows import BlockRows, DataSplit, Rows, Sample
from mmbpe.loader.schedule import MixEntry, Schedule, integer_weights
from mmbpe.runtime.arrays import Int64s, Integers
from mmbpe.runtime.files import StrPath
from mmbpe.runtime.integrity import Json, json_checksum

Caches: TypeAlias = TokenCache | StrPath | Iterable[TokenCache | StrPath]
Entries: TypeAlias = Caches | Iterable[Caches | tuple[Caches, float]] | Mapping[Any, float]
# Version 1 is an order that the settings alone decide, and version 2 has packing or a new mix.
# Version 3 leaves out rows with no target. It marks the name of each cache that has such rows.
_NEWEST_VERSION = 3
_TARGETS_ONLY = "/targets"
_LAST_POSITION = 1 << 62
_SAMPLES_PLANNED_AT_ONCE = 8192


class Mixture:
    """Caches, grouped into weighted entries. Without weights, all are one entry."""

    def __init__(self, entries: Entries, weights: Iterable[float] | None) -> None:
        entries, weights = _entries_and_weights(entries, weights)
        groups = [_opened(entry) for entry in entries]
        self.caches = [cache for group in groups for cache in group]
        if not self.caches:
            raise UsageError("Loader needs at least one cache.")
        _check_tokenizers(self.caches)
        if weights is None:
            groups, weights = [self.caches], [1]
        self.given_weights = list(weights)
        self.weights = _checked_weights(self.given_weights, len(groups))
        numbers = iter(range(len(self.caches)))
        self.entries = [[next(numbers) for _ in group] for group in groups]
        self.names = _names_of(self.caches)

    def checksum(self, entries: Sequence[Sequence[int]]) -> str:
        """Of the caches with these numbers, grouped in this way."""
        return json_checksum(
            [[manifest_of(self.caches[cache]).identity for cache in entry] for entry in entries]
        )


def _entries_and_weights(
    entries: Any, weights: Iterable[float] | None
) -> tuple[Any, Iterable[float] | None]:
    """The entries and their weights, which may come as a dict or as pairs."""
    if isinstance(weights, Mapping | set | frozenset):
        raise UsageError("weights takes a list. Or give the caches as {cache: weight, ...}.")
    if isinstance(entries, set | frozenset):
        if weights is not None:
            raise UsageError("A set has no order for weights to follow. Give the caches as a list.")
        return [entries], None
    if isinstance(entries, str | os.PathLike):
        return [entries], weights
    if isinstance(entries, Mapping):
        if not all(isinstance(weight, Real) for weight in entries.values()):
            raise UsageError("A dict of caches has a weight for each: {cache: weight, ...}.")
        entries = entries.items()
    entries = list(entries)
    paired = [
        isinstance(entry, tuple | list) and len(entry) == 2 and isinstance(entry[1], Real)
        for entry in entries
    ]
    if not any(paired):
        return entries, weights
    if weights is not None or not all(paired):
        raise UsageError("Give a weight beside every cache, or beside none and all in weights=.")
    return [entry for entry, _ in entries], [weight for _, weight in entries]


def _names_of(caches: Sequence[TokenCache]) -> list[str]:
    """What a state knows each cache by. One that is given twice is two caches to it."""
    names, seen = [], Counter[str]()
    for cache in caches:
        identity = manifest_of(cache).identity[:16]
        names.append(f"{identity}+{seen[identity]}" if seen[identity] else identity)
        seen[identity] += 1
    return names


def _opened(caches: Caches) -> list[TokenCache]:
    if isinstance(caches, TokenCache | str | os.PathLike):
        return [as_cache(caches)]
    if isinstance(caches, Mapping):
        raise UsageError("The caches of one entry have one weight. Give them as a list.")
    opened = [as_cache(cache) for cache in caches]
    if isinstance(caches, set | frozenset):  # whose order differs from rank to rank
        opened.sort(key=lambda cache: manifest_of(cache).identity)
    return opened


def _checked_weights(weights: Sequence[float], sources: int) -> list[int]:
    if len(weights) != sources:
        raise UsageError(f"Give one weight for each of the {sources} caches, not {len(weights)}.")
    if not all(isinstance(weight, Real) and 0 <= float(weight) < math.inf for weight in weights):
        raise UsageError(f"weights must be finite numbers, none negative, not {weights}.")
    if not any(weights):
        raise UsageError("At least one of the weights must be above 0.")
    return integer_weights(weights)


def _check_tokenizers(caches: Sequence[TokenCache]) -> None:
    for cache in caches:
        if cache.fingerprint != caches[0].fingerprint:
            raise Error(
                f"{caches[0].path} and {cache.path} come from different tokenizers, so their ids "
                "cannot be mixed. Encode both with the same one."
            )


def check_shards(caches: Sequence[TokenCache], allow_missing: bool) -> None:
    shards = []
    for place, cache in enumerate(caches):
        if share := manifest_of(cache).shard:
            # Streams have no `job` to tell them apart, so only the same ids again are a repeat.
            content = share["job"] or (manifest_of(cache).identity if len(cache) else place)
            name = str(cache.path)
            shards.append(Shard(name, share["job"], share["index"], share["count"], content))
    refuse_repeated_shards(shards)
    if not allow_missing:
        remedy = "Give the caches of all shards, or pass allow_missing_shards=True."
        refuse_missing_shards(shards, remedy, equally_often=False)


class OrderPlan:
    def __init__(
        self,
        mixture: Mixture,
        block_size: int,
        split: DataSplit,
        seed: int | None,
        packing: str | None,
        require_targets: Sequence[bool],
    ) -> None:
        self.mixture, self.is_packed = mixture, packing is not None
        self._options, self._require_targets = (block_size, split, seed, packing), require_targets
        caches = mixture.caches
        self.rows: Rows = (
            PackedRows(caches, mixture.names, block_size, split, seed, require_targets)
            if packing
            else BlockRows(caches, block_size, split, require_targets)
        )
        self.names = [
            name + _TARGETS_ONLY * skips
            for name, skips in zip(mixture.names, self.rows.skips, strict=True)
        ]
        for entry, weight in zip(mixture.entries, mixture.weights, strict=True):
            is_idle = all(manifest_of(caches[k]).shard and not len(caches[k]) for k in entry)
            if weight and not is_idle and not any(self.rows.sizes[cache] for cache in entry):
                raise self.rows.no_rows(entry[0])
        self._mix = self._mix_of(mixture.entries, mixture.weights)
        if not self._mix:
            raise self.rows.no_rows(0)
        self.rows_per_epoch = sum(rows for entry in self._mix for _, rows in entry.caches)
        self._empty = Schedule(None if packing else seed)  # packed rows come shuffled
        self.first_schedule = self._empty.with_mix(self._mix, 0, separate=self.is_packed)
        self._mix_settings = {
            "caches": mixture.checksum(mixture.entries),
            "weights": mixture.weights,
        }
        self._settings = {
            "block_size": block_size,
            "shuffle": seed is not None,
            "seed": seed,
            "split": split.name,
            "val_fraction": split.val_fraction,
            "packing": packing,
        }

    def state(self, schedule: Schedule, position: int) -> Json:
        is_plain = not self.is_packed and schedule == self.first_schedule
        skips = any(name.endswith(_TARGETS_ONLY) for name, _ in schedule.caches)
        return {
            "version": 3 if skips else 1 if is_plain else 2,
            "position": position,
            "caches": self._mix_settings["caches"],
            "weights": list(self.mixture.weights),
            **self._settings,
            "mix": schedule.to_json(),
        }

    def resumed(
        self, state: Mapping[str, Any], new_mix: bool, epochs: int | None
    ) -> tuple["OrderPlan", Schedule, int]:
        version = state.get("version") if isinstance(state, Mapping) else None
        if isinstance(version, int) and version > _NEWEST_VERSION:
            raise Error(
                f"The state has version {version}, and this mmbpe reads up to version "
                f"{_NEWEST_VERSION}. Upgrade mmbpe."
            )
        if version not in range(1, _NEWEST_VERSION + 1) or "position" not in state:
            raise _not_a_state()
        self._check_settings(state, new_mix)
        plan = self._with_rows_of(state)
        return plan, *plan._place_of(state, epochs)

    def _check_settings(self, state: Mapping[str, Any], new_mix: bool) -> None:
        for name, value in self._settings.items():
            if state.get(name) != value:
                difference = f"{name}: {state.get(name)!r} there, {value!r} here"
                raise _differs(difference, "start without the state")
        if new_mix:
            return
        if state.get("caches") != self._mix_settings["caches"]:
            raise _differs("caches, or in their order or grouping", "pass new_mix=True")
        weights = state.get("weights", ())
        if weights != self.mixture.weights:
            try:
                there = ", ".join(f"{weight / sum(weights):.6g}" for weight in weights)
            except (TypeError, ZeroDivisionError):
                raise _not_a_state() from None
            here = ", ".join(map(str, self.mixture.given_weights))
            raise _differs(
                f"weights: shares of [{there}] there, [{here}] here", "pass new_mix=True"
            )

    def _with_rows_of(self, state: Mapping[str, Any]) -> "OrderPlan":
        """A cache that the state has begun keeps its rows, be they with or without a target."""
        try:
            saved = {name for name, _ in state["mix"]["caches"]} if "mix" in state else None
        except (LookupError, TypeError, ValueError):
            raise _not_a_state() from None
        required = list(self._require_targets)
        for cache, name in enumerate(self.mixture.names):
            if saved is None or name in saved:
                required[cache] &= not self.rows.skips[cache]
            elif name + _TARGETS_ONLY in saved:
                required[cache] = True
        if required == list(self._require_targets):
            return self
        return OrderPlan(self.mixture, *self._options, required)

    def _place_of(self, state: Mapping[str, Any], epochs: int | None) -> tuple[Schedule, int]:
        is_same_mix = all(state.get(name) == value for name, value in self._mix_settings.items())
        try:
            if "mix" in state:
                schedule = self._empty.as_saved(state["mix"])
            else:
                schedule = self._first_schedule_of(state)
            start = schedule.phases[-1].start
        except (LookupError, TypeError, ValueError):
            raise _not_a_state() from None
        position = state["position"]
        if not isinstance(position, int) or not start <= position < _LAST_POSITION:
            raise UsageError(f"The state's position, {position!r}, is not a count of samples.")
        if not is_same_mix:
            return schedule.with_mix(
                self._mix, position, separate=self.is_packed, epochs=epochs
            ), position
        if state["version"] != self.state(schedule, position)["version"]:
            raise _not_a_state()
        return schedule, position

    def _mix_of(self, entries: Sequence[Sequence[int]], weights: Sequence[int]) -> list[MixEntry]:
        """Only the entries and caches that give rows."""
        names, sizes = self.names, self.rows.sizes
        mix = [
            MixEntry(weight, [(names[cache], sizes[cache]) for cache in entry if sizes[cache]])
            for entry, weight in zip(entries, weights, strict=True)
        ]
        return [entry for entry in mix if entry.weight and entry.caches]

    def _first_schedule_of(self, state: Mapping[str, Any]) -> Schedule:
        """The first release saved only a checksum of its caches, so they must be among ours."""
        for entries in self._groupings():
            if self.mixture.checksum(entries) == state["caches"]:
                return self._empty.with_mix(
                    self._mix_of(entries, state["weights"]), 0, separate=False
                )
        raise Error(
            "The state is from a release that did not list its caches. Load it into a Loader made "
            "as that one was, and give that Loader's state_dict() here."
        )

    def _groupings(self) -> Iterator[Sequence[Sequence[int]]]:
        for count in range(len(self.mixture.entries), 0, -1):
            yield self.mixture.entries[:count]
        for count in range(len(self.mixture.caches), 0, -1):
            yield [range(count)]
            yield [[cache] for cache in range(count)]


def _differs(difference: str, remedy: str) -> Error:
    return Error(
        f"The state comes from a Loader that differs in {difference}. "
        f"Make the Loader as it was, or {remedy}."
    )


def _not_a_state() -> UsageError:
    return UsageError("That is not a Loader's state. Give what state_dict() returned.")


class OrderCursor:
    """One rank's place. A position counts the samples of all ranks; an endless run has no `end`."""

    def __init__(
        self, plan: OrderPlan, batch_size: int, rank: int, world_size: int, epochs: int | None
    ) -> None:
        self.batch_size, self.rank, self.world_size = batch_size, rank, world_size
        self.global_batch = self.stride = batch_size * world_size
        self._first_plan, self._epochs = plan, epochs
        self._start(plan, plan.first_schedule, 0, 0)

    def load(self, state: Mapping[str, Any], new_mix: bool = False) -> None:
        plan, schedule, position = self._first_plan.resumed(state, new_mix, self._epochs)
        step = state.get("step", self._steps_in(position))  # 0.2.0 saved none
        require_at_least(0, "The state's step", step)
        self._start(plan, schedule, position, step)

    def state(self, position: int) -> Json:
        if self.end is not None:  # padding takes no place in the order
            position = min(position, max(self.end, self.loaded_at))
        step = self.first_step + self._steps_in(position - self.loaded_at)
        return self.plan.state(self.schedule, position) | {"step": step}

    def seek(self, position: int) -> None:
        self.position = position
        self._planned: list[list[Sample]] = []  # the coming batches, the next one last

    def read(self, boundaries: bool) -> tuple[Integers, ...]:
        """The next batch. There must be one."""
        if not self._planned:
            steps = np.arange(max(_SAMPLES_PLANNED_AT_ONCE // self.batch_size, 1), dtype=np.int64)
            self._planned = self.samples(self._before_end(self.position + steps * self.stride))
            self._planned.reverse()
        batch = self.plan.rows.read(self._planned[-1], self.batch_size, boundaries)
        self._planned.pop()
        self.position += self.stride
        return batch

    def samples(self, steps: Int64s) -> list[list[Sample]]:
        """This rank's, for the steps that begin at these positions. The last may be short."""
        size = self.batch_size
        positions = np.add.outer(steps + self.rank * size, np.arange(size)).ravel()
        caches, rows = self.schedule.locate(self._before_end(positions))
        caches = self._numbers[caches]
        addresses = self.plan.rows.addresses(caches, rows)
        samples = list(zip(caches.tolist(), addresses.tolist(), strict=True))
        return [samples[first : first + size] for first in range(0, len(steps) * size, size)]

    @property
    def is_at_end(self) -> bool:
        return self.end is not None and self.position >= self.end

    def rows_from(self, position: int) -> int:
        assert self.end is not None
        return max(self.end - position, 0)

    def steps_from(self, position: int) -> int:
        return self._steps_in(self.rows_from(position))

    def position_of(self, step: int) -> int:
        if step < self.first_step:
            if self._steps_in(self.loaded_at) != self.first_step:
                raise UsageError(
                    f"Step {step} lies before a change of batch_size or world_size. Make a Loader "
                    "with those of that time."
                )
            return step * self.global_batch
        return self.loaded_at + (step - self.first_step) * self.global_batch

    def _start(self, plan: OrderPlan, schedule: Schedule, position: int, step: int) -> None:
        self.plan, self.schedule = plan, schedule
        self.loaded_at, self.first_step = position, step
        self.end = None if self._epochs is None else schedule.phases[-1].end(self._epochs)
        numbers = {name: number for number, name in enumerate(plan.names)}
        self._numbers = np.array([numbers.get(name, -1) for name, _ in schedule.caches])
        self.seek(position)

    def _steps_in(self, samples: int) -> int:
        return -(-samples // self.global_batch)

    def _before_end(self, positions: Int64s) -> Int64s:
        return positions if self.end is None else positions[positions < self.end]
