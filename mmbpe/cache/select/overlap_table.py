"""A table of what to look for in documents: runs of ids, and phrases. It lies in files.

A worker holds about four bytes for each run: its sieve and its tag (see `kernels/ngrams.py`). The
ids stay on disk, where the few runs that pass both are compared with them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import repeat
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from mmbpe.kernels.ngrams import TAG_BITS, RunSet, Sieve, run_hashes
from mmbpe.kernels.phrases import Phrases, TokenWriter
from mmbpe.runtime.arrays import Int64s, bounds_of, view
from mmbpe.runtime.files import delete
from mmbpe.runtime.sizes import MIB

Ids = NDArray[np.uint32]

_PLACE_BITS = 24  # a run's place is sorted along with its hash, in the low bits
_MOST_IDS = 1 << _PLACE_BITS
_PLACE = np.uint64(_MOST_IDS - 1)
_RANGE_BITS = 4  # the hashes are sorted a sixteenth at a time
_MOST_BUCKET_BITS = 20
_SIEVE_BITS_OF_AN_ID, _BLOCK_WORDS = 12, 1 << 14
_MOST_PHRASE_MEMORY = 12 * MIB
_MEMORY_OF_A_PHRASE = 48  # besides three times its length


@dataclass
class Table:
    """Add to it while it `has_room`, and `finish` it. Then each worker gets a copy to search."""

    prefix: Path  # of its files
    length: int  # of a run
    spellings: Path  # from `write_spellings`
    _ids: int = 0
    _runs: int = 0
    _phrase_memory: int = 0

    def has_room(self, ids: int) -> bool:
        """It is the same in any budget, so that a hit counts for the same item."""
        return self._ids + ids <= _MOST_IDS and self._phrase_memory < _MOST_PHRASE_MEMORY

    @property
    def is_empty(self) -> bool:
        return not self._runs and not self._phrase_memory

    @property
    def memory(self) -> int:
        """What searching it takes."""
        runs = 8 * self._sieve_words + (4 << self._bucket_bits) + 2 * self._runs
        return runs + self._phrase_memory + 4 * self.spellings.stat().st_size

    def add_runs(self, ids: Ids, starts: Int64s, bounds: Int64s, items: Int64s) -> None:
        """The runs at `starts`, in texts with these `bounds` that belong to these `items`."""
        if not len(starts):
            return
        hashes = view(run_hashes(ids, self.length), np.uint64)
        keys = np.sort(hashes[starts] & ~_PLACE | starts.astype(np.uint64))
        # A run that recurs is kept once, so that no range of hashes grows far beyond its share.
        alike = np.flatnonzero((keys[1:] ^ keys[:-1]) <= _PLACE)
        first, second = (hashes[keys[alike + each] & _PLACE] for each in (0, 1))
        keys = np.delete(keys, alike[first == second] + 1) + np.uint64(self._ids)
        cuts = keys.searchsorted(
            np.arange(1, 1 << _RANGE_BITS, dtype=np.uint64) << 64 - _RANGE_BITS
        )
        for number, part in enumerate(np.split(keys, cuts)):
            self._append(f"keys-{number}", part)
        self._append("ids", ids)
        self._append("starts", (bounds[:-1] + self._ids).astype(np.uint32))
        self._append("items", items)
        self._ids += len(ids)
        self._runs += len(keys)

    def add_phrases(self, phrases: list[bytes], items: list[int]) -> None:
        self._append("phrases", np.frombuffer(text := b"".join(phrases), np.uint8))
        self._append("phrase-lengths", np.array([*map(len, phrases)], np.uint32))
        self._append("phrase-items", np.array(items, np.int64))
        self._phrase_memory += 3 * len(text) + _MEMORY_OF_A_PHRASE * len(phrases)

    def finish(self) -> None:
        if self._runs:
            self._write_sieve()
            self._write_buckets()

    def _write_sieve(self) -> None:
        blocks = repeat(np.zeros(_BLOCK_WORDS, np.uint64), self._sieve_words // _BLOCK_WORDS)
        sieve = Sieve(self.length, blocks, self._sieve_words)
        with self._opened("ids") as file:
            for first in range(0, self._ids, _BLOCK_WORDS):
                sieve.add(view(_read(file, first, _BLOCK_WORDS + self.length), np.uint32))
        self._append("sieve", view(sieve.words, np.uint64))

    def _write_buckets(self) -> None:
        shift, done = 64 - self._bucket_bits, 0
        buckets = np.arange(1 << self._bucket_bits - _RANGE_BITS, dtype=np.uint64) << shift
        for number in range(1 << _RANGE_BITS):
            keys = np.fromfile(path := self._path(f"keys-{number}"), np.uint64)
            delete(path)
            keys.sort()
            starts = keys.searchsorted(buckets | np.uint64(number << 64 - _RANGE_BITS))
            self._append("buckets", (starts + done).astype("<u4"))
            self._append("tags", (keys >> shift - TAG_BITS).astype("<u2"))
            self._append("places", (keys & _PLACE).astype("<u4"))
            done += len(keys)
        self._append("buckets", np.array([done], "<u4"))

    def items_in(self, ids: Ids, bounds: Int64s) -> Int64s:
        """For each document, the first item found in it, or -1."""
        items = np.full(len(bounds) - 1, -1, np.int64)
        if self._phrase_memory:
            found = view(self._phrases.find(ids, bounds), np.int32)
            if (is_hit := found >= 0).any():
                items[is_hit] = self._mapped("phrase-items", np.int64)[found[is_hit]]
        if self._runs and (hits := dict(self._confirmed(ids, bounds))):
            places = np.array([*hits.values()], np.uint32)
            texts = self._mapped("starts", np.uint32).searchsorted(places, "right") - 1
            items[[*hits]] = self._mapped("items", np.int64)[texts]
        return items

    def _confirmed(self, ids: Ids, bounds: Int64s) -> Iterator[tuple[int, int]]:
        """Each document that has a run, with the place of its first among the table's ids."""
        found = view(self._run_set.candidates(ids), np.int32).reshape(-1, 3)
        documents = bounds.searchsorted(found[:, 0], "right") - 1
        is_inside = found[:, 0] + self.length <= bounds[documents + 1]
        found, documents = found[is_inside], documents[is_inside]
        if not len(found):
            return
        ends = [*np.flatnonzero(np.diff(documents)) + 1, len(found)]
        with self._opened("places") as places, self._opened("ids") as own:

            def place_among(candidates: NDArray[np.int32]) -> int | None:
                for start, low, high in map(np.ndarray.tolist, candidates):
                    run = ids[start : start + self.length].tobytes()
                    for entry in range(low, high):
                        place = int.from_bytes(_read(places, entry, 1), "little")
                        if _read(own, place, self.length) == run:
                            return place
                return None

            for first, end in zip([0, *ends], ends, strict=False):
                if (place := place_among(found[first:end])) is not None:
                    yield int(documents[first]), place

    @cached_property
    def _run_set(self) -> RunSet:
        buckets, tags = (self._path(name).read_bytes() for name in ("buckets", "tags"))
        with self._path("sieve").open("rb") as file:
            blocks = iter(partial(file.read, 8 * _BLOCK_WORDS), b"")
            words = (view(block, np.uint64) for block in blocks)
            return RunSet(self.length, Sieve(self.length, words, self._sieve_words), buckets, tags)

    @cached_property
    def _phrases(self) -> Phrases:
        bounds = bounds_of(np.fromfile(self._path("phrase-lengths"), np.uint32), np.uint32)
        with self.spellings.open("rb") as file:
            id_bounds, spellings = np.load(file), file.read()
        return Phrases(
            self._path("phrases").read_bytes(), bounds, TokenWriter(spellings, id_bounds)
        )

    @property
    def _bucket_bits(self) -> int:
        return min(max(self._runs.bit_length() - 3, _RANGE_BITS), _MOST_BUCKET_BITS)

    @property
    def _sieve_words(self) -> int:
        return (self._ids * _SIEVE_BITS_OF_AN_ID // (64 * _BLOCK_WORDS) + 1) * _BLOCK_WORDS

    def _path(self, name: str) -> Path:
        return Path(f"{self.prefix}-{name}")

    def _append(self, name: str, array: NDArray[Any]) -> None:
        with self._path(name).open("ab") as file:
            file.write(array.data)

    def _opened(self, name: str) -> BinaryIO:
        return self._path(name).open("rb", buffering=0)

    def _mapped(self, name: str, dtype: type[np.integer[Any]]) -> NDArray[Any]:
        return np.memmap(self._path(name), dtype, "r")


def write_spellings(tokens: list[bytes], path: Path) -> None:
    with path.open("wb") as file:
        np.save(file, bounds_of([*map(len, tokens)], np.uint32))
        file.write(b"".join([*tokens, bytes(16)]))


def _read(file: BinaryIO, first: int, count: int) -> bytes:
    """Some items of four bytes."""
    file.seek(4 * first)
    return file.read(4 * count)
