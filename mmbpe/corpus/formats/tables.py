"""What Parquet and Arrow share: choosing columns, and taking text out of Arrow arrays."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from mmbpe.corpus.batch import BATCH_BYTES, BATCH_DOCUMENTS, Batch, batch_spans
from mmbpe.corpus.formats.lean_pyarrow import pa
from mmbpe.corpus.reading.claims import refuse_if_too_long
from mmbpe.corpus.reading.columns import SAMPLE_RECORDS, ColumnSurvey, plain_name, quoted, steps_of
from mmbpe.corpus.reading.compression import damaged
from mmbpe.corpus.reading.lines import LONG_LINE
from mmbpe.corpus.reading.reading import Reading
from mmbpe.corpus.reading.records import record_batches
from mmbpe.corpus.reading.sizing import parts_of
from mmbpe.runtime.sizes import MIB, format_size

_STRINGS = (pa.string(), pa.large_string(), pa.string_view())
_BINARIES = (pa.binary(), pa.large_binary(), pa.binary_view())
_OFFSET_TYPES = {
    pa.string(): np.int32,
    pa.binary(): np.int32,
    pa.large_string(): np.int64,
    pa.large_binary(): np.int64,
}
_COPIES_AS_OBJECTS = 10  # a str takes up to four bytes a character, and is joined and encoded


@contextmanager
def explained_arrow_errors(reading: Reading) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, ValueError, EOFError) as error:
        if getattr(error, "errno", None):
            raise
        raise damaged(reading.source.name, str(error) or "it ends too early") from None
    finally:
        pa.default_memory_pool().release_unused()


def choose_columns(
    reading: Reading, schema: Any, first_rows: Callable[[list[str]], Iterable[Any]]
) -> tuple[str, ...]:
    """By the schema if it can tell, else by the record batches that `first_rows` gives."""
    if reading.recipe.whole_records:
        # With none of them, the first column makes each row a record that the job can refuse.
        wanted = [name for name in schema.names if plain_name(name) in reading.recipe.columns]
        return tuple(wanted or schema.names[:1])
    survey = ColumnSurvey(reading.recipe.columns, reading.source.name)
    survey.see({field.name: _example(field.type) for field in schema})
    if not survey.is_named and len(survey.paths) > 1:
        names = fields_of(survey.paths, schema)
        slices = (part for rows in first_rows(names) for part in _slices(rows.select(names)))
        for seen, row in enumerate(row for part in slices for row in part.to_pylist()):
            survey.see(row)
            if seen >= SAMPLE_RECORDS or survey.text_length > MIB:
                break
    return survey.choice()


def fields_of(columns: Sequence[str], schema: Any) -> list[str]:
    """The top-level fields that hold `columns`."""
    names = schema.names
    return list(dict.fromkeys(path if path in names else steps_of(path)[0] for path in columns))


def _example(kind: Any) -> object:
    """A value of this type, as far as the choice of a column cares."""
    if kind in _STRINGS or kind in _BINARIES:
        return "" if kind in _STRINGS else b""
    if pa.types.is_struct(kind):
        return {field.name: _example(field.type) for field in kind}
    if pa.types.is_dictionary(kind):
        return _example(kind.value_type)
    return [_example(kind.value_type)] if hasattr(kind, "value_type") else 0


def text_batches(
    reading: Reading, rows: Any, columns: Sequence[str], first_row: int
) -> Iterator[Batch]:
    """The documents of a record batch, whose first row has the number `first_row` in its file."""
    rows = rows.select(fields_of(columns, rows.schema))
    if (
        list(columns) == rows.schema.names
        and len(columns) == 1
        and not reading.recipe.whole_records
    ):
        column = rows.column(0)
        if column.type in _OFFSET_TYPES:
            yield from _from_buffers(reading, column, quoted(columns), first_row)
            return
    for part in _slices(rows):
        if len(part) == 1:
            _claim_row(reading, _size_of(part))
        yield from record_batches(reading, enumerate(part.to_pylist(), first_row), columns, "row")
        first_row += len(part)


def _slices(rows: Any) -> Iterator[Any]:
    """Slices that are small as Python objects, however unevenly the text lies."""
    if len(rows) <= 1 or (len(rows) <= 4096 and _size_of(rows) <= BATCH_BYTES):
        yield rows
    else:
        yield from _slices(rows.slice(0, len(rows) // 2))
        yield from _slices(rows.slice(len(rows) // 2))


def _size_of(rows: Any) -> int:
    """`nbytes` counts all that a slice shares with its array, if that has views or a dictionary."""
    size = 0
    for column in rows.columns:
        if column.type in (pa.string_view(), pa.binary_view()):
            views = np.frombuffer(
                column.buffers()[1], np.int32, 4 * len(column), 16 * column.offset
            )
            size += int(views[::4].sum())
        elif pa.types.is_dictionary(column.type) and column.type.value_type in _OFFSET_TYPES:
            ends = _offsets_of(column.dictionary)
            used = np.array([at for at in column.indices.to_pylist() if at is not None], np.int64)
            size += int((ends[used + 1] - ends[used]).sum())
        else:
            size += column.nbytes
    return size


def _offsets_of(column: Any) -> Any:
    offsets = np.frombuffer(column.buffers()[1], _OFFSET_TYPES[column.type])
    return offsets[column.offset : column.offset + len(column) + 1]


def _from_buffers(reading: Reading, column: Any, name: str, first_row: int) -> Iterator[Batch]:
    for start in range(0, len(column), BATCH_DOCUMENTS):
        part = column.slice(start, BATCH_DOCUMENTS)
        validity, _, data = part.buffers()
        offsets = _offsets_of(part).astype(np.int64)
        if offsets[0] < 0 or offsets[-1] > len(data or b"") or np.any(np.diff(offsets) < 0):
            raise damaged(reading.source.name, f"the offsets of {name} are out of order")
        nulls = []
        if part.null_count:
            bits = np.frombuffer(validity, np.uint8)[part.offset // 8 :][: len(part) // 8 + 2]
            is_valid = np.unpackbits(bits, bitorder="little")[part.offset % 8 :][: len(part)]
            nulls = np.flatnonzero(is_valid == 0).tolist()
        after_null = 0
        for null in [*nulls, len(part)]:
            for first, stop in batch_spans(offsets, after_null, null):
                low, high = int(offsets[first]), int(offsets[stop])
                if high - low > BATCH_BYTES:
                    yield from parts_of(memoryview(data).cast("B")[low:high])
                else:
                    text = data[low:high].to_pybytes() if high > low else b""
                    yield Batch(text, (offsets[first : stop + 1] - low).astype(np.int32))
            if null < len(part):
                reading.skip("row", first_row + start + null, f"{name} is null or missing")
            after_null = null + 1


def _claim_row(reading: Reading, size: int) -> None:
    if size > LONG_LINE:
        name = reading.source.name
        refuse_if_too_long(size, f"A row of {name}", "Divide it.")
        reason = f"for a row of {format_size(size)} in {name}"
        reading.claims.claim("row", _COPIES_AS_OBJECTS * size, reason)
