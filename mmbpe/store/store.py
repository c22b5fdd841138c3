"""Reads a finished store: the public `Store`, `info`, `verify`, and exports of its counts.

A word is looked up in the store's database if that can answer, else in its chunks.
"""

import json
import operator
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import BinaryIO, TypeVar

from mmbpe.corpus.outputs.destination import AnyDestination, Destination
from mmbpe.errors import Error, UsageError, warn
from mmbpe.jobs import JOURNAL
from mmbpe.pretokenize.rules import in_words
from mmbpe.runtime.files import StrPath, user_path
from mmbpe.runtime.integrity import Json, faults_of
from mmbpe.runtime.sizes import counted
from mmbpe.store.contents import Contents
from mmbpe.store.layout import CHUNKS, DATABASE, MANIFEST, STORE
from mmbpe.store.word_index import FrequentWords, indexed_count, indexed_ranking
from mmbpe.store.words import HASH_BITS, HashRange, hash_of

Answer = TypeVar("Answer")
_BREAKS_A_LINE = re.compile(rb"[\t\n\r\0]")


@dataclass(frozen=True, kw_only=True)
class Store:
    """The word counts of a corpus, as `mmbpe.ingest` leaves them on disk. It serves as a path.

    >>> store = mmbpe.ingest(texts=["a cat, a cat"], output="cats.store", pattern="gpt2")
    >>> store.documents, store.bytes, store.words, store.distinct_words
    (1, 12, 5, 4)
    """

    path: Path
    documents: int
    bytes: int  # of text
    words: int
    distinct_words: int
    skipped: int  # bad records
    _folder: Path = field(repr=False)  # absolute

    @classmethod
    def open(cls, path: StrPath) -> "Store":
        """Open a store for reading. Nothing in it is written or locked.

        >>> mmbpe.Store.open("cats.store").words
        5
        """
        contents = Contents.of(path)
        return cls(path=user_path(path), _folder=contents.folder, **contents.totals)

    def count(self, word: str) -> int:
        """How often a word stands in the corpus, spelled as it was split: with its space, if any.

        >>> store.count(" cat"), store.count("cat")
        (2, 0)
        """
        if not isinstance(word, str):
            raise UsageError(f"count takes a word as a string, not {type(word).__name__}.")
        return _count_word(self._folder, word.encode(errors="surrogatepass"))

    def most_common(self, n: int | None = None) -> list[tuple[str, int]]:
        """The `n` most frequent words with their counts, or all. Ties come in a fixed order.

        >>> store.most_common(1)
        [(' cat', 2)]
        """
        return _most_common_words(self._folder, None if n is None else operator.index(n))

    def __fspath__(self) -> str:
        return os.fspath(self._folder)


def _count_word(folder: Path, word: bytes) -> int:
    def ask(store: Contents) -> int:
        if store.database is not None:
            return indexed_count(folder, store.database, word)
        own_hash = HashRange(hash_of(word), HASH_BITS)
        chunks = (chunk for chunk in store.chunks if chunk.hash_range.contains(own_hash))
        return sum(page.count_of(word) for chunk in chunks for page in chunk.read(folder / CHUNKS))

    return _asked(folder, ask) if word else 0


def _most_common_words(folder: Path, most: int | None) -> list[tuple[str, int]]:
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


def describe_store(path: Path) -> Json:
    store = Contents.of(path)
    files = [*path.glob("*.lmdb"), *(path / CHUNKS / chunk.name for chunk in store.chunks)]
    return {
        **({} if store.group is None else {"group": store.group}),
        **store.totals,
        **store.read.describe(),
        "replaced": store.read.replaced,
        "longest_word": max((chunk.longest_word for chunk in store.chunks), default=0),
        "splitting": in_words(store.rules),
        **store.rules.token_lists(),
        "files": store.inputs["count"],
        "reading": store.settings["reading"],
        "inputs": store.inputs["files"],
        "disk_bytes": sum(file.stat().st_size for file in files if file.is_file()),
    }


def verify_store(path: Path) -> list[Error]:
    """An error for each damaged file."""
    from mmbpe.jobs.database import verify_rows  # which is slow to import

    store = Contents.of(path)
    database = store.database or store.ledger or {}
    checks: list[Callable[[], object]] = [
        partial(STORE.check_file, path / DATABASE, database["size"], database["checksum"])
    ]
    checks += [partial(chunk.check, path / CHUNKS) for chunk in store.chunks]
    if store.database and store.group is None:
        checks.append(partial(verify_rows, path / JOURNAL, STORE))
    return faults_of(checks)


def export_store(
    store: Contents, format: str, path: AnyDestination, *, inexact: bool = False
) -> None:
    left_out: list[int] = []
    write = partial(_write_tsv, store, inexact, left_out) if format == "tsv" else None
    Destination.of(path).write_file(write or partial(_write_json, store))
    if any(left_out):
        distinct, occurrences = left_out
        share = occurrences / store.totals["words"]
        warn(
            f"Left out {counted(distinct, 'distinct word')} ({share:.1%} of all words) with a tab, "
            "a line end or a NUL, which TSV cannot hold. --format json keeps every word."
        )


def _write_json(store: Contents, file: BinaryIO) -> None:
    file.write(b"{")
    for number, page in enumerate(store.pages()):
        counts = dict(zip(map(bytes.decode, page.words()), page.counts.tolist(), strict=True))
        members = json.dumps(counts, ensure_ascii=False, separators=(",\n", ": "))[1:-1]
        file.write(f"{',' if number else ''}\n{members}".encode())
    file.write(b"\n}\n")


def _write_tsv(store: Contents, inexact: bool, left_out: list[int], file: BinaryIO) -> None:
    """SentencePiece's TSV has no escapes, so it cannot hold a word that would break a line."""
    distinct = occurrences = 0
    for page in store.pages():
        lines = []
        for word, count in zip(page.words(), page.counts.tolist(), strict=True):
            if not _BREAKS_A_LINE.search(word):
                lines.append(b"%b\t%d\n" % (word, count))
            elif inexact:
                distinct, occurrences = distinct + 1, occurrences + count
            else:
                raise Error(
                    f"{store.folder} has words with a tab, a line end or a NUL, which TSV "
                    "cannot hold. --format json keeps them, and --inexact leaves them out."
                )
        file.write(b"".join(lines))
    left_out[:] = distinct, occurrences
