"""Gives a store of format version 1 a journal, so that it can be resumed or added to.

There, words.lmdb held the ledger of inputs and, until sealing, the counts. A row's checksum did
not cover its key, so all is checked against the totals that the ledger does have. Nothing of the
old store is touched: until its manifest is replaced, it is migrated afresh each time.
"""

import json
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash
import zstandard

from mmbpe.corpus.account import Account
from mmbpe.jobs.database import Change, Database, salvage
from mmbpe.jobs.journal import Entry, Journal, Output, rows_of
from mmbpe.kernels.word_counts import WordCounts
from mmbpe.runtime.files import delete, move
from mmbpe.runtime.integrity import Damaged, Json, OutputFile
from mmbpe.runtime.sizes import MIB
from mmbpe.store.layout import CHUNKS, DATABASE, SEALED, SPILLS, STORE, spill_path
from mmbpe.store.words import add_or_spill, spill_words, unpack_words

_KEY_BYTES = {b"b": 18, b"c": 33, b"f": 17, b"p": 17, b"s": 5, b"u": 9}
_BLOCK_HEADER_BYTES = 5  # in the spill that a block came from
_TABLE_BYTES = 16 * MIB
_SEALED_TASK = "sealed"


def migrate(folder: Path, manifest: Json, scratch: Path) -> int:
    """Returns the store's generation. `folder` must have no spills."""
    path = folder / DATABASE
    journal = Journal(folder, STORE)
    for old in journal.files:
        delete(old)
    if manifest["complete"]:
        STORE.check_file(path, manifest["database"]["size"], manifest["database"]["checksum"])
    elif path.exists():
        salvage(path, copy := scratch / DATABASE, STORE)
        path = copy
    elif (folder / CHUNKS).exists():
        raise STORE.damaged(path, "the file is missing")
    if not path.exists():
        return 0
    with Database(path, STORE) as database, journal.in_use(), journal.opened():
        return _Ledger(folder, database).copy_to(journal, scratch)


class _Ledger:
    def __init__(self, folder: Path, database: Database) -> None:
        self._folder, self._database = folder, database

    def copy_to(self, journal: Journal, scratch: Path) -> int:
        """Returns the store's generation."""
        self._require(
            all(_KEY_BYTES.get(key[:1]) == len(key) for key, _ in self._database.items(b""))
        )
        states = [state for _, state in self._records(b"state")]
        self._require(bool(states) or not len(self._database))
        if not states:
            return 0
        (state,) = states
        units = [unit for _, unit in self._records(b"u")]
        self._require(
            [key for key, _ in self._records(b"u")] == [b"u" + _key(u["number"]) for u in units]
        )
        numbers = [unit["number"] for unit in units]

        # The units of a large file, or of a part of a stream, can only be forgotten together.
        firsts: dict[int, Json] = {}
        totals: dict[str, Counter[str]] = defaultdict(lambda: Counter(files=0, digests=0))

        def entries() -> Iterator[Change]:
            for key, file in self._records(b"f"):
                name = file["path"].encode(errors="surrogatepass")
                self._require(key == b"f" + xxhash.xxh3_128_digest(name))
                task = _SEALED_TASK
                if file["number"] >= state["sealed_below"]:
                    self._require(bool(place := bisect_right(numbers, file["number"])))
                    task = str(units[place - 1]["file"])
                    if units[place - 1]["file"] == file["number"]:
                        firsts[file["number"]] = file
                totals[task].update(files=1, digests=file["digest"])
                yield from rows_of([*self._entries(file, task)])

        journal.commit([(sealed := Output(_SEALED_TASK, "", 0, {}), entries())])
        journal.commit([(sealed._replace(facts={"generation": -1, **totals[_SEALED_TASK]}), [])])
        by_file = defaultdict(list)
        for unit in units:
            by_file[unit["file"]].append(unit)
        self._require(by_file.keys() == firsts.keys())
        for number, group in by_file.items():
            output = self._spill(group, firsts[number], state["generation"], scratch)
            output.facts.update(totals[output.task])
            journal.commit([(output, [])])
        journal.write_note(SEALED, {name: state[name] for name in ("generation", "chunks", "read")})
        return int(state["generation"])

    def _entries(self, file: Json, task: str) -> Iterator[Entry]:
        stamp = [] if file["is_stream"] else file["stamp"]
        source = (file["path"], file["size"], stamp, stamp[-1] if stamp else 0)
        result = file["name"] if file["is_stream"] else None
        count, digests, last = 0, 0, (-1, -1)
        for key, piece in self._records(b"p" + _key(file["number"])):
            position, digest = int.from_bytes(key[-8:]), piece["digest"]
            # Positions and starts rise together, and neighbours meet.
            self._require(
                piece["start"] >= last[1]
                and (position > last[0] + 1 or not position or piece["start"] == last[1])
            )
            count, digests, last = count + 1, digests + int(digest, 16), (position, piece["end"])
            place = (piece["start"], piece["end"], piece["recipe"], position)
            yield Entry(*source, *place, position + 1 == file["pieces"], digest, task, result)
        self._require((count, digests % (1 << 128)) == (file["counted"], file["digest"]))
        self._require(file["pieces"] in (None, last[0] + 1))

    def _spill(self, units: list[Json], file: Json, generation: int, scratch: Path) -> Output:
        table, read, word_bytes = WordCounts(_TABLE_BYTES), Account(), 0
        with (draft := scratch / "spill").open("wb") as opened:
            spill = OutputFile(opened)
            for unit in units:
                read.add(Account.from_json(unit["read"]))
                size = 0
                for block in self._blocks(unit["number"]):
                    try:
                        words = unpack_words(zstandard.decompress(block))
                    except (zstandard.ZstdError, MemoryError):
                        raise self._damaged() from None
                    add_or_spill(table, spill, *words)
                    size += len(block) + _BLOCK_HEADER_BYTES
                    word_bytes += words.text_bytes
                self._require(size == unit["spill_bytes"])
            spill_words(table, spill)
        facts = {
            "generation": generation,
            "word_bytes": word_bytes,
            "read": read.to_json(),
            "name": file["name"],
            "part_of": file["path"] if file["is_stream"] or file["pieces"] != 1 else None,
        }
        output = Output(str(file["number"]), spill.checksum(), spill.size, facts)
        (self._folder / SPILLS).mkdir(exist_ok=True)
        move(draft, spill_path(self._folder, output))
        return output

    def _blocks(self, unit: int) -> Iterator[bytes]:
        for partition in range(256):
            prefix = b"b" + bytes([partition]) + _key(unit)
            yield from (block for _, block in self._database.items(prefix))

    def _records(self, prefix: bytes) -> Iterator[tuple[bytes, Any]]:
        for key, value in self._database.items(prefix):
            self._require(value[:8] == xxhash.xxh3_64_digest(value[8:]))
            yield key, json.loads(value[8:])

    def _require(self, holds: bool) -> None:
        if not holds:
            raise self._damaged()

    def _damaged(self) -> Damaged:
        return STORE.damaged(self._folder / DATABASE, "its records do not add up")


def _key(number: int) -> bytes:
    return number.to_bytes(8)
