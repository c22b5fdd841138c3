"""What a `Loader` draws from: the blocks of several caches, grouped into weighted sources."""

import math
import os
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import NamedTuple, TypeAlias

import numpy as np

from mmbpe.cache.read.token_cache import TokenCache, as_cache, manifest_of, runs_of
from mmbpe.errors import Error, UsageError
from mmbpe.jobs.shards import Shard, refuse_missing_shards, refuse_repeated_shards
from mmbpe.loader.dataset import blocks_in
from mmbpe.loader.order import deal, shuffled, whole_weights
from mmbpe.runtime.arrays import Int64s, bounds_of
from mmbpe.runtime.files import StrPath
from mmbpe.runtime.sizes import counted

Caches: TypeAlias = TokenCache | StrPath | Iterable[TokenCache | StrPath]


class DataSplit(NamedTuple):
    name: str  # "train" or "val"
    val_fraction: float

    def token_range(self, cache: TokenCache) -> range:
        """Validation takes the last documents of a cache: at least one, and never all."""
        held_out = math.ceil(round(len(cache) * self.val_fraction, 6))
        boundary = runs_of(cache).document_start(len(cache) - min(held_out, max(len(cache) - 1, 0)))
        return range(boundary) if self.name == "train" else range(boundary, len(cache.tokens))


class Mixture:
    """Numbers the blocks of all caches in a row, and says which one each sample is."""

    def __init__(
        self,
        caches: Caches | Iterable[Caches],
        weights: Iterable[float] | None,
        block_size: int,
        split: DataSplit,
    ) -> None:
        entries = [caches] if isinstance(caches, str | os.PathLike) else caches
        groups = [_opened(entry) for entry in entries]
        self.caches = [cache for group in groups for cache in group]
        if not self.caches:
            raise UsageError("Loader needs at least one cache.")
        _check_tokenizers(self.caches)
        if weights is None:
            groups, weights = [self.caches], [1]
        self.identities = [[manifest_of(cache).identity for cache in group] for group in groups]
        self.weights = _checked_weights(list(weights), len(groups))

        ranges = [split.token_range(cache) for cache in self.caches]
        self._block_size = block_size
        self._first_tokens = np.array([tokens.start for tokens in ranges], np.int64)
        self._bounds = bounds_of([blocks_in(len(part), block_size) for part in ranges], np.int64)
        group_bounds = self._bounds[bounds_of(list(map(len, groups)), np.int64)].tolist()
        self._sources: list[range] = []
        self._source_weights: list[int] = []
        for number, (group, weight) in enumerate(zip(groups, self.weights, strict=True)):
            blocks = range(group_bounds[number], group_bounds[number + 1])
            if weight and blocks:
                self._sources.append(blocks)
                self._source_weights.append(weight)
            elif weight and not all(manifest_of(cache).shard and not len(cache) for cache in group):
                raise _too_short(group[0], block_size, split)
        if not self._sources:
            raise _too_short(self.caches[0], block_size, split)
        self.blocks = sum(map(len, self._sources))

    def locate(self, positions: Int64s, seed: int | None) -> tuple[Int64s, Int64s]:
        """For each position in the global order, its cache's number and its first token there."""
        blocks = np.empty_like(positions)
        for number, (indices, draws) in enumerate(deal(positions, self._source_weights)):
            source = self._sources[number]
            if seed is not None:
                draws = shuffled(draws, len(source), seed, number)
            blocks[indices] = source.start + draws % len(source)
        caches = self._bounds.searchsorted(blocks, "right") - 1
        offsets = (blocks - self._bounds[caches]) * self._block_size
        return caches, self._first_tokens[caches] + offsets


def _opened(caches: Caches) -> list[TokenCache]:
    if isinstance(caches, TokenCache | str | os.PathLike):
        return [as_cache(caches)]
    return [as_cache(cache) for cache in caches]


def _checked_weights(weights: Sequence[float], sources: int) -> list[int]:
    if len(weights) != sources:
        raise UsageError(f"Give one weight for each of the {sources} caches, not {len(weights)}.")
    if not all(isinstance(weight, Real) and 0 <= float(weight) < math.inf for weight in weights):
        raise UsageError(f"weights must be finite numbers, none negative, not {weights}.")
    if not any(weights):
        raise UsageError("At least one of the weights must be above 0.")
    return whole_weights(weights)


def _too_short(cache: TokenCache, block_size: int, split: DataSplit) -> Error:
    part = f"The {split.name} split of " if split.val_fraction else ""
    return Error(
        f"{part}{cache.path} has {counted(len(split.token_range(cache)), 'token')}, and one block "
        f"needs {block_size + 1:,}. Lower block_size{part and ' or change val_fraction'}."
    )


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
