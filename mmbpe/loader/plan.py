"""The order that the ranks share: its rows, its mixes, and the saved state."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from mmbpe.cache.read.token_cache import manifest_of
from mmbpe.errors import Error, UsageError
from mmbpe.loader.mixture import LAST_POSITION, Mixture, Stage, naming_stage
from mmbpe.loader.packing import PackedRows
from mmbpe.loader.rows import BlockRows, DataSplit, Rows
from mmbpe.loader.schedule import MIXES_KEPT, MixEntry, Schedule
from mmbpe.runtime.integrity import Json, json_checksum

# Version 1 is an order that the settings alone decide, and version 2 has packing or a new mix.
# Version 3 leaves out rows with no target. It marks the name of each cache that has such rows.
# It also lists the changes that a schedule has made.
_NEWEST_VERSION = 3
_TARGETS_ONLY = "/targets"


class Place(NamedTuple):
    """Where a run starts or resumes."""

    schedule: Schedule
    stage: int  # the one that the schedule's last phase follows
    position: int


class OrderPlan:
    def __init__(
        self,
        stages: Sequence[Stage],
        block_size: int,
        split: DataSplit,
        seed: int | None,
        packing: str | None,
        require_targets: Mapping[str, bool],
    ) -> None:
        self.stages, self.starts = stages, [stage.start for stage in stages]
        self.block_size, self.is_packed = block_size, packing is not None
        self._options = block_size, split, seed, packing
        by_name = {
            name: cache
            for stage in reversed(stages)
            for name, cache in zip(stage.mixture.names, stage.mixture.caches, strict=True)
        }
        names = list(dict.fromkeys(name for stage in stages for name in stage.mixture.names))
        self.caches = [by_name[name] for name in names]  # of all stages
        self._numbers = {name: number for number, name in enumerate(names)}
        self._require_targets = dict(require_targets)
        required = [require_targets[name] for name in names]
        self.rows: Rows = (
            PackedRows(self.caches, names, block_size, split, seed, required)
            if packing
            else BlockRows(self.caches, block_size, split, required)
        )
        self.names = [
            name + _TARGETS_ONLY * skips for name, skips in zip(names, self.rows.skips, strict=True)
        ]
        self.mixes = [self._checked_mix(stage) for stage in stages]
        self._empty = Schedule(None if packing else seed)  # packed rows come shuffled
        self.first_schedule = self.changed(self._empty, 0, 0, None)
        # By stage: a checksum of it and of all before it.
        self._checksums = list(
            accumulate(
                stages,
                lambda past, stage: json_checksum([past, stage.start, stage.mixture.settings])[:16],
                initial="",
            )
        )[1:]
        self._settings = {
            "block_size": block_size,
            "shuffle": seed is not None,
            "seed": seed,
            "split": split.name,
            "val_fraction": split.val_fraction,
            "packing": packing,
        }

    def caches_of(self, stage: int) -> dict[str, int]:
        """By name, the rows of those that it draws from."""
        return {name: rows for entry in self.mixes[stage] for name, rows in entry.caches}

    def changed(
        self, schedule: Schedule, stage: int, position: int, epochs: int | None
    ) -> Schedule:
        """With the mix of that stage from `position` on."""
        mix = self.mixes[stage]
        return schedule.with_mix(mix, position, separate=self.is_packed, epochs=epochs)

    def past(self, stage: int) -> list[list[Any]]:
        """What a state records of the stages up to this one. The later ones are free to change."""
        stages = range(stage + 1)[-MIXES_KEPT:] if stage else ()
        return [[self.starts[number], self._checksums[number]] for number in stages]

    def state(self, place: Place) -> Json:
        schedule, stage, position = place
        is_plain = not self.is_packed and schedule == self.first_schedule
        skips = any(name.endswith(_TARGETS_ONLY) for name, _ in schedule.caches)
        mixture = self.stages[stage].mixture
        state = {
            "version": 3 if skips or stage else 1 if is_plain else 2,
            "position": position,
            "caches": mixture.settings["caches"],
            "weights": list(mixture.weights),
            **self._settings,
            "mix": schedule.to_json(),
        }
        return state | {"schedule": self.past(stage)} if stage else state

    def resumed(
        self, state: Mapping[str, Any], new_mix: bool, epochs: int | None
    ) -> tuple["OrderPlan", Place]:
        version = state.get("version") if isinstance(state, Mapping) else None
        if isinstance(version, int) and version > _NEWEST_VERSION:
            raise Error(
                f"The state has version {version}, and this mmbpe reads up to version "
                f"{_NEWEST_VERSION}. Upgrade mmbpe."
            )
        if version not in range(1, _NEWEST_VERSION + 1) or "position" not in state:
            raise _not_a_state()
        for name, value in self._settings.items():
            if state.get(name) != value:
                difference = f"{name}: {state.get(name)!r} there, {value!r} here"
                raise _differs(difference, "start without the state")
        position = state["position"]
        if not isinstance(position, int) or not 0 <= position < LAST_POSITION:
            raise _not_a_position(position)
        try:
            stage = self._stage_of(state, new_mix)
            plan = self._with_rows_of(state, stage)
            return plan, plan._place_of(state, stage, epochs)
        except Error:
            raise
        except (LookupError, TypeError, ValueError, ZeroDivisionError):
            raise _not_a_state() from None

    def _stage_of(self, state: Mapping[str, Any], new_mix: bool) -> int:
        """A change at the state's very position may have been made, or be still to come."""
        before = max(bisect_left(self.starts, state["position"]) - 1, 0)
        at = bisect_right(self.starts, state["position"]) - 1
        for stage in (before, at):
            if not self._difference(state, stage):
                return stage
        if not new_mix:
            raise _differs(self._difference(state, before), "pass new_mix=True")
        return at

    def _difference(self, state: Mapping[str, Any], stage: int) -> str:
        """Between the state's past and the stages up to this one. Empty if there is none."""
        theirs, ours = state.get("schedule", []), self.past(stage)
        mixture = self.stages[stage].mixture
        if theirs != ours and (theirs or not self._was_changed_by_hand(state, stage)):
            return f"its schedule so far: {self._schedule_difference(theirs, ours)}"
        if state.get("caches") != mixture.settings["caches"]:
            return "caches, or in their order or grouping"
        weights = state.get("weights", ())
        if weights != mixture.weights:
            shares = ", ".join(f"{weight / sum(weights):.6g}" for weight in weights)
            given = ", ".join(map(str, mixture.given_weights))
            return f"weights: shares of [{shares}] there, [{given}] here"
        return ""

    def _schedule_difference(self, theirs: list[list[Any]], ours: list[list[Any]]) -> str:
        def changes(past: list[list[Any]]) -> str:
            counts = " and ".join(f"{start * self.block_size:,}" for start, _ in past if start)
            return f"at {counts} tokens" if counts else "never"

        if changes(theirs) != changes(ours):
            return f"the mix changed {changes(theirs)} there, and {changes(ours)} here"
        start = next(own[0] for own, other in zip(ours, theirs, strict=True) if own != other)
        tokens = self.stages[self.starts.index(start)].tokens
        which = f"the mix at {tokens:,} tokens" if start else "the first mix"
        earlier = ", or an earlier one" if 0 < start == ours[0][0] else ""
        return f"the caches or weights of {which}{earlier}"

    def _was_changed_by_hand(self, state: Mapping[str, Any], stage: int) -> bool:
        """Whether `new_mix` made the very changes of these stages, as far as the state recalls."""
        if "mix" not in state:
            return False
        schedule = self._empty.as_saved(state["mix"])
        theirs = [
            (phase.start, weight, {schedule.caches[k] for group in groups for k in group.members})
            for phase in schedule.phases
            for weight, groups in zip(phase.weights, phase.entries, strict=True)
        ]
        return theirs == [
            (self.starts[number], entry.weight, set(entry.caches))
            for number in range(stage + 1)[-MIXES_KEPT:]
            for entry in self.mixes[number]
        ]

    def _with_rows_of(self, state: Mapping[str, Any], stage: int) -> "OrderPlan":
        """A cache that the state has begun keeps its rows, be they with or without a target."""
        if "mix" in state:
            saved = {name for name, _ in state["mix"]["caches"]}
        else:
            saved = {name for past in self.stages[: stage + 1] for name in past.mixture.names}
        required = dict(self._require_targets)
        for name, cache in self._numbers.items():
            if name in saved:
                required[name] &= not self.rows.skips[cache]
            elif name + _TARGETS_ONLY in saved:
                required[name] = True
        if required == self._require_targets:
            return self
        return OrderPlan(self.stages, *self._options, required)

    def _place_of(self, state: Mapping[str, Any], stage: int, epochs: int | None) -> Place:
        if "mix" in state:
            schedule = self._empty.as_saved(state["mix"], state.get("marks", ()))
        else:
            schedule = self._first_schedule_of(state, stage)
        place = Place(schedule, stage, state["position"])
        if place.position < schedule.phases[-1].start:
            raise _not_a_position(place.position)
        settings = self.stages[stage].mixture.settings
        if any(state.get(name) != value for name, value in settings.items()):
            return place._replace(schedule=self.changed(schedule, stage, place.position, epochs))
        is_scheduled = stage or "schedule" in state
        if not is_scheduled and state["version"] != self.state(place)["version"]:
            raise _not_a_state()
        return place

    def _checked_mix(self, stage: Stage) -> list[MixEntry]:
        mixture, rows = stage.mixture, self.rows
        with naming_stage(stage.tokens):
            for entry, weight in zip(mixture.entries, mixture.weights, strict=True):
                caches = [mixture.caches[cache] for cache in entry]
                numbers = [self._numbers[mixture.names[cache]] for cache in entry]
                is_idle = all(manifest_of(cache).shard and not len(cache) for cache in caches)
                if weight and not is_idle and not any(rows.sizes[number] for number in numbers):
                    raise rows.no_rows(numbers[0])
            if not (mix := self._mix_of(mixture, mixture.entries, mixture.weights)):
                raise rows.no_rows(self._numbers[mixture.names[0]])
        return mix

    def _mix_of(
        self, mixture: Mixture, entries: Sequence[Sequence[int]], weights: Sequence[int]
    ) -> list[MixEntry]:
        """Only the entries and caches that give rows."""
        numbers = [self._numbers[name] for name in mixture.names]
        caches = [(self.names[number], self.rows.sizes[number]) for number in numbers]
        mix = [
            MixEntry(weight, [caches[cache] for cache in entry if caches[cache][1]])
            for entry, weight in zip(entries, weights, strict=True)
        ]
        return [entry for entry in mix if entry.weight and entry.caches]

    def _first_schedule_of(self, state: Mapping[str, Any], stage: int) -> Schedule:
        """The first release saved only a checksum of its caches, so they must be among ours."""
        for *_, mixture in self.stages[: stage + 1]:
            for entries in _groupings(mixture):
                if mixture.checksum(entries) == state["caches"]:
                    mix = self._mix_of(mixture, entries, state["weights"])
                    return self._empty.with_mix(mix, 0, separate=False)
        raise Error(
            "The state is from a release that did not list its caches. Load it into a Loader made "
            "as that one was, and give that Loader's state_dict() here."
        )


def _groupings(mixture: Mixture) -> Iterator[Sequence[Sequence[int]]]:
    for count in range(len(mixture.entries), 0, -1):
        yield mixture.entries[:count]
    for count in range(len(mixture.caches), 0, -1):
        yield [range(count)]
        yield [[cache] for cache in range(count)]


def _not_a_position(position: Any) -> UsageError:
    return UsageError(f"The state's position, {position!r}, is not a count of samples.")


def _differs(difference: str, remedy: str) -> Error:
    return Error(
        f"The state comes from a Loader that differs in {difference}. "
        f"Make the Loader as it was, or {remedy}."
    )


def _not_a_state() -> UsageError:
    return UsageError("That is not a Loader's state. Give what state_dict() returned.")
