"""The work of ingest: one task's text, split into words and counted into a spill."""

import shutil
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import IO, Any, BinaryIO, ClassVar

import numpy as np

from mmbpe.corpus.account import Account
from mmbpe.corpus.audit import unbalanced
from mmbpe.corpus.batch import BATCH_BYTES, COUNT, GROUP, PIECE, Batch, batch_of, batch_spans
from mmbpe.corpus.piece import Piece, PieceReader
from mmbpe.errors import Error
from mmbpe.jobs.work import Work
from mmbpe.kernels.word_counts import WordCounts
from mmbpe.pretokenize.cuts import Cutter
from mmbpe.pretokenize.rules import SplitRules
from mmbpe.pretokenize.splitter import Splitter
from mmbpe.runtime.arrays import Int32s, Int64s, bounds_of
from mmbpe.runtime.budget import table_memory
from mmbpe.runtime.files import Sink
from mmbpe.runtime.integrity import Json, OutputFile
from mmbpe.runtime.sizes import MIB, format_size
from mmbpe.store.layout import MOST_WORD_BYTES
from mmbpe.store.words import WordList, add_or_spill, spill_words

_MOST_TABLE_BYTES = 128 * MIB  # a larger table saves little, and misses the processor's caches
MOST_GROUPS = 4096

_MOST_WAITING_BYTES = 64 * MIB
_BYTES_PER_DOCUMENT = 48  # of its object, while it waits


class WordLimitCutter(Cutter):
    """Refuses a word that is past the limit as it passes, since no budget would do for it."""

    def follow_word(self, size: int, window: bytes, name: str) -> int:
        bounds = self.splitter.split(window, np.array([0, len(window)], np.int32)).bounds
        if size + int(bounds[:2][-1]) > MOST_WORD_BYTES:
            raise _too_long(name, window)
        return size + len(window) if len(bounds) == 2 else 0


def _too_long(name: str, word: bytes) -> Error:
    return Error(
        f"{name} has a word with {word[:20].decode(errors='ignore')!r} that is longer than the "
        f"limit of {format_size(MOST_WORD_BYTES)}. Use a --pattern that splits it, or "
        "--max-doc-chars."
    )


def _check_words(name: str, data: bytes, bounds: Int32s) -> None:
    if len(data) > MOST_WORD_BYTES and (sizes := np.diff(bounds)).max() > MOST_WORD_BYTES:
        raise _too_long(name, data[bounds[sizes.argmax()] :])


@dataclass
class CountWords(Work[Json]):
    """A result has the `documents` and the `word_bytes` that were counted."""

    splitter: Splitter
    generation: int  # of the chunks that the counts are yet to join
    part_bytes: ClassVar[int] = 24 * MIB

    def run(self, batches: Iterable[Batch], pieces: Sequence[Piece], out: OutputFile) -> Json:
        table = WordCounts(min(table_memory(), _MOST_TABLE_BYTES))
        word_bytes = documents = 0
        for batch in batches:
            word_bytes += self.add(batch, pieces[batch.columns[PIECE][0]].source.name, table, out)
            documents += batch.size - batch.continued
        spill_words(table, out)
        return {"word_bytes": word_bytes, "documents": documents}

    def join(self, parts: Iterable[tuple[BinaryIO, Json]], piece: Piece, out: OutputFile) -> Json:
        """Spills end to end are a spill."""
        totals = {"word_bytes": 0, "documents": 0}
        for spill, counted in parts:
            shutil.copyfileobj(spill, out, MIB)
            totals = {name: total + counted[name] for name, total in totals.items()}
        return totals

    def describe(self, result: Json, read: PieceReader) -> tuple[Json, list[Any]]:
        account, pieces = Account(), read.pieces
        for each in read.accounts:
            account.add(each)
        first = pieces[0]
        if (counted := result.pop("documents")) != (taken := account.documents + account.entries):
            raise unbalanced(f"{taken:,} documents of {first.source.name} gave {counted:,}")
        is_of_one_source = first.source.is_stream or not first.is_alone
        facts = {
            "generation": self.generation,
            **result,
            "read": account.to_json(),
            "files": sum(piece.index == 0 for piece in pieces),
            "digests": sum(int(digest, 16) for digest in read.digests),
            "name": first.source.name,
            "part_of": first.source.location if is_of_one_source else None,
        }
        return facts, [piece.source.name if piece.source.is_stream else None for piece in pieces]

    def add(self, batch: Batch, name: str, table: WordCounts, spill: Sink) -> int:
        """Count a batch from the input `name`. Returns the bytes of its words."""
        scanner = self.splitter.lone_scanner
        if scanner and COUNT not in batch.columns:
            texts = self.splitter.unsplit(
                batch.data, batch.offsets, True, continued=batch.continued
            )
            data, bounds = texts.data, texts.bounds
            if len(data) > MOST_WORD_BYTES:  # so may one of its words be
                _check_words(name, *self._words_of(batch)[:2])
            while (fitted := table.add_texts(data, bounds, scanner)) < len(bounds) - 1:
                spill_words(table, spill)
                bounds = bounds[fitted:]
            return len(data)
        data, bounds, counts = self._words_of(batch)
        _check_words(name, data, bounds)
        add_or_spill(table, spill, data, bounds, counts)
        return len(data) if counts is None else WordList(data, bounds, counts).text_bytes

    @cached_property
    def _token_splitter(self) -> Splitter:
        return Splitter(SplitRules(added_tokens=self.splitter.rules.added_tokens))

    def _words_of(self, batch: Batch) -> tuple[bytes, Int32s, Int64s | None]:
        if COUNT not in batch.columns:
            words = self.splitter.split(batch.data, batch.offsets, continued=batch.continued)
            return words.data, words.bounds, None
        # Imported words are taken as they are, but for the special and added tokens in them.
        words = self._token_splitter.split(batch.data, batch.offsets)
        parts = np.diff(words.run_ends[words.document_ends - 1], prepend=0)
        listed = WordList(words.data, words.bounds, np.repeat(batch.columns[COUNT], parts))
        return listed.where(listed.counts > 0)


