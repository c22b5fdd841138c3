"""Spools what can be read only once into small files, each of which is a piece."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from typing import IO

from mmbpe.corpus.batch import BATCH_DOCUMENTS, Batch, CutFinder, size_of, with_documents
from mmbpe.corpus.formats import json, jsonl, spool
from mmbpe.corpus.planning.piece import Piece
from mmbpe.corpus.planning.texts import batches_of_texts
from mmbpe.corpus.read_options import ReadOptions
from mmbpe.corpus.reading import reading as layout
from mmbpe.corpus.reading.claims import refuse_if_too_long
from mmbpe.corpus.reading.pipeline import reader_of
from mmbpe.corpus.reading.reading import Reading, peek
from mmbpe.corpus.reading.recipe import Recipe, recipe_for
from mmbpe.corpus.reading.sizing import divided
from mmbpe.corpus.source import Source, Stream, StreamPart
from mmbpe.corpus.statistics import ReadStatistics, no_usable_record
from mmbpe.errors import UsageError
from mmbpe.kernels.plain_text import is_utf8
from mmbpe.runtime.files import explained_os_errors

TEXTS = Stream(name="texts", location="texts")


class Spooler:
    def __init__(self, folder: Path, options: ReadOptions, cutter: CutFinder | None) -> None:
        self._folder, self._options, self._cutter = folder, options, cutter
        self._numbers = count()
        # A part ends early where a limit may have been reached, so that no more is asked for.
        self._most_bytes = min(options.byte_limit or layout.PIECE_BYTES, layout.PIECE_BYTES)
        self._most_documents = options.max_docs or layout.PIECE_BYTES
        if options.sample or options.max_doc_chars:
            self._most_bytes = max(self._most_bytes, layout.PIECE_BYTES // 8)
            self._most_documents = max(self._most_documents, 1000)

    def pipe(self, source: Source) -> Iterator[Piece]:
        reading = Reading(source, 0, None, recipe_for(source, self._options))
        format = reading.recipe.format
        if format in ("json", "jsonl"):
            return self._json_parts(reading)
        if format == "parquet":  # its index is at its end
            return self._one_part(reading)
        return self._parts(reading, reader_of(format).read(reading))

    def texts(self, texts: Iterable[object]) -> Iterator[Piece]:
        options = self._options
        if options.format == "counts":
            raise UsageError("texts= takes documents. For word counts, use a file or Trainer.")
        recipe = recipe_for(TEXTS, replace(options, format="jsonl"))
        reading = Reading(TEXTS, 0, None, recipe)
        most = min(self._most_documents, BATCH_DOCUMENTS // 4)
        yield from self._parts(reading, batches_of_texts(texts, reading, most))

    def _parts(self, reading: Reading, batches: Iterator[Batch]) -> Iterator[Piece]:
        recipe = Recipe(
            "spool",
            is_whole=False,
            whole_records=reading.recipe.whole_records,
            group_by=reading.recipe.group_by,
            # Only a whole record can still be found bad once it is spooled.
            on_error=reading.recipe.on_error if reading.recipe.whole_records else "skip",
            sample=reading.recipe.sample,
            seed=reading.recipe.seed,
            max_doc_chars=reading.recipe.max_doc_chars,
        )
        skipped_before: list[int] = []
        records = 0

        def written(batch: Batch) -> None:
            nonlocal records
            skipped_before.append(reading.statistics.skipped)
            records += size_of(batch) - batch.unfinished

        small = (part for batch in batches if size_of(batch) for part in divided(batch))
        batch: Batch | None = None
        is_empty = True
        while (batch := batch or next(small, None)) is not None or reading.statistics.skipped:
            if is_empty and batch is None:
                raise no_usable_record(reading.source.name, reading.statistics.bad_records[0])
            records_before, continued = records, batch is not None and batch.continued
            with self._new_file() as file:
                batch = self._fill(file, chain([batch], small) if batch else small, written)
            unfinished = bool(batch and batch.continued)
            found, reading.statistics, is_empty = reading.statistics, ReadStatistics(), False
            yield replace(
                self._piece(
                    file, reading, recipe._replace(continued=continued, unfinished=unfinished)
                ),
                records_before=records_before,
                spooling=found,
                skipped_before=tuple(skipped_before),
            )
            records += found.skipped
            skipped_before.clear()

    def _fill(
        self, file: IO[bytes], batches: Iterator[Batch], written: Callable[[Batch], None]
    ) -> Batch | None:
        """Write one part. If it ends inside a document, give what was left over."""
        size = documents = 0
        for batch in batches:
            written(batch)
            size, documents = size + len(batch.data), documents + size_of(batch)
            is_full = size >= self._most_bytes or documents >= self._most_documents
            is_full |= file.tell() >= 2 * layout.PIECE_BYTES
            if is_full and batch.unfinished and (cut := self._cut(batch, size)):
                text = batch.data
                spool.write(file, with_documents(batch, [text[:cut]]))
                return with_documents(batch, [text[cut:]])._replace(continued=True)
            spool.write(file, batch)
            if is_full and not batch.unfinished:
                break
        return None

    def _cut(self, part: Batch, size: int) -> int | None:
        options = self._options
        takes_all = not options.sample and not options.max_doc_chars
        if takes_all and options.byte_limit and size > options.byte_limit + 4:
            return len(part.data)  # past the limit, so the cut is never seen
        return self._cutter.cut_within(part.data) if self._cutter and is_utf8(part.data) else None

    def _json_parts(self, reading: Reading) -> Iterator[Piece]:
        """Spooled unparsed, so that a huge record is held only by a worker that has claimed it."""
        head, blocks = peek(reading.text_blocks(), json.HEAD_BYTES)
        recipe = reading.recipe._replace(format="jsonl", is_head=False, is_whole=False)
        if not json.looks_like_lines(head, reading.recipe):
            blocks, recipe = json.as_lines(reading, blocks), recipe._replace(line_unit="record")
        lines = 0
        rest: bytes | None = b""
        is_first = True
        while rest is not None:
            with self._new_file() as file:
                rest, written = self._fill_with_lines(file, chain([rest], blocks), reading)
            piece = self._piece(file, reading, recipe)
            if is_first:
                recipe, is_first = jsonl.with_columns(piece.reading()), False
            yield replace(piece, recipe=recipe, records_before=lines)
            lines += written

    def _fill_with_lines(
        self, file: IO[bytes], blocks: Iterator[bytes], reading: Reading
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
            what = f"A record of {reading.source.name}"
            refuse_if_too_long(size - self._most_bytes, what, "Check its format, or divide it.")
            file.write(block)
        return None, lines

    def _one_part(self, reading: Reading) -> Iterator[Piece]:
        with self._new_file() as file:
            file.writelines(reading.inflated_blocks())
        yield self._piece(file, reading, reading.recipe._replace(compression=None))

    @contextmanager
    def _new_file(self) -> Iterator[IO[bytes]]:
        path = self._folder / f"stream-{next(self._numbers)}.spool"
        with explained_os_errors(path):
            self._folder.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                yield file

    def _piece(self, file: IO[bytes], reading: Reading, recipe: Recipe) -> Piece:
        size = os.path.getsize(file.name)
        part = StreamPart(name=reading.source.name, location="", size=size, path=file.name)
        return Piece(part, 0, size, recipe)
