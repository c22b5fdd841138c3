"""Parquet, a page at a time. A piece is some row groups, or some pages of a large one.

A position's `part` is the first row group and the one after the last. For pages, it goes on with
the first row within the group, the number of rows, the range of the dictionary, and their own.
"""

import io
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import IO, Any

from mmbpe.corpus.batch import Batch, Columns
from mmbpe.corpus.context import RangeHasher, ReadContext, Span, temporary_copy
from mmbpe.corpus.cutting import CutFinder
from mmbpe.corpus.formats import format as contract
from mmbpe.corpus.formats import tables
from mmbpe.corpus.formats.arrow_values import pa
from mmbpe.corpus.formats.format import Format
from mmbpe.corpus.formats.parquet_pages import (
    ChunksFile,
    ColumnChunk,
    NoChunks,
    extent_of,
    pages_between,
)
from mmbpe.corpus.formats.registry import compression_of
from mmbpe.corpus.recipe import Parsing
from mmbpe.corpus.sources.decoding import BLOCK_BYTES
from mmbpe.corpus.sources.source import Source, in_turn
from mmbpe.runtime.sizes import KIB, MIB, format_size

_FOOTER_COPIES = 12  # parsed, it is a tree of small objects
_ORDINARY_PAGES = 4 * MIB


