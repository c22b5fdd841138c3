"""All that decides the order that the ranks share, and how a saved state is matched against it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mmbpe.cache.read.token_cache import manifest_of
from mmbpe.errors import Error, UsageError
from mmbpe.loader.mixture import Mixture
from mmbpe.loader.packing import PackedRows
from mmbpe.loader.rows import BlockRows, DataSplit, Rows
from mmbpe.loader.schedule import MixEntry, Schedule
from mmbpe.runtime.integrity import Json

# Version 1 is an order that the settings alone decide, and version 2 has packing or a new mix.
# Version 3 leaves out rows with no target. It marks the name of each cache that has such rows.
_NEWEST_VERSION = 3
_TARGETS_ONLY = "/targets"
_LAST_POSITION = 1 << 62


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
