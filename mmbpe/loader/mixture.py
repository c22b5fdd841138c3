"""The mixes that a user asks for: caches with their weights, and a schedule of changes."""

import math
import os
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, pairwise
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

from mmbpe.cache.read.token_cache import TokenCache, as_cache, manifest_of
from mmbpe.corpus.shards import Shard, refuse_missing_shards, refuse_repeated_shards
from mmbpe.corpus.sources.remote.addresses import is_address, without_secrets
from mmbpe.errors import Error, UsageError
from mmbpe.loader.schedule import integer_weights
from mmbpe.runtime.files import StrPath
from mmbpe.runtime.integrity import json_checksum
from mmbpe.runtime.threads import map_in_threads

Caches: TypeAlias = TokenCache | StrPath | Iterable[TokenCache | StrPath]
Entries: TypeAlias = Caches | Iterable[Caches | tuple[Caches, float]] | Mapping[Any, float]
LAST_POSITION = 1 << 62


class OpenCaches:
    """A path that several mixes of a schedule name is opened once."""

    def __init__(self, storage_options: Mapping[str, Any] | None) -> None:
        self._storage_options = storage_options
        self._by_path: dict[StrPath, TokenCache] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenCaches, (None,)  # all is open by then

    def of(self, cache: TokenCache | StrPath) -> TokenCache:
        if not isinstance(cache, str | os.PathLike):
            return as_cache(cache)
        if cache not in self._by_path:
            self._by_path[cache] = as_cache(cache, self._storage_options)
        return self._by_path[cache]

    def open_addresses(self, entries: Iterable[Any]) -> None:
        """The first makes the connection, and the others, such as its shards, go together."""
        lists = (entry if isinstance(entry, list | tuple) else [entry] for entry in entries)
        addresses = [*dict.fromkeys(filter(is_address, chain.from_iterable(lists)))]
        deque(chain(map(self.of, addresses[:1]), map_in_threads(self.of, addresses[1:], 16)), 0)


class Mixture:
    """Caches, grouped into weighted entries. Without weights, all are one entry."""

    def __init__(
        self, entries: Entries, weights: Iterable[float] | None, opened: OpenCaches
    ) -> None:
        entries, weights = _entries_and_weights(entries, weights)
        self.opened = opened
        opened.open_addresses(entries)
        groups = self.given_entries = [_opened(entry, opened) for entry in entries]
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
        self.settings = {"caches": self.checksum(self.entries), "weights": self.weights}

    def checksum(self, entries: Sequence[Sequence[int]]) -> str:
        """Of the caches with these numbers, grouped in this way."""
        return json_checksum(
            [[manifest_of(self.caches[cache]).identity for cache in entry] for entry in entries]
        )


class Stage(NamedTuple):
    """A mix, and the count of tokens from which it holds."""

    tokens: int
    start: int  # the position of the first row that begins at or after that count
    mixture: Mixture


def stages_of(
    first: Mixture, schedule: Mapping[Any, Any] | None, block_size: int, allow_missing_shards: bool
) -> list[Stage]:
    """The first mix, and each that differs from the one before it."""
    if not isinstance(schedule, Mapping | None):
        raise UsageError(
            "schedule takes a dict of token counts and mixes, such as {9e9: {web: 0.3, maths: "
            f"0.7}}}}, not a {type(schedule).__name__}."
        )
    _check_shards(first.caches, allow_missing_shards)
    stages = [Stage(0, 0, first)]
    for key, mix in (schedule or {}).items():
        tokens = _checked_tokens(key)
        with naming_stage(tokens):
            mixture = _scheduled_mixture(mix, first)
            _check_tokenizers([first.caches[0], *mixture.caches])
            _check_shards(mixture.caches, allow_missing_shards)
        stages.append(Stage(tokens, -(-tokens // block_size), mixture))
    stages.sort(key=lambda stage: stage.tokens)
    changes = []
    for before, stage in pairwise(stages):
        if before.start == stage.start:
            raise UsageError(
                f"The schedule's changes at {before.tokens:,} and {stage.tokens:,} tokens fall on "
                f"the same row of {block_size:,} tokens, so the first would give no row. The keys "
                "count the tokens of all ranks, not steps."
            )
        if before.mixture.settings != stage.mixture.settings:
            changes.append(stage)
    return [stages[0], *changes]


@contextmanager
def naming_stage(tokens: int) -> Iterator[None]:
    """Tell in an error which mix of the schedule it is about."""
    try:
        yield
    except Error as error:
        if tokens:
            error.args = (f"In the schedule, at {tokens:,} tokens: {error}",)
        raise


def _quoted(value: object) -> str:
    """It may be a cache's link, in the wrong place."""
    return without_secrets(repr(value), {})


def _checked_tokens(key: Any) -> int:
    is_count = isinstance(key, Real) and not isinstance(key, bool)
    if is_count and key == 0:
        raise UsageError(
            "The schedule has a mix at 0 tokens, so the Loader's first argument would give no row. "
            "Give that mix as the first argument, and only the changes in the schedule."
        )
    # A product of floats, such as 0.07 * 1e5, may miss a whole number by a hair.
    if not is_count or not 1 <= key < LAST_POSITION or abs(key - round(key)) > 1e-3:
        raise UsageError(
            "A key of the schedule is a whole count of the tokens of all ranks, from 1 to "
            f"{LAST_POSITION:.1e}, such as 9e9 or round(0.9 * total), not {_quoted(key)}."
        )
    tokens: int = round(key)
    return tokens


def _scheduled_mixture(mix: Any, first: Mixture) -> Mixture:
    """Bare weights are for the entries of the first mix."""
    if isinstance(mix, TokenCache | str | os.PathLike | Mapping | set | frozenset):
        return Mixture(mix, None, first.opened)
    if not isinstance(mix, Iterable):
        raise UsageError(
            f"A mix is {{cache: weight, ...}}, caches, or a list of weights, not {mix!r}."
        )
    items = list(mix)
    if any(isinstance(item, Real) for item in items):
        return Mixture(first.given_entries, items, first.opened)
    return Mixture(items, None, first.opened)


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


def _opened(caches: Caches, known: OpenCaches) -> list[TokenCache]:
    if isinstance(caches, TokenCache | str | os.PathLike):
        return [known.of(caches)]
    if isinstance(caches, Mapping):
        raise UsageError("The caches of one entry have one weight. Give them as a list.")
    if not isinstance(caches, Iterable):
        raise UsageError(f"Give a cache, its path, or a list of those, not {caches!r}.")
    opened = [known.of(cache) for cache in caches]
    if isinstance(caches, set | frozenset):  # whose order differs from rank to rank
        opened.sort(key=lambda cache: manifest_of(cache).identity)
    return opened


def _checked_weights(weights: Sequence[float], sources: int) -> list[int]:
    if len(weights) != sources:
        raise UsageError(f"Give one weight for each of the {sources} caches, not {len(weights)}.")
    if not all(isinstance(weight, Real) and 0 <= float(weight) < math.inf for weight in weights):
        raise UsageError(f"weights must be finite numbers, none negative, not {_quoted(weights)}.")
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


def _check_shards(caches: Sequence[TokenCache], allow_missing: bool) -> None:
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
