"""Spools what can be read only once into small files, each of which is a piece."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from itertools import chain, count
from pathlib import Path
from typing import IO

from mmbpe.corpus.batch import BATCH_DOCUMENTS, PIECE, RECORD, Batch
from mmbpe.corpus.context import ReadContext
from mmbpe.corpus.cutting import CutFinder
from mmbpe.corpus.formats import format as contract
from mmbpe.corpus.formats.format import Format, format_named
from mmbpe.corpus.formats.spool import SpoolWriter
from mmbpe.corpus.formats.texts import TextsSource
from mmbpe.corpus.memory import refuse_if_too_long
from mmbpe.corpus.options import ReadOptions
from mmbpe.corpus.piece import Piece, numbered
from mmbpe.corpus.recipe import Parsing, Position, Recipe, asked_for, recipe_for
from mmbpe.corpus.sources.source import Source, StreamPart
from mmbpe.kernels.plain_text import is_utf8
from mmbpe.runtime.files import explained_os_errors
from mmbpe.runtime.integrity import canonical_json, file_checksum


class Spooler:
    def __init__(
        self,
        folder: Path,
        options: ReadOptions,
        cutter: CutFinder | None,
        kept: tuple[str, ...] = (),
    ) -> None:
        self._folder, self._options, self._cutter, self._kept = folder, options, cutter, kept
        self._numbers, whole = count(), contract.PIECE_BYTES
        self._takes_all = all(step.columns for step in asked_for(options).steps)
        # A part ends early where a limit may have been reached, so that no more is asked for.
        self._most_bytes = min(options.byte_limit or whole, whole)
        self._most_documents = options.max_docs or whole
        if not self._takes_all:
            self._most_bytes = max(self._most_bytes, whole // 8)
            self._most_documents = max(self._most_documents, 1000)

    def pipe(self, source: Source, *, is_preview: bool = False) -> Iterator[Piece]:
        context = ReadContext(
            source, 0, None, *recipe_for(source, self._options), is_preview=is_preview
        )
        format = format_named(context.parsing.format)
        if format.seeks:
            return self._copied(context)
        lines = format.as_lines(context)
        return self._batches(context) if lines is None else self._lines(context, lines, format)

    def texts(self, texts: Iterable[object]) -> Iterator[Piece]:
        source = TextsSource(items=texts, most=min(self._most_documents, BATCH_DOCUMENTS // 4))
        parsing, position, steps = asked_for(self._options)
        parsing = parsing._replace(format="texts")
        return self._batches(ReadContext(source, 0, None, parsing, position, steps))

    def _batches(self, context: ReadContext) -> Iterator[Piece]:
        """Filters by columns apply here, so that only the text and what is kept need wait."""
        context.kept = self._kept
        given, account, filters = context.parsing, context.account, context.filters()
        # Only a whole record can still be found bad once it is spooled.
        on_error = given.on_error if given.whole_records else "skip"
        parsing = Parsing(
            "spool", on_error=on_error, whole_records=given.whole_records, group_by=given.group_by
        )
        steps = tuple(step for step in context.steps if step not in filters)
        batches = numbered(context, repairs=False)
        for step in filters:
            batches = step(batches, account)
        batch: Batch | None = None
        records = 0
        while (batch := batch or next(batches, None)) or account.records or account.skipped:
            continued = batch is not None and batch.continued
            with self._new_file() as file:
                writer = SpoolWriter(file)
                batch = self._fill(writer, chain([batch], batches)) if batch else None
            unfinished, found = batch is not None, account.take()
            if batch:  # the rest of a document, whose record is yet to be counted
                batch = batch.with_column(RECORD, batch.columns[RECORD] * 0)
            if filters:  # what they left out is part of what the piece holds
                writer.hasher.update(canonical_json([*map(asdict, filters), found.to_json()]))
            position = Position(is_whole=False, continued=continued, unfinished=unfinished)
            piece = self._piece(file, context, Recipe(parsing, position, steps), writer)
            yield replace(piece, records_before=records, spooled=found)
            records += found.records + found.skipped

    def _fill(self, writer: SpoolWriter, batches: Iterator[Batch]) -> Batch | None:
        """Write one part. If it ends inside a document, give what was left over."""
        size = documents = 0
        for batch in batches:
            own = {k: v for k, v in batch.columns.items() if k != PIECE and not k.startswith(".")}
            batch = batch._replace(columns=own)
            size, documents = size + len(batch.data), documents + batch.size
            is_full = size >= self._most_bytes or documents >= self._most_documents
            is_full |= writer.size >= 2 * contract.PIECE_BYTES
            if is_full and batch.unfinished and (cut := self._cut(batch, size)):
                writer.write(batch.with_documents([batch.data[:cut]]))
                return batch.with_documents([batch.data[cut:]])._replace(continued=True)
            writer.write(batch)
            if is_full and not batch.unfinished:
                break
        return None

    def _cut(self, part: Batch, size: int) -> int | None:
        limit = self._options.byte_limit
        if self._takes_all and limit and size > limit + 4:
            return len(part.data)  # past the limit, so the cut is never seen
        return self._cutter.cut_within(part.data) if self._cutter and is_utf8(part.data) else None

    def _lines(
        self, context: ReadContext, blocks: Iterator[bytes], format: Format
    ) -> Iterator[Piece]:
        """Spooled unparsed, so that a huge record is held only by a worker that has claimed it."""
        recipe = Recipe(context.parsing, Position(is_head=False, is_whole=False), context.steps)
        lines = 0
        rest: bytes | None = b""
        while rest is not None:
            with self._new_file() as file:
                rest, written = self._fill_with_lines(file, chain([rest], blocks), context.name)
            piece = self._piece(file, context, recipe)
            if not lines:
                first = replace(piece.context(), is_preview=context.is_preview)
                format.choose_columns(first)
                recipe = recipe._replace(parsing=first.parsing)
                piece = replace(piece, spooled=first.account)
            yield replace(piece, recipe=recipe, records_before=lines)
            lines += written

    def _fill_with_lines(
        self, file: IO[bytes], blocks: Iterator[bytes], name: str
    ) -> tuple[bytes | None, int]:
        """Write one part. Give what was left over, unless the stream has ended, and the lines."""
        lines = 0
        for block in blocks:
            lines += block.count(b"\n")
            size = file.tell() + len(block)
            is_full = size >= self._most_bytes or lines >= self._most_documents
            if is_full and (end := block.rfind(b"\n") + 1):
                file.write(block[:end])
                return block[end:], lines
            remedy = "Check its format, or divide it."
            refuse_if_too_long(size - self._most_bytes, f"a record of {name}", remedy)
            file.write(block)
        return None, lines

    def _copied(self, context: ReadContext) -> Iterator[Piece]:
        with self._new_file() as file:
            file.writelines(context.inflated_blocks())
        parsing = context.parsing._replace(compression=None)
        yield self._piece(file, context, Recipe(parsing, steps=context.steps))

    @contextmanager
    def _new_file(self) -> Iterator[IO[bytes]]:
        path = self._folder / f"stream-{next(self._numbers)}.spool"
        with explained_os_errors(path):
            self._folder.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                yield file

    def _piece(
        self,
        file: IO[bytes],
        context: ReadContext,
        recipe: Recipe,
        writer: SpoolWriter | None = None,
    ) -> Piece:
        path = Path(file.name)
        size = writer.size if writer else path.stat().st_size
        checksum = writer.hasher.hexdigest() if writer else file_checksum(path)
        part = StreamPart(name=context.name, location="", size=size, path=file.name)
        return Piece(part, 0, size, recipe, spooled_checksum=checksum)
