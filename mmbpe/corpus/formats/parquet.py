"""Parquet, a page at a time. A piece is some row groups, or some pages of a large one.

A recipe's `part` is the first row group and the one after the last. For pages, it goes on with the
number of the first row within the group, the number of rows, and where the data pages begin.
"""

import io
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

from mmbpe.corpus.batch import BATCH_BYTES, Batch, CutFinder
from mmbpe.corpus.formats.arrow_values import is_untyped, may_hold_text
from mmbpe.corpus.formats.parquet_pages import ColumnPages, PageHeader, extent_of, pages_between
from mmbpe.corpus.formats.parquet_sizes import text_sizes_of
from mmbpe.corpus.formats.parquet_streams import StreamedChunks
from mmbpe.corpus.formats.parquet_views import Stopped, Unreadable, WithGap
from mmbpe.corpus.formats.tables import (
    choose_columns,
    explained_arrow_errors,
    fields_read,
    text_batches,
    text_sizes_in,
)
from mmbpe.corpus.listing.file_types import compression_of
from mmbpe.corpus.reading import reading as layout
from mmbpe.corpus.reading.hashing import HashedFile, RangeHasher
from mmbpe.corpus.reading.left_out import MUCH, note_columns, share_left_out, wants_sizes
from mmbpe.corpus.reading.reading import Reading, temporary_copy
from mmbpe.corpus.reading.recipe import Span
from mmbpe.corpus.remote.downloads import WINDOW_BYTES
from mmbpe.runtime.sizes import KIB, MIB, format_size

_MOST_ROWS = 8192
_FOOTER_COPIES = 12  # parsed, it is a tree of small objects
_ORDINARY_PAGES = 4 * MIB


