"""The work of `ingest --group-by`: one spill, with a section for each value."""

import shutil
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, BinaryIO

import numpy as np

from mmbpe.corpus.batch import BATCH_BYTES, GROUP, PIECE, Batch, batch_of, batch_spans
from mmbpe.corpus.piece import Piece
from mmbpe.errors import Error
from mmbpe.kernels.word_counts import WordCounts
from mmbpe.runtime.arrays import bounds_of
from mmbpe.runtime.budget import table_memory
from mmbpe.runtime.integrity import Json, OutputFile
from mmbpe.runtime.sizes import MIB
from mmbpe.store.word_counting import CountWords
from mmbpe.store.word_spills import spill_words

MOST_GROUPS = 4096

_MOST_WAITING_BYTES = 64 * MIB
_BYTES_PER_DOCUMENT = 48  # of its object, while it waits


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
    """One table serves all values in turn. Texts wait until their value has the most of them."""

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
                while waiting > (0 if len(batch.data) > 4 * BATCH_BYTES else room):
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
