"""The stores that a tokenizer is trained on, and their chunks, with their weights."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from decimal import Context
from fractions import Fraction
from functools import cached_property, reduce
from itertools import chain, islice, pairwise
from operator import mul
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from mmbpe.corpus.shards import Shard, refuse_missing_shards, refuse_repeated_shards
from mmbpe.errors import Error, UsageError, warn
from mmbpe.pretokenize.rules import contrasted
from mmbpe.runtime.arrays import Int64s
from mmbpe.runtime.files import StrPath, user_path
from mmbpe.runtime.integrity import Json, json_checksum
from mmbpe.runtime.pool.pool import Pool
from mmbpe.store.chunks import Chunk
from mmbpe.store.contents import Contents
from mmbpe.store.layout import CHUNKS, MOST_FILES_LISTED, MOST_TEXT_BYTES
from mmbpe.store.store import Store
from mmbpe.store.words import WordList
from mmbpe.tokenizer.conventions import Conventions

Item = TypeVar("Item")

_One: TypeAlias = StrPath | tuple[StrPath, float]
Stores: TypeAlias = _One | Iterable[_One] | Mapping[Any, float]

_FLOAT_ERROR = Fraction(1, 10**14)
_MOST_DIGITS, _LEAST_DIGITS = 12, 4  # of a weight that has to be rounded
_BALANCE_STEPS = 1000  # a balancing weight is 1 or more, so this rounds it by 0.05% at most


@dataclass(frozen=True)
class WeightedChunk:
    """A chunk, with the factor for its counts and what pruning leaves of it."""

    folder: Path
    chunk: Chunk
    factor: int = 1
    above: int = 0  # keeps the words that count more than this,
    ties: int = 0  # and the first this many of those that count just as much
    text: int = 0  # parity-aware BPE counts each language, and each parallel text, by itself
    pages: range | None = None  # if only some are meant

    def read(self) -> Iterator[WordList]:
        pages = self.pages or range(self.chunk.pages)
        return islice(self._all_pages(), pages.start, pages.stop)

    def divided(self, parts: int) -> list["WeightedChunk"]:
        """Into stretches of whole pages, as many as `parts` if it has enough."""
        if (parts := min(parts, self.chunk.pages)) <= 1:
            return [self]
        bounds = [self.chunk.pages * part // parts for part in range(parts + 1)]
        return [replace(self, pages=range(*ends)) for ends in pairwise(bounds)]

    def _all_pages(self) -> Iterator[WordList]:
        ties = self.ties
        for page in self.chunk.read(self.folder):
            page = page._replace(counts=page.counts * self.factor)
            if self.above:
                keep = page.counts > self.above
                tied = np.flatnonzero(page.counts == self.above)[:ties]
                keep[tied] = True
                ties -= len(tied)
                page = page.where(keep)
            yield page


def chunks_of(store: Contents, factor: int) -> list[WeightedChunk]:
    chunks = (chunk for chunk in store.chunks if chunk.distinct_words)
    return [WeightedChunk(store.folder / CHUNKS, chunk, factor) for chunk in chunks]


def shared_out(
    items: Iterable[Item], workers: int, source_of: Callable[[Item], WeightedChunk]
) -> list[list[Item]]:
    """At most one list of items for each worker, with sources of about equal size."""
    by_size = sorted(items, key=lambda item: source_of(item).chunk.symbols)
    return [by_size[worker::workers] for worker in range(min(workers, len(by_size)))]


class Part(NamedTuple):
    name: str  # the path as it was given
    store: Contents
    weight: Fraction

    @property
    def text_bytes(self) -> int:
        return sum(chunk.word_bytes for chunk in self.store.chunks)


class Mix:
    """Counts are multiplied by `scale` as well as by their weight, which keeps them whole."""

    def __init__(self, stores: Stores, balance: float | None = None, *, weigh: bool = True) -> None:
        """Without `weigh`, the weights are kept for another use and every count stays as it is."""
        given = _listed(stores)
        if not given:
            raise UsageError("There is no store to train on. Make one with `mmbpe ingest`.")
        self.parts = [_opened(store, MOST_FILES_LISTED // len(given)) for store in given]
        self.given_weights = [part.weight for part in self.parts]
        if not weigh:
            self.parts = [part._replace(weight=Fraction(1)) for part in self.parts]
        if balance is not None:
            self.parts = _balanced(self.parts, balance)
        _check_rules(self.parts)
        _check_shards(self.parts)
        first = self.parts[0].store
        tokens = [part.store.rules.added_tokens for part in self.parts]
        self.rules = first.rules.with_tokens(token for some in tokens for token in some)
        templated = [part.store for part in self.parts if part.store.settings.get("conventions")]
        self.defaults: Json = [*templated, first][0].settings["defaults"]
        self.parts = _within_64_bits(self.parts)
        self.scale = math.lcm(*(part.weight.denominator for part in self.parts))
        self.sources = [source for part in self.parts for source in self.sources_of(part)]
        self.text_bytes = sum(source.chunk.word_bytes * source.factor for source in self.sources)
        if not self.sources:
            raise Error("The stores are empty: they hold no text to train on. Ingest some first.")
        if self.text_bytes > MOST_TEXT_BYTES:
            raise Error(
                "The weighted counts add up to more than 64 bits hold. Use smaller weights, "
                "that lie closer together."
            )

    @cached_property
    def conventions(self) -> Conventions:
        """Those of the first store that was made with a template."""
        given = [(name, store.settings.get("conventions")) for name, store, _ in self.parts]
        templated = [(name, record) for name, record in given if record]
        if any(record != templated[0][1] for _, record in templated):
            warn(
                "The stores were made with different templates. The roles, chat template and "
                f"post-processor are those of {templated[0][0]}."
            )
        return Conventions.from_json(templated[0][1]) if templated else Conventions()

    @property
    def identity(self) -> str:
        """Equal for mixes with the same words and weights."""
        return json_checksum([(source.chunk.checksum, source.factor) for source in self.sources])

    @property
    def cutoff(self) -> Fraction | None:
        """The highest weighted count at which any imported words were cut, if some were."""
        cutoffs = [(part.store.read.cutoff, part.weight) for part in self.parts]
        return max((cutoff * weight for cutoff, weight in cutoffs if cutoff), default=None)

    @property
    def symbols(self) -> int:
        return sum(source.chunk.symbols for source in self.sources)

    def sources_of(self, part: Part) -> list[WeightedChunk]:
        return chunks_of(part.store, int(part.weight * self.scale))

    def share_of(self, part: Part) -> Fraction:
        """Of the weighted text."""
        return part.weight * self.scale * part.text_bytes / self.text_bytes

    def describe(self) -> list[Json]:
        """For each store, what it takes to make it again."""
        return [
            {
                "path": part.name,
                "weight": float(part.weight),
                "share": float(self.share_of(part)),
                **part.store.totals,
                "settings": part.store.settings,
                "inputs": part.store.inputs,
            }
            for part in self.parts
        ]


def summed_in_shares(
    count: Callable[[list[WeightedChunk]], Int64s], sources: list[WeightedChunk], pool: Pool
) -> Int64s:
    """The sum of what each worker counts in its share of the sources."""
    shares = shared_out(sources, pool.shares.workers, lambda source: source)
    return reduce(np.add, (counts for _, counts in pool.map(count, shares)))


def _balanced(parts: list[Part], alpha: float) -> list[Part]:
    """With shares in proportion to weight times bytes ** alpha. The largest keeps its weight."""
    if not 0 <= alpha <= 1:
        raise UsageError(
            f"--balance must be from 0, for equal shares, to 1, for shares by size, not {alpha}."
        )
    largest = max(1, *(part.text_bytes for part in parts))
    gains = [(largest / (part.text_bytes or largest)) ** (1 - float(alpha)) for part in parts]
    return [
        part._replace(weight=part.weight * Fraction(round(gain * _BALANCE_STEPS), _BALANCE_STEPS))
        for part, gain in zip(parts, gains, strict=True)
    ]


def _check_rules(parts: list[Part]) -> None:
    first_name, first, _ = parts[0]
    for name, store, _ in parts:
        if not store.rules.splits_like(first.rules):
            one, other = contrasted(first.rules, store.rules)
            raise Error(
                f"The stores have different splitting rules: {first_name} ({one}) and "
                f"{name} ({other}). Ingest them with the same --pattern or --template."
            )
    if len({frozenset(part.store.rules.added_tokens) for part in parts}) > 1:
        warn(
            "The stores have different special or added tokens. Where one was not cut out of "
            "the text, merges may be learned from it."
        )


def _within_64_bits(parts: list[Part]) -> list[Part]:
    """The parts, with their weights rounded if the counts would overflow at the exact ones."""
    sizes = [part.text_bytes for part in parts]
    exact = [part.weight for part in parts]
    rounded = (
        [Fraction(Context(digits).divide(each.numerator, each.denominator)) for each in exact]
        for digits in range(_MOST_DIGITS, _LEAST_DIGITS - 1, -1)
    )
    for weights in chain([exact], rounded):
        scale = math.lcm(*(weight.denominator for weight in weights))
        if sum(map(mul, sizes, weights)) * scale <= MOST_TEXT_BYTES:
            return [part._replace(weight=w) for part, w in zip(parts, weights, strict=True)]
    return parts


def _check_shards(parts: list[Part]) -> None:
    shards = []
    for name, store, _ in parts:
        if share := store.settings["reading"]["shard"]:
            words = tuple(chunk.checksum for chunk in store.chunks if chunk.words)
            content = words or store.folder.resolve()  # empty stores are all alike
            shards.append(Shard(name, store.shard_of, share[0], share[1], content))
    refuse_repeated_shards(shards)
    remedy = "Give the stores of all shards, made from the same inputs and options."
    refuse_missing_shards(shards, remedy, equally_often=True)


def _listed(stores: Any) -> list[_One]:
    if isinstance(stores, Mapping):
        return list(stores.items())
    is_pair = isinstance(stores, tuple) and len(stores) == 2 and hasattr(stores[1], "__float__")
    return [stores] if is_pair or isinstance(stores, str | os.PathLike) else list(stores)


def _opened(given: _One, most_files: int) -> Part:
    path: StrPath
    weight: object = 1
    if isinstance(given, tuple):
        path, weight = given
    elif isinstance(given, str) and _ends_in_weight(given):
        path, _, weight = given.rpartition(":")
    else:
        path = given
    name = os.fspath(path.path if isinstance(path, Store) else path)
    try:
        exact = Fraction(str(weight))
    except (ValueError, ZeroDivisionError):
        exact = Fraction(0)
    if exact <= 0:
        raise UsageError(f"The weight of {name} must be a number above 0, not {weight!r}.")
    if abs((simple := exact.limit_denominator()) - exact) <= exact * _FLOAT_ERROR:
        exact = simple  # the float 1 / 3 means a third, and 1 - 0.7 three tenths
    return Part(name, Contents.of(path, most_files), exact)


def _ends_in_weight(text: str) -> bool:
    return ":" in os.path.splitdrive(text)[1] and not os.path.exists(user_path(text))
