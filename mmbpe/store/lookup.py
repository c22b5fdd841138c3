"""Looks words up in a finished store: in its database if that can answer, else in its chunks."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from mmbpe.errors import Error
from mmbpe.store.contents import Contents
from mmbpe.store.frequent_words import FrequentWords
from mmbpe.store.store_layout import CHUNKS, MANIFEST
from mmbpe.store.word_index import indexed_count, indexed_ranking
from mmbpe.store.words import HASH_BITS, HashRange, hash_of

Answer = TypeVar("Answer")


def count_word(folder: Path, word: bytes) -> int:
    def ask(store: Contents) -> int:
        if store.database is not None:
            return indexed_count(folder, store.database, word)
        own_hash = HashRange(hash_of(word), HASH_BITS)
        chunks = (chunk for chunk in store.chunks if chunk.hash_range.contains(own_hash))
        return sum(page.count_of(word) for chunk in chunks for page in chunk.read(folder / CHUNKS))

    return _asked(folder, ask) if word else 0


def most_common_words(folder: Path, most: int | None) -> list[tuple[str, int]]:
    def ask(store: Contents) -> list[tuple[int, bytes]]:
        distinct = store.totals["distinct_words"]
        if (wanted := distinct if most is None else min(most, distinct)) <= 0:
            return []
        if store.database and (ranking := indexed_ranking(folder, store.database, wanted)):
            return ranking
        frequent = FrequentWords(wanted)
        for page in store.pages():
            frequent.add((count, word) for _, count, word in frequent.candidates(page))
        return frequent.best()

    return [(word.decode(), count) for count, word in _asked(folder, ask)]


def _asked(folder: Path, ask: Callable[[Contents], Answer]) -> Answer:
    """Readers take no lock, so what looks like damage may be an ingest that replaced the files."""
    while True:
        manifest = _manifest_bytes(folder)
        try:
            return ask(_contents(folder, manifest))
        except Error:
            if _manifest_bytes(folder) == manifest:
                raise


def _manifest_bytes(folder: Path) -> bytes | None:
    try:
        return (folder / MANIFEST).read_bytes()
    except OSError:
        return None  # `Contents.of` says why


@lru_cache(maxsize=8)
def _contents(folder: Path, manifest: bytes | None) -> Contents:
    """Parsing the manifest would cost more than a look-up, so it is done once for each version."""
    return Contents.of(folder, most_files=0)