@dataclass
class _Group:
    waiting: list[bytes] = field(default_factory=list)
    waiting_bytes: int = 0
    runs: "array[int]" = field(default_factory=lambda: array("q"))  # the start and end of each
    documents: int = 0
    bytes: int = 0
    word_bytes: int = 0


def refuse_too_many_groups(groups: int, name: str) -> None:
    if groups > MOST_GROUPS:
        raise Error(
            f"With {name}, the column of --group-by has more than {MOST_GROUPS:,} values, which is "
            "the limit. Choose a column with fewer, such as the language."
        )


class CountGroups(CountWords):
    """For `--group-by`: one spill, with a section for each value.

    One table serves all values in turn. Texts wait until their value has the most of them.
    """

    def run(self, batches: Iterable[Batch], pieces: Sequence[Piece], out: OutputFile) -> Json:
        room = min(table_memory() // 2, _MOST_WAITING_BYTES)
        table = WordCounts(room)
        groups: dict[str, _Group] = defaultdict(_Group)
        waiting = 0
        with tempfile.TemporaryFile(dir=self.scratch) as runs:
            for batch in batches:
                name = pieces[batch.columns[PIECE][0]].source.name
                waiting += _share_out(batch, groups)
                refuse_too_many_groups(len(groups), name)
                # A word that may be past the limit is counted while its file is known.
                is_long = np.diff(batch.offsets).max() > 4 * BATCH_BYTES
                while waiting > (0 if is_long else room):
                    fullest = max(groups.values(), key=lambda group: group.waiting_bytes)
                    waiting -= fullest.waiting_bytes
                    self._count_waiting(fullest, table, runs, name)
            for group in groups.values():
                self._count_waiting(group, table, runs, pieces[-1].source.name)
            return _write_sections(groups, runs, out)

    def join(self, parts: Iterable[tuple[BinaryIO, Json]], piece: Piece, out: OutputFile) -> Json:
        """The section of a value is its sections of all the parts, end to end."""
        groups: dict[str, _Group] = defaultdict(_Group)
        with tempfile.TemporaryFile(dir=self.scratch) as runs:
            for spill, counted in parts:
                before = runs.tell()
                shutil.copyfileobj(spill, runs, MIB)
                for value, (start, end, word_bytes, documents, size) in counted["groups"].items():
                    group = groups[value]
                    group.runs.extend((before + start, before + end))
                    group.word_bytes += word_bytes
                    group.documents += documents
                    group.bytes += size
                refuse_too_many_groups(len(groups), piece.source.name)
            return _write_sections(groups, runs, out)

    def _count_waiting(self, group: _Group, table: WordCounts, runs: IO[bytes], name: str) -> None:
        start, texts = runs.seek(0, 2), group.waiting
        for first, stop in batch_spans(bounds_of([*map(len, texts)], np.int64)):
            group.word_bytes += self.add(batch_of(texts[first:stop]), name, table, runs)
        spill_words(table, runs)
        group.runs.extend((start, runs.tell()))
        group.waiting, group.waiting_bytes = [], 0


def _share_out(batch: Batch, groups: dict[str, _Group]) -> int:
    """Returns the memory that this adds."""
    values = batch.columns[GROUP]
    for value, text in zip(values.tolist(), batch.documents(), strict=True):
        group = groups[value]
        group.waiting.append(text)
        group.waiting_bytes += len(text) + _BYTES_PER_DOCUMENT
        group.documents += 1
        group.bytes += len(text)
    groups[values[0]].documents -= batch.continued
    return len(batch.data) + _BYTES_PER_DOCUMENT * batch.size


def _write_sections(groups: dict[str, _Group], runs: IO[bytes], file: OutputFile) -> Json:
    """Returns the facts of the counts."""
    sections = {}
    for value, group in groups.items():
        start = file.size
        for block in _blocks(runs, group.runs):
            file.write(block)
        sections[value] = [start, file.size, group.word_bytes, group.documents, group.bytes]
    word_bytes = sum(group.word_bytes for group in groups.values())
    documents = sum(group.documents for group in groups.values())
    return {"word_bytes": word_bytes, "documents": documents, "groups": sections}


def _blocks(file: IO[bytes], bounds: Sequence[int]) -> Iterator[bytes]:
    for start, end in zip(bounds[::2], bounds[1::2], strict=True):
        file.seek(start)
        yield from (file.read(min(MIB, end - position)) for position in range(start, end, MIB))