def read(reading: Reading) -> Iterator[Batch]:
    with explained_arrow_errors(reading), _opened(reading) as files:
        table = _Table(reading, *files)
        columns = table.choose_columns() if reading.recipe.is_whole else reading.recipe.columns
        note_columns(reading, columns, table.text_sizes(columns) if wants_sizes(reading) else None)
        first, stop, *pages = reading.recipe.part or (0, table.groups)
        number = 1 + sum(map(table.rows_in, range(first))) + (pages[0] if pages else 0)
        names = fields_read(reading, columns, table.schema)
        told = first
        for group in range(first, stop):
            told = table.fetch_ahead(max(told, group), stop, names)
            for rows in table.page_rows(group, names) if pages else table.rows(group, names):
                yield from text_batches(reading, rows, columns, number)
                number += len(rows)
            if reading.advance and not pages:
                reading.advance((reading.source.size - reading.start) // (table.groups - first))


def plan(reading: Reading, _cutter: CutFinder | None) -> Iterator[Span]:
    size = reading.source.size
    if compression_of(reading.head()):
        yield Span(0, size, reading.recipe)
        return
    with explained_arrow_errors(reading), reading.open() as file:
        table = _Table(reading, file, file)
        columns = table.choose_columns()
        names = fields_read(reading, columns, table.schema)
        if not table.is_in_order(names):
            yield Span(0, size, reading.recipe)
            return
        recipe = reading.recipe._replace(columns=columns, columns_chosen=not reading.recipe.columns)
        start = 0
        for end, part in table.parts(names):
            yield reading.span(start, end, recipe._replace(part=part))
            start = end


def other_checksums(reading: Reading) -> list[str]:
    """Of the footer, and of the dictionary that a piece of pages refers to."""
    if reading.recipe.is_whole:
        return []
    source = reading.source
    with reading.open() as file:
        stretches = [(max(source.size - 8 - _footer_size(file), 0), source.size)]
    if dictionary := reading.recipe.part[4:6]:
        stretches.append((dictionary[0], dictionary[1]))
    return [RangeHasher(source, *stretch).checksum() for stretch in stretches]


@contextmanager
def _opened(reading: Reading) -> Iterator[tuple[IO[bytes], Any]]:
    """The file for its footer and page headers, and the same for its pages, which come in order."""
    if not compression_of(reading.head()):  # `a.parquet.gz` often names only the pages' codec
        with reading.open() as file:
            yield file, HashedFile(file, reading.hasher) if reading.hasher else file
        return
    with temporary_copy(reading.inflated_blocks()) as inflated:
        yield inflated, inflated


def _footer_size(file: IO[bytes]) -> int:
    size = file.seek(0, io.SEEK_END)
    file.seek(max(size - 8, 0))
    tail = file.read()
    if tail[4:] != b"PAR1" or int.from_bytes(tail[:4], "little") > size:
        raise ValueError("it does not end as a Parquet file does")
    return int.from_bytes(tail[:4], "little")


def _parquet_file(file: Any, metadata: Any = None) -> Any:
    import pyarrow.parquet as pq  # only now that the allocator is chosen

    # Without these options pyarrow reads a whole column chunk before it gives the first row.
    return pq.ParquetFile(
        file,
        metadata=metadata,
        pre_buffer=False,
        buffer_size=64 * KIB,
        page_checksum_verification=True,
    )


def _rows_in_a_batch(row_bytes: float) -> int:
    return max(min(int(BATCH_BYTES / row_bytes), _MOST_ROWS), 1)


class _Table:
    def __init__(self, reading: Reading, file: IO[bytes], pages: IO[bytes]) -> None:
        self._reading, self._file, self._pages = reading, file, pages
        need = max(_footer_size(file) * _FOOTER_COPIES - MIB, 0)
        reading.claims.claim("footer", need, f"for the footer of {reading.source.name}")
        is_copy = reading.opens_a_copy or compression_of(reading.head())
        self._is_streamed = reading.source.is_remote and not is_copy
        self._metadata = _parquet_file(file).metadata
        self._parquet = _parquet_file(pages, self._metadata)
        self._unreadable = _parquet_file(Unreadable(file, 0, 0, 0), self._metadata)
        self._leaves = [column.path for column in self._parquet.schema]
        self.schema = self._parquet.schema_arrow
        self.groups: int = self._metadata.num_row_groups

    def rows_in(self, group: int) -> int:
        return int(self._metadata.row_group(group).num_rows)

    def choose_columns(self) -> tuple[str, ...]:
        def first_rows(names: list[str]) -> Iterator[Any]:
            return (rows for group in range(self.groups) for rows in self.rows(group, names))

        return choose_columns(self._reading, self.schema, first_rows)

    def text_sizes(self, columns: Sequence[str]) -> Counter[str]:
        group = next(filter(self.rows_in, range(self.groups)), None)
        names = [field.name for field in self.schema if may_hold_text(field.type)]
        if group is None or not names:
            return Counter()
        untyped = any(is_untyped(field.type) for field in self.schema)
        sizes = text_sizes_of(self._chunks(group, names), columns)
        if untyped and share_left_out(sizes, columns) >= MUCH:  # only rows show the paths inside
            return text_sizes_in(next(self.rows(group, names)), columns)
        return sizes

    def rows(self, group: int, names: list[str]) -> Iterator[Any]:
        if not self.rows_in(group):
            return
        taken = 0
        for rows in (self._streamed if self._is_streamed else self._measured)(group, names):
            taken += len(rows)
            yield rows
        if taken != self.rows_in(group):
            raise ValueError(f"row group {group} has lost rows")

    def fetch_ahead(self, first: int, stop: int, names: list[str]) -> int:
        """Gives the first row group that there was no room for."""
        for group in range(first, stop) if self._is_streamed else ():
            extents = map(extent_of, self._chunks(group, names) if self.rows_in(group) else ())
            if not all(self._reading.source.fetch_ahead(*extent) for extent in extents):
                return group
        return stop

    def _measured(self, group: int, names: list[str]) -> Iterator[Any]:
        chunks = [extent_of(chunk) for chunk in self._chunks(group, names)]
        step = self._claim(self.rows_in(group), [[extent] for extent in chunks], group, names)
        yield from self._parquet.iter_batches(step, [group], names, use_threads=False)

    def _streamed(self, group: int, names: list[str]) -> Iterator[Any]:
        """The size of a batch goes by the first pages, and a denser page claims the rest."""
        source, chunks, step = self._reading.source, self._chunks(group, names), 1
        columns = [ColumnPages() for _ in chunks]
        values_in_a_row = [chunk.num_values / self.rows_in(group) for chunk in chunks]

        def row_bytes() -> float:
            densest = (max(each.densest, each.dictionary.value_bytes) for each in columns)
            return 1 + sum(map(float.__mul__, values_in_a_row, densest))

        def claim(column: int, page: PageHeader) -> None:
            columns[column].add(page)
            pages = sum(each.need + each.stored for each in columns) - _ORDINARY_PAGES
            batch = max(step * row_bytes() - BATCH_BYTES, row_bytes())
            streams = sum(min(chunk.total_compressed_size, WINDOW_BYTES) for chunk in chunks[1:])
            need = max(pages + 3 * int(batch), 0) + streams
            reason = f"for the pages of {source.name}, which take {format_size(need)}"
            self._reading.claims.claim("pages", need, reason)

        with StreamedChunks(source, [*map(extent_of, chunks)], claim) as file:
            file.see_first_pages()
            mean = sum(chunk.total_uncompressed_size for chunk in chunks) / self.rows_in(group)
            step = _rows_in_a_batch(max(row_bytes(), mean))
            parquet = _parquet_file(file, self._metadata)
            yield from parquet.iter_batches(step, [group], names, use_threads=False)

    def page_rows(self, group: int, names: list[str]) -> Iterator[Any]:
        """pyarrow cannot skip rows, so it gets a view of the file without the earlier pages."""
        _, _, _, left, chunk_start, data_start, start, end = self._reading.recipe.part
        step = self._claim(left, [[(chunk_start, data_start), (start, end)]], group, names)
        view = WithGap(self._pages, data_start, start - data_start, end)
        parquet = _parquet_file(view, self._metadata)
        batches = parquet.iter_batches(step, [group], names, use_threads=False)
        while left > 0:
            if (rows := next(batches, None)) is None:
                raise ValueError(f"row group {group} has lost rows")
            yield rows.slice(0, left)
            left -= len(rows)

    def is_in_order(self, names: list[str]) -> bool:
        """Whether there are rows, and each row group lies after the one before."""
        position = 0
        for group in filter(self.rows_in, range(self.groups)):
            starts, ends = zip(*map(extent_of, self._chunks(group, names)), strict=True)
            if min(starts) < position:
                return False
            position = max(ends)
        return 0 < position < self._reading.source.size

    def parts(self, names: list[str]) -> Iterator[tuple[int, tuple[int, ...]]]:
        """The end of each piece in the file, and its `part`."""
        groups = list(filter(self.rows_in, range(self.groups)))
        first = size = end = 0
        is_flat = len(names) == 1 and self.schema.field(names[0]).type.num_fields == 0
        for group in groups:
            chunks = self._chunks(group, names)
            added = sum(chunk.total_uncompressed_size for chunk in chunks)
            is_large = is_flat and not self._is_streamed and added > 2 * layout.PIECE_BYTES
            if size and (is_large or size + added > 1.5 * layout.PIECE_BYTES):
                yield end, (first, group)
                first, size = group, 0
            end = max(extent_of(chunk)[1] for chunk in chunks)
            end = self._reading.source.size if group == groups[-1] else end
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
        least = layout.PIECE_BYTES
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

    def _chunks(self, group: int, names: Sequence[str]) -> list[Any]:
        # Asked for damaged metadata, pyarrow aborts the process. Setting out to read, it raises.
        with suppress(Stopped):
            self._unreadable.read_row_group(group, names, use_threads=False)
        row_group = self._metadata.row_group(group)
        prefixes = tuple(f"{name}." for name in names)
        leaves = enumerate(self._leaves)
        return [row_group.column(at) for at, path in leaves if f"{path}.".startswith(prefixes)]

    def _claim(
        self, rows: int, columns: list[list[tuple[int, int]]], group: int, names: list[str]
    ) -> int:
        """Claim what reading these stretches of each column takes. Gives the rows to a batch."""
        need, row_bytes = self._measure(rows, columns)
        claims = self._reading.claims
        if not claims.can_hold("pages", need):
            for other in range(group, self.groups):  # so that the budget named does for them all
                extents = [[extent_of(chunk)] for chunk in self._chunks(other, names)]
                need = max(need, self._measure(self.rows_in(other), extents)[0])
            reason = f"for the pages of {self._reading.source.name}, which take {format_size(need)}"
            claims.claim("pages", need, reason)
        return _rows_in_a_batch(row_bytes)

    def _measure(self, rows: int, columns: list[list[tuple[int, int]]]) -> tuple[int, float]:
        """The memory that the pages need, and the bytes of a row where they are densest."""
        need, row_bytes = 0, 1.0
        for extents in columns:
            pages = ColumnPages()
            for extent in extents:
                for page in pages_between(self._file, *extent):
                    pages.add(page)
            need += pages.need
            row_bytes += pages.densest * pages.values / max(rows, 1)
        return max(need + 3 * int(row_bytes) - _ORDINARY_PAGES, 0), row_bytes
