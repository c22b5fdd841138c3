"""What Parquet and Arrow share: choosing columns, and taking text out of Arrow arrays."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

import numpy as np

from mmbpe.corpus.batch import BATCH_BYTES, BATCH_DOCUMENTS, Batch, batch_spans
from mmbpe.corpus.formats.arrow_values import (
    OFFSET_TYPES,
    bytes_of,
    example_of,
    is_untyped,
    may_hold_text,
    offsets_of,
    plain_rows,
    slices,
)
from mmbpe.corpus.formats.lean_pyarrow import pa
from mmbpe.corpus.reading.claims import refuse_if_too_long
from mmbpe.corpus.reading.columns import (
    SAMPLE_RECORDS,
    USUAL_NAMES,
    ColumnSurvey,
    Unusable,
    plain_name,
    quoted,
    steps_of,
)
from mmbpe.corpus.reading.compression import damaged
from mmbpe.corpus.reading.left_out import text_sizes
from mmbpe.corpus.reading.lines import LONG_LINE
from mmbpe.corpus.reading.reading import Reading
from mmbpe.corpus.reading.records import inside, items_of, record_batches
from mmbpe.corpus.reading.sizing import parts_of
from mmbpe.errors import Error
from mmbpe.runtime.arrays import Int64s
from mmbpe.runtime.sizes import MIB, format_size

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
    recipe = reading.recipe
    survey = ColumnSurvey([inside(recipe.records, c) for c in recipe.columns], reading.source.name)
    example = {field.name: example_of(field.type) for field in schema}
    for _, record in items_of([(0, example)], recipe.records):
        if isinstance(record, Unusable):
            raise Error(f"In {reading.source.name}, {record}. Check --records.")
        survey.see(record)
    # The type of JSON or of a map does not tell what is in it.
    untyped = [field.name for field in schema if is_untyped(field.type)]
    if recipe.columns:
        untyped = [name for name in untyped if not survey.has_seen_enough()]
    elif survey.is_named:
        untyped = [name for name in untyped if plain_name(name) in USUAL_NAMES]
    if untyped or (not survey.is_named and len(survey.paths) > 1):
        names = fields_of([recipe.records] if recipe.records else survey.paths + untyped, schema)
        for record in islice(_first_records(reading, first_rows(names), names), SAMPLE_RECORDS + 1):
            survey.see(record)
            if survey.text_length > MIB:
                break
    prefix = f"{recipe.records}[]." * bool(recipe.records)
    return tuple((prefix + column).rstrip(".") if prefix else column for column in survey.choice())


def _first_records(reading: Reading, batches: Iterable[Any], names: list[str]) -> Iterator[object]:
    """The fields `names` as Python's objects, a few rows at a time."""
    for rows in batches:
        for part in slices(rows.select(names)):
            numbered = enumerate(plain_rows(part))
            yield from (record for _, record in items_of(numbered, reading.recipe.records))


def text_sizes_in(rows: Any, columns: Sequence[str]) -> Counter[str]:
    """As `text_sizes`. A row that is long or invalid is not made an object."""

    def records() -> Iterator[object]:
        names = [field.name for field in rows.schema if may_hold_text(field.type)]
        for part in slices(rows.slice(0, SAMPLE_RECORDS).select(names)):
            with suppress(pa.ArrowException):
                part.validate(full=True)
                yield from plain_rows(part) if bytes_of(part) <= LONG_LINE else ()

    return text_sizes(records(), columns)


def fields_of(columns: Sequence[str], schema: Any) -> list[str]:
    """The top-level fields that hold `columns`."""
    names = schema.names
    return list(dict.fromkeys(path if path in names else steps_of(path)[0] for path in columns))


def fields_read(reading: Reading, columns: Sequence[str], schema: Any) -> list[str]:
    """Those that hold `columns`, and that of --group-by."""
    group = reading.recipe.group_by
    if not group or reading.recipe.records:
        return fields_of(columns, schema)
    names = (plain_name(group), plain_name(steps_of(group)[0]))
    if not (found := [name for name in schema.names if plain_name(name) in names]):
        raise Error(
            f"{reading.source.name} has no column {quoted([group])} for --group-by. Its columns "
            f"are: {', '.join(schema.names[:20])}."
        )
    return fields_of([*columns, *found], schema)


def text_batches(
    reading: Reading, rows: Any, columns: Sequence[str], first_row: int
) -> Iterator[Batch]:
    """The documents of a record batch, whose first row has the number `first_row` in its file."""
    if (column := flat_column(reading, rows, columns)) is not None and column.type in OFFSET_TYPES:
        return _from_buffers(reading, column, quoted(columns), first_row)
    own = [inside(reading.recipe.records, column) for column in columns]
    return record_batches(reading, records_of(reading, rows, columns, first_row), own, "row")


def flat_column(reading: Reading, rows: Any, columns: Sequence[str]) -> Any:
    """The array that is all of the text, if there is one."""
    is_flat = len(columns) == 1 and columns[0] in rows.schema.names
    return rows.column(columns[0]) if is_flat and not reading.recipe.needs_whole_rows else None


def records_of(
    reading: Reading, rows: Any, columns: Sequence[str], first_row: int
) -> Iterator[tuple[int, object]]:
    """Numbered records, with the fields that hold `columns`."""
    for part in slices(rows.select(fields_read(reading, columns, rows.schema))):
        if len(part) == 1:
            _claim_row(reading, bytes_of(part))
        plain = plain_rows(part, is_sparse=reading.recipe.whole_records)
        yield from items_of(enumerate(plain, first_row), reading.recipe.records)
        first_row += len(part)


def string_runs(reading: Reading, column: Any) -> Iterator[tuple[Int64s, memoryview, int | None]]:
    """The strings between nulls: their bounds in some data, and where the next null is."""
    for start in range(0, len(column), BATCH_DOCUMENTS):
        part = column.slice(start, BATCH_DOCUMENTS)
        validity, _, buffer = part.buffers()
        offsets, data = offsets_of(part).astype(np.int64), memoryview(buffer or b"").cast("B")
        if offsets[0] < 0 or offsets[-1] > len(data) or np.any(np.diff(offsets) < 0):
            raise damaged(reading.source.name, "the offsets of its text are out of order")
        first = 0
        if part.null_count:
            bits = np.frombuffer(validity, np.uint8)[part.offset // 8 :][: len(part) // 8 + 2]
            is_valid = np.unpackbits(bits, bitorder="little")[part.offset % 8 :][: len(part)]
            for null in np.flatnonzero(is_valid == 0).tolist():
                yield offsets[first : null + 1], data, start + null
                first = null + 1
        yield offsets[first:], data, None


def _from_buffers(reading: Reading, column: Any, name: str, first_row: int) -> Iterator[Batch]:
    for offsets, data, null in string_runs(reading, column):
        for first, stop in batch_spans(offsets, 0, len(offsets) - 1):
            low, high = int(offsets[first]), int(offsets[stop])
            if high - low > BATCH_BYTES:
                yield from parts_of(data[low:high])
            else:
                yield Batch(
                    bytes(data[low:high]), (offsets[first : stop + 1] - low).astype(np.int32)
                )
        if null is not None:
            reading.skip("row", first_row + null, f"{name} is null or missing")


def _claim_row(reading: Reading, size: int) -> None:
    if size > LONG_LINE:
        name = reading.source.name
        refuse_if_too_long(size, f"A row of {name}", "Divide it.")
        reason = f"for a row of {format_size(size)} in {name}"
        reading.claims.claim("row", _COPIES_AS_OBJECTS * size, reason)