class Parquet(Format):
    seeks = True  # its index is at its end

    def read(self, context: ReadContext) -> Iterator[Batch]:
        with tables.explained_arrow_errors(context), opened_table(context) as table:
            first, stop, *pages = context.position.part or (0, table.groups)
            if not any(map(table.rows_in, range(first, stop))):
                return
            if context.position.is_whole:
                table.choose_columns()
            number = 1 + sum(map(table.rows_in, range(first))) + (pages[0] if pages else 0)
            groups = ((group, table.rejection_of(group)) for group in range(first, stop))

            def reads(item: tuple[int, str | None]) -> list[tuple[int, int]]:
                if item[1] or table.is_a_copy:
                    return []
                return table.extents(item[0], table.leaves_read(item[0]))

            for group, rejection in in_turn(groups, lambda _: context.source, reads):
                if rejection:
                    count = pages[1] if pages else table.rows_in(group)
                    context.leave_out(count, rejection)
                    number += count
                for rows in () if rejection else _rows(context, table, group, pages):
                    yield from tables.text_batches(context, rows, number)
                    number += len(rows)
                if context.advance and not pages:
                    context.advance((context.source.size - context.start) // (table.groups - first))

    def split(self, context: ReadContext, cutter: CutFinder | None) -> Iterator[Span]:
        whole = context.span()
        if compression_of(context.head()):
            yield whole
            return
        with tables.explained_arrow_errors(context), opened_table(context) as table:
            table.choose_columns()
            names = tables.fields_read(context, table.schema)
            if not table.is_in_order(table.leaves_of(names)):
                yield whole
                return
            start = 0
            for end, part in table.parts(names):
                yield context.span(start, end, part=part)
                start = end

    def splits_remotely(self, parsing: Parsing) -> bool:
        return True  # `a.parquet.gz` often names only the pages' codec

    def first_reads(self, source: Source, start: int, end: int) -> list[tuple[int, int]]:
        if source.can_seek and source.size > BLOCK_BYTES:
            return [(0, 4 * KIB), (max(source.size - 64 * KIB, 0), source.size)]
        return super().first_reads(source, start, end)

    def other_checksums(self, context: ReadContext) -> list[str]:
        """Of the footer, and of the dictionary that a piece of pages refers to."""
        if context.position.is_whole:
            return []
        source = context.source
        with tables.explained_arrow_errors(context), context.open() as file:
            stretches = [(max(source.size - 8 - _footer_size(file), 0), source.size)]
        if dictionary := context.position.part[4:6]:
            stretches.append((dictionary[0], dictionary[1]))
        return [RangeHasher(source, *stretch).checksum() for stretch in stretches]


def _rows(context: ReadContext, table: "_Table", group: int, pages: list[int]) -> Iterator[Any]:
    """Of a row group, or of some pages of its text, with the fields that are read."""
    leaves, text = table.leaves_read(group), context.parsing.columns[0]
    if table.can_skip_text(group):
        for rows in _cut_to(pages, table.rows(group, leaves, [])):
            offsets = pa.py_buffer(bytes(4 * len(rows) + 4))
            yield rows.append_column(text, pa.StringArray.from_buffers(len(rows), offsets, offsets))
    elif pages and (others := [leaf for leaf in leaves if leaf not in table.leaves_of([text])]):
        # The pages of kept columns end at other rows than those of the text.
        with opened_table(replace(context, claims=context.claims.nested())) as second:
            beside, left = _cut_to(pages, second.rows(group, others, [])), None
            for texts in table.rows(group, table.leaves_of([text]), pages):
                while len(texts):
                    left = left or next(beside)
                    count = min(len(texts), len(left))
                    yield left.slice(0, count).append_column(text, texts.column(0).slice(0, count))
                    texts, left = texts.slice(count), left.slice(count)
    else:
        yield from table.rows(group, leaves, pages)


def _cut_to(pages: list[int], batches: Iterator[Any]) -> Iterator[Any]:
    """Of the rows of a whole group, those that lie beside some pages of its text."""
    first, count = pages[:2] or (0, sys.maxsize)
    for rows in batches:
        if first < len(rows):
            yield (taken := rows.slice(first, min(count, len(rows) - first)))
            if not (count := count - len(taken)):
                return
        first = max(first - len(rows), 0)


@contextmanager
def opened_table(context: ReadContext) -> Iterator["_Table"]:
    is_packed = bool(compression_of(context.head()))
    with temporary_copy(context.inflated_blocks()) if is_packed else context.open() as file:
        yield _Table(context, file, is_a_copy=is_packed or context.opens_a_copy)


def _footer_size(file: IO[bytes]) -> int:
    size = file.seek(0, io.SEEK_END)
    file.seek(max(size - 8, 0))
    tail = file.read()
    if tail[4:] != b"PAR1" or int.from_bytes(tail[:4], "little") > size:
        raise ValueError("it does not end as a Parquet file does")
    return int.from_bytes(tail[:4], "little")


def _reader_of(file: Any, metadata: Any = None) -> Any:
    import pyarrow.parquet as pq  # only now that the allocator is chosen

    reader = pq.ParquetReader()
    reader.open(
        file,
        metadata=metadata,
        pre_buffer=False,  # with these two, it does not read a whole column before the first row
        buffer_size=64 * KIB,
        page_checksum_verification=True,
        arrow_extensions_enabled=True,
    )
    return reader


class _Table:
    def __init__(self, context: ReadContext, file: IO[bytes], *, is_a_copy: bool) -> None:
        self._context, self._file, self.is_a_copy = context, file, is_a_copy
        need = _footer_size(file) * _FOOTER_COPIES - MIB
        context.claims.claim("footer", need, f"for the footer of {context.name}")
        self._is_fetched = context.source.is_remote and not is_a_copy
        on_read = context.hasher.note if context.hasher and not is_a_copy else None
        self._view = ChunksFile(file.seek(0, io.SEEK_END), on_read)
        self._metadata = _reader_of(file).metadata
        self._reader = _reader_of(self._view, self._metadata)
        self._checker = _reader_of(ChunksFile(self._view.seek(0, io.SEEK_END)), self._metadata)
        self._checked: tuple[int, list[int]] | None = None
        self._paths: list[list[str]] = self._reader.column_paths
        self.schema = self._reader.schema_arrow
        self.groups: int = self._metadata.num_row_groups

    def rows_in(self, group: int) -> int:
        return int(self._metadata.row_group(group).num_rows)

    def leaves_of(self, names: list[str]) -> list[int]:
        return [leaf for leaf, path in enumerate(self._paths) if path[0] in names]

    def leaves_read(self, group: int) -> list[int]:
        fields = tables.fields_beside if self.can_skip_text(group) else tables.fields_read
        return self.leaves_of(fields(self._context, self.schema))

    def can_skip_text(self, group: int) -> bool:
        """Whether only kept columns are wanted, and every row is known to have a text."""
        context = self._context
        if not context.is_for_kept or any(step.needs_text for step in context.steps):
            return False
        text, beside = context.parsing.columns[0], tables.fields_beside(context, self.schema)
        if not (self.rows_in(group) and tables.is_flat(context, self.schema)):
            return False
        known = self._chunks(group, self.leaves_of([text]))[0].statistics
        has_no_null = known is not None and known.has_null_count and not known.null_count
        is_always_there = has_no_null or not self.schema.field(text).nullable
        return is_always_there and bool(beside) and text not in beside

    def choose_columns(self) -> None:
        def first_rows(names: list[str]) -> Iterator[Any]:
            for group in range(self.groups):
                yield from self.rows(group, self.leaves_of(names), [])

        tables.choose_columns(self._context, self.schema, first_rows)

    def extents(self, group: int, leaves: list[int]) -> list[tuple[int, int]]:
        return [*map(extent_of, self._chunks(group, leaves))] if self.rows_in(group) else []

    def rejection_of(self, group: int) -> str | None:
        """The reason of a filter that can keep no row of the group, by its statistics."""
        if not self._context.parsing.values or self._context.parsing.records:
            return None
        bounds = self._bounds(group)
        return next((f.reason for f in self._context.filters() if not f.may_keep(bounds)), None)

    def _bounds(self, group: int) -> Columns:
        bounds = {}
        for leaf, path in enumerate(self._paths if self.rows_in(group) else ()):
            if (name := ".".join(path)) in self._context.parsing.values:
                kind = self.schema.field(path[0]).type
                for step in path[1:]:
                    kind = kind.field(step).type if pa.types.is_struct(kind) else pa.null()
                known = self._chunks(group, [leaf])[0].statistics
                is_number = pa.types.is_integer(kind) or kind in (pa.float32(), pa.float64())
                if (is_number or kind in (pa.string(), pa.large_string())) and known:
                    with suppress(UnicodeError):  # a writer may cut a long one inside a character
                        if known.has_min_max and known.min == known.min and known.max == known.max:
                            bounds[name] = tables.values_in(pa.array([known.min, known.max], kind))
        return bounds

    def rows(self, group: int, leaves: list[int], pages: list[int]) -> Iterator[Any]:
        """Record batches, each sized by the headers of its pages, and claimed beforehand."""
        if not (total := self.rows_in(group)):
            return
        context, taken, step = self._context, 0, 1
        wanted = pages[1] if pages else total

        def claim() -> None:
            need = sum(chunk.need(step) for chunk in chunks) - _ORDINARY_PAGES
            if self._is_fetched:  # each column is a stream of its own
                need = max(need, 0) + sum(min(c.size, context.source.window) for c in chunks[1:])
            reason = f"for the pages of {context.name}, which take {format_size(max(need, 0))}"
            context.claims.claim("pages", need, reason)

        with ExitStack() as files:
            chunks = self._view.chunks = []
            for about in self._chunks(group, leaves):
                # pyarrow cannot skip rows, so for some pages it sees a column without the others.
                ranges = (
                    [(pages[2], pages[3]), (pages[4], pages[5])] if pages else [extent_of(about)]
                )
                file = self._file
                if self._is_fetched:
                    file = files.enter_context(context.source.open(*ranges[0]))
                chunks.append(ColumnChunk(file, ranges, about, total))
                chunks[-1].on_page = claim
            batches = None
            while taken < wanted:
                step = 1  # while the next headers are looked at
                if taken or not self._is_fetched:  # or a stream would have to leap its dictionary
                    fits = (each.rows_for_a_batch(taken, context.batch_bytes) for each in chunks)
                    step = min(wanted - taken, *fits)
                claim()
                if batches is None:
                    batches = self._reader.iter_batches(step, [group], leaves, use_threads=False)
                self._reader.set_batch_size(step)
                if not (rows := next(batches, None)):
                    raise ValueError(f"row group {group} has lost rows")
                taken += len(rows)
                yield rows
                del rows

    def is_in_order(self, leaves: list[int]) -> bool:
        """Whether there are rows, and each row group lies after the one before."""
        position = 0
        for group in filter(self.rows_in, range(self.groups)):
            starts, ends = zip(*self.extents(group, leaves), strict=True)
            if min(starts) < position:
                return False
            position = max(ends)
        return 0 < position < self._context.source.size

    def parts(self, names: list[str]) -> Iterator[tuple[int, tuple[int, ...]]]:
        """The end of each piece in the file, and its `part`."""
        groups, leaves = list(filter(self.rows_in, range(self.groups))), self.leaves_of(names)
        first = size = end = 0
        is_flat = len(names) == 1 and self.schema.field(names[0]).type.num_fields == 0
        for group in groups:
            chunks = self._chunks(group, leaves)
            added = sum(chunk.total_uncompressed_size for chunk in chunks)
            is_large = is_flat and not self._is_fetched and added > 2 * contract.PIECE_BYTES
            if size and (is_large or size + added > 1.5 * contract.PIECE_BYTES):
                yield end, (first, group)
                first, size = group, 0
            end = max(extent_of(chunk)[1] for chunk in chunks)
            end = self._context.source.size if group == groups[-1] else end
            if is_large:
                yield from self._page_parts(group, chunks[0], end)
                first = group + 1
            else:
                size += added + 1
        if size:
            yield end, (first, self.groups)

    def _page_parts(
        self, group: int, chunk: Any, end: int
    ) -> Iterator[tuple[int, tuple[int, ...]]]:
        chunk_start, chunk_end = extent_of(chunk)
        data_start = start = chunk_start
        first_row = rows = size = 0
        least = contract.PIECE_BYTES
        for page in pages_between(self._file, chunk_start, chunk_end):
            if page.is_dictionary:
                data_start = start = page.end
                least = max(least, page.inflated)  # each piece inflates the dictionary again
                continue
            rows, size = rows + page.values, size + page.inflated
            if size >= least or page.end >= chunk_end:
                part = (group, group + 1, first_row, rows, chunk_start, data_start, start, page.end)
                yield end if page.end >= chunk_end else page.end, part
                first_row, rows, size, start = first_row + rows, 0, 0, page.end
        if first_row != self.rows_in(group):
            raise ValueError(f"row group {group} has lost rows")

    def _chunks(self, group: int, leaves: list[int]) -> list[Any]:
        # Asked for damaged metadata, pyarrow aborts the process. Setting out to read, it raises.
        if self._checked != (group, leaves):
            with suppress(NoChunks):
                self._checker.read_row_group(group, leaves, use_threads=False)
            self._checked = (group, leaves)
        return [*map(self._metadata.row_group(group).column, leaves)]
