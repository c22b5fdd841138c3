"""The work of --keep: the values of one task's documents, in a part that outlasts a kill.

A part has lines of JSON. For each batch, one has the piece's number in the task and, for chats, the
records' numbers; then comes one for each column. Its record, written last, has its checksum.
"""

import json
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mmbpe.cache.columns.values import untagged
from mmbpe.cache.layout import FORMAT
from mmbpe.corpus.batch import KEPT, RECORD, Batch
from mmbpe.corpus.columns import quoted
from mmbpe.corpus.piece import Piece, documents, reporting_progress
from mmbpe.corpus.records import LACKING
from mmbpe.corpus.sources.source import in_turn
from mmbpe.errors import Error
from mmbpe.jobs.journal import recipe_checksum
from mmbpe.runtime.files import atomic_write, explained_os_errors
from mmbpe.runtime.integrity import OutputFile, json_checksum
from mmbpe.version import VERSION

_DOCUMENTS_TO_SHOW_A_COLUMN = 100_000

_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class ColumnPart(NamedTuple):
    name: str
    size: int
    checksum: str
    documents: list[int]  # by piece; chats among them may yet be left out
    kinds: list[list[str]]  # by column
    are_there: list[str]  # the columns that any record has, if only as a null


@dataclass
class ReadColumns:
    names: tuple[str, ...]
    folder: Path
    stops_early: bool  # at a column that the first records lack
    shows_progress: bool = True

    def done_before(self, pieces: list[Piece]) -> ColumnPart | None:
        with suppress(Error):
            part = ColumnPart(**FORMAT.read(self.folder / f"{self._name_of(pieces)}.json")["part"])
            FORMAT.check_file(self.folder / f"{part.name}.part", part.size, part.checksum)
            return part
        return None

    def __call__(self, task: tuple[int, list[Piece]]) -> ColumnPart:
        number, pieces = task
        name, counts = self._name_of(pieces), [0] * len(pieces)
        kinds: list[set[str]] = [set() for _ in self.names]
        are_there: list[str] = []
        with atomic_write(self.folder / f"{name}.part", durable=False) as file:
            out = OutputFile(file)
            for owner, batch in self._batches(pieces):
                ended = batch.size - batch.unfinished  # a document counts where it ends
                counts[owner] += ended
                is_chat = pieces[owner].recipe.parsing.whole_records
                records = batch.columns[RECORD][:ended].tolist() if is_chat else []
                out.write(_dumps([owner, records]).encode() + b"\n")
                for at, column in enumerate(self.names):
                    values = batch.columns[KEPT + column][:ended].tolist()
                    if column not in are_there and values.count(LACKING) < ended:
                        are_there.append(column)
                    out.write(_dumps(untagged(values, kinds[at])).encode() + b"\n")
                if number == 0:  # which may be all of a huge file
                    self.refuse_if_long_lacking(are_there, sum(counts))
        part = ColumnPart(name, out.size, out.checksum(), counts, [*map(sorted, kinds)], are_there)
        with atomic_write(self.folder / f"{name}.json", durable=False) as file:
            file.write(FORMAT.dumps({"part": part._asdict()}))
        return part

    def refuse_if_long_lacking(self, are_there: Container[str], seen: int) -> None:
        lacking = [name for name in self.names if name not in are_there]
        if self.stops_early and lacking and seen >= _DOCUMENTS_TO_SHOW_A_COLUMN:
            raise Error(
                f"None of the first {_DOCUMENTS_TO_SHOW_A_COLUMN:,} documents has a column "
                f"{quoted(lacking[:1])}. Check --keep; `mmbpe peek` shows "
                "the columns. If later ones have it, pass --on-error skip."
            )

    def batches_in(self, part: ColumnPart, column: str) -> Iterator[tuple[int, list[int], Any]]:
        """Each with its piece, its records and its values."""
        path, at = self.folder / f"{part.name}.part", self.names.index(column)
        with explained_os_errors(path), path.open("rb") as file:
            for head, *lines in zip(*[file] * (1 + len(self.names)), strict=True):
                owner, records = json.loads(head)
                yield owner, records, json.loads(lines[at])

    def _batches(self, pieces: list[Piece]) -> Iterator[tuple[int, Batch]]:
        """As `PieceReader` would give them, but with no text gathered, joined or hashed."""
        for owner, piece in enumerate(in_turn(pieces, lambda it: it.source, Piece.first_reads)):
            context, source = piece.context(), piece.source
            context.kept, context.is_for_kept = self.names, True
            advance = context.advance = reporting_progress(piece.size * self.shows_progress)
            context.claims.claim("client", source.memory, f"for fetching {source.name}")
            try:
                with explained_os_errors(source.name):
                    for batch in documents(context):
                        if KEPT + self.names[0] not in batch.columns:
                            raise Error(
                                f"{source.name} holds plain text, which has no columns for --keep. "
                                "Give --format, or leave it out."
                            )
                        yield owner, batch
            except Error:
                source.require_unchanged()  # or that is the likelier cause
                raise
            source.require_unchanged()
            advance(piece.size)

    def _name_of(self, pieces: list[Piece]) -> str:
        """By the files' versions, since a piece's digest need not cover its other columns."""
        places = [
            (it.source.location, it.source.version, it.start, it.end, recipe_checksum(it.recipe))
            for it in pieces
        ]
        return json_checksum([VERSION, self.names, places])
