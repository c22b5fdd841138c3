"""The stores that a tokenizer is trained on, and their chunks as training reads them."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mmbpe.errors import Error, UsageError, warn
from mmbpe.runtime.files import StrPath
from mmbpe.runtime.integrity import Json, json_checksum
from mmbpe.store.chunks import Chunk
from mmbpe.store.layout import MOST_FILES_LISTED, MOST_TEXT_BYTES
from mmbpe.store.store import Store, read_manifest
from mmbpe.store.words import WordList

StoreLike: TypeAlias = Store | StrPath | tuple[Store | StrPath, float]


@dataclass(frozen=True)
class Source:
    """A chunk, with the factor for its counts and what pruning leaves of it."""

    folder: Path
    chunk: Chunk
    factor: int = 1
    above: int = 0  # keeps the words that count more than this,
    ties: int = 0  # and the first this many of those that count just as much

    def read(self) -> Iterator[WordList]:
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


def shared_out(sources: Iterable[Source], workers: int) -> list[list[Source]]:
    """At most one list of sources for each worker, of about equal size."""
    by_size = sorted(sources, key=lambda source: source.chunk.symbols)
    return [by_size[worker::workers] for worker in range(min(workers, len(by_size)))]


class Weighted(NamedTuple):
    store: Store
    weight: Fraction


class Mix:
    """Stores with weights. Counts are multiplied by `scale` too, which keeps them whole."""

    def __init__(self, stores: StoreLike | Iterable[StoreLike]) -> None:
        given = _listed(stores)
        if not given:
            raise UsageError("There is no store to train on. Make one with `mmbpe ingest`.")
        self.parts = [_weighted(store) for store in given]
        self._check_rules()
        self._check_shards()
        self.rules = self.parts[0].store._rules.with_tokens(
            token for store, _ in self.parts for token in store._rules.added_tokens
        )
        if any(
            set(store._rules.added_tokens) != set(self.rules.added_tokens)
            for store, _ in self.parts
        ):
            warn(
                "The stores have different special or added tokens. Where one was not cut out of "
                "the text, merges may be learned from it."
            )
        self.defaults: Json = self.parts[0].store._settings["defaults"]
        self.scale = math.lcm(*(weight.denominator for _, weight in self.parts))
        self.sources = [
            Source(store._chunk_folder, chunk, int(weight * self.scale))
            for store, weight in self.parts
            for chunk in store._chunks
            if chunk.distinct_words
        ]
        self.text_bytes = sum(source.chunk.word_bytes * source.factor for source in self.sources)
        if not self.sources:
            raise Error("The stores are empty: they hold no text to train on. Ingest some first.")
        if self.text_bytes > MOST_TEXT_BYTES:
            raise Error(
                "The weighted counts add up to more than 64 bits hold. Use smaller weights, "
                "with fewer decimals."
            )

    @property
    def identity(self) -> str:
        """Equal for mixes with the same words and weights."""
        return json_checksum([(source.chunk.checksum, source.factor) for source in self.sources])

    @property
    def cutoff(self) -> Fraction | None:
        """The highest weighted count at which any imported words were cut, if some were."""
        cutoffs = [(store._cutoff, weight) for store, weight in self.parts]
        return max((cutoff * weight for cutoff, weight in cutoffs if cutoff), default=None)

    def describe(self) -> list[Json]:
        """For each store, what it takes to make it again, and its share of the weighted text."""
        return [
            {
                "path": str(store.path),
                "weight": float(weight),
                "share": float(
                    weight * self.scale * sum(c.word_bytes for c in store._chunks) / self.text_bytes
                ),
                "documents": store.documents,
                "bytes": store.bytes,
                "words": store.words,
                "distinct_words": store.distinct_words,
                "settings": store._settings,
                "inputs": _inputs_of(store, MOST_FILES_LISTED // len(self.parts)),
            }
            for store, weight in self.parts
        ]

    def _check_rules(self) -> None:
        first = self.parts[0].store
        for store, _ in self.parts:
            if not store._rules.splits_like(first._rules):
                raise Error(
                    f"The stores have different splitting rules: {first.path} has "
                    f"{first._rules.describe()}, and {store.path} has {store._rules.describe()}. "
                    "Ingest them with the same --pattern or --template."
                )

    def _check_shards(self) -> None:
        jobs: dict[tuple[str | None, int], list[tuple[int, Store]]] = defaultdict(list)
        for store, _ in self.parts:
            if shard := store._settings["reading"]["shard"]:
                jobs[store._shard_of, shard[1]].append((shard[0], store))
        for (_, count), shards in jobs.items():
            seen = set()
            for index, store in shards:
                content = [chunk.checksum for chunk in store._chunks if chunk.words]
                if (mark := (index, *(content or [str(store._folder.resolve())]))) in seen:
                    raise Error(
                        f"Shard {index}/{count} is repeated ({store.path}). Give each shard once."
                    )
                seen.add(mark)
            # The shards of two streams look like one job, in which every shard comes twice.
            times = Counter(index for index, _ in shards)
            most = max(times.values())
            if missing := [f"{index}/{count}" for index in range(count) if times[index] < most]:
                raise Error(
                    f"Shards are missing beside {shards[0][1].path}: {', '.join(missing[:10])}"
                    f"{' and more' if missing[10:] else ''}. Give the stores of all {count} "
                    "shards, made from the same inputs and options."
                )


def _inputs_of(store: Store, most_files: int) -> Json:
    inputs: Json = read_manifest(store._folder)["inputs"]
    return inputs | {"files": inputs["files"][:most_files]}


def _listed(stores: Any) -> list[StoreLike]:
    if isinstance(stores, Mapping):
        return list(stores.items())
    is_pair = isinstance(stores, tuple) and len(stores) == 2 and hasattr(stores[1], "__float__")
    return [stores] if is_pair or isinstance(stores, str | os.PathLike) else list(stores)


def _weighted(given: StoreLike) -> Weighted:
    store: Store | StrPath
    weight: object = 1
    if isinstance(given, tuple):
        store, weight = given
    elif (
        isinstance(given, str) and ":" in os.path.splitdrive(given)[1] and not os.path.exists(given)
    ):
        store, _, weight = given.rpartition(":")
    else:
        store = given
    try:
        exact = Fraction(str(weight))
    except (ValueError, ZeroDivisionError):
        exact = Fraction(0)
    if exact <= 0:
        raise UsageError(
            f"The weight of {os.fspath(store)} must be a number above 0, not {weight!r}."
        )
    if float(simple := exact.limit_denominator()) == float(exact):
        exact = simple  # the float 1 / 3 means a third
    # A store may have grown since its object was made, so it is opened anew.
    opened = Store.open(store)
    opened.path = store.path if isinstance(store, Store) else opened.path
    return Weighted(opened, exact)
