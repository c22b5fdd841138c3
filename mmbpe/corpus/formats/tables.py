"""What Parquet, Arrow and tables in memory share: from record batches to columns and documents."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

from numpy.typing import NDArray

from mmbpe.corpus.account import NULL, Unusable
from mmbpe.corpus.batch import KEPT, Batch, Columns, column_of, rows_of
from mmbpe.corpus.columns import ABSENT, plain_name, quoted, steps_of, value_at
from mmbpe.corpus.context import ReadContext
from mmbpe.corpus.formats import arrow_values as arrow
from mmbpe.corpus.formats.arrow_values import pa
from mmbpe.corpus.memory import LONG_RECORD, refuse_if_too_long
from mmbpe.corpus.records import Records, items_of, kept_value, plain_value, record_batches, widened
from mmbpe.corpus.sources.decoding import damaged
from mmbpe.corpus.text_column import ColumnSurvey
from mmbpe.errors import Error
from mmbpe.runtime import budget
from mmbpe.runtime.sizes import MIB, format_size

_COPIES_AS_OBJECTS = 10  # a str takes up to four bytes a character, and is joined and encoded


@contextmanager
def explained_arrow_errors(context: ReadContext) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, ValueError, EOFError) as error:
        if getattr(error, "errno", None) or isinstance(error, Error):
            raise
        raise damaged(context.name, str(error) or "it ends too early") from None
    finally:
        if not budget.spare_memory():
            pa.default_memory_pool().release_unused()


def choose_columns(
    context: ReadContext, schema: Any, first_rows: Callable[[list[str]], Iterable[Any]]
) -> None:
    """By the schema if it can tell, else by the record batches that `first_rows` gives."""
    parsing = context.parsing
    if parsing.whole_records:
        # With none of them, the first column makes each row a record that the job can refuse.
        fields = (*parsing.columns, *parsing.other_columns)
        wanted = [name for name in schema.names if plain_name(name) in fields]
        context.parsing = parsing._replace(columns=tuple(wanted or schema.names[:1]))
        return
    survey = ColumnSurvey(context)
    example = {field.name: arrow.example_of(field.type) for field in schema}
    for _, record in items_of([(0, example)], parsing.records):
        if isinstance(record, Unusable):
            raise Error(f"In {context.name}, {record}. Check --records.")
        survey.see(record)
    # The type of JSON or of a map does not tell what is in it.
    untyped = [field.name for field in schema if arrow.is_untyped(field.type)]
    if (context.is_preview or not survey.is_certain) and (untyped or len(survey.paths) > 1):
        names = _fields_of([parsing.records] if parsing.records else survey.paths + untyped, schema)
        with suppress(UnicodeError):  # it is repaired later, and there is enough to go by
            for _, record in _records(context, (rows.select(names) for rows in first_rows(names))):
                survey.see(record)
                if survey.has_seen_enough() or survey.records > 1000:
                    break
    survey.choose(prefix=f"{parsing.records}[]." * bool(parsing.records))


def surveyed(context: ReadContext, schema: Any, batches: Iterator[Any]) -> Iterator[Any]:
    """`batches` again, once the first of them have shown which columns hold the text."""
    seen: list[Any] = []

    def first_rows(_names: list[str]) -> Iterator[Any]:
        while sum(rows.nbytes for rows in seen) < MIB and (rows := next(batches, None)) is not None:
            seen.append(rows)
            yield rows

    choose_columns(context, schema, first_rows)
    return chain((seen.pop(0) for _ in range(len(seen))), batches)


def _fields_of(columns: Sequence[str], schema: Any) -> list[str]:
    """The top-level fields that hold `columns`, of which an optional one may not be there."""
    fields = (path if path in schema.names else steps_of(path)[0] for path in columns)
    return [name for name in dict.fromkeys(fields) if name in schema.names]


def fields_read(context: ReadContext, schema: Any) -> list[str]:
    """Those of the text, and those beside it."""
    return _fields_of([*context.parsing.columns, *fields_beside(context, schema)], schema)


def fields_beside(context: ReadContext, schema: Any) -> list[str]:
    """Those of the filters, of --group-by and of --keep."""
    if (parsing := context.parsing).records:
        return []
    paths = filter(None, (*parsing.values, parsing.group_by))
    kept = filter(None, (_field_for(schema, path) for path in context.kept))
    return [*dict.fromkeys([*(field_of(context, schema, path) for path in paths), *kept])]


def _field_for(schema: Any, path: str) -> str | None:
    for spelling in (path, steps_of(path)[0]):
        for name in (spelling, *(n for n in schema.names if plain_name(n) == plain_name(spelling))):
            if name in schema.names:
                return str(name)
    return None


def field_of(context: ReadContext, schema: Any, path: str) -> str:
    """The top-level field that holds the column of a filter or a group."""
    if (name := _field_for(schema, path)) is not None:
        return name
    raise Error(
        f"{context.name} has no column {quoted([path])}. Its columns are: "
        f"{', '.join(schema.names[:20])}."
    )


def text_batches(context: ReadContext, rows: Any, first_row: int) -> Iterator[Batch]:
    """The documents of a record batch, whose first row has the number `first_row` in its file."""
    if not is_flat(context, rows.schema):
        yield from record_batches(context, records_of(context, [rows], first_row), "row")
        return
    for item in flat_items(context, [rows], first_row, cuts_long=True):
        if isinstance(item, Batch):
            yield item
        else:
            context.skip("row", *item)


def flat_items(
    context: ReadContext, batches: Iterable[Any], number: int = 1, *, cuts_long: bool = False
) -> Iterator[Batch | tuple[int, Unusable, Columns]]:
    """Of tables that are `is_flat`: their batches, and for each null what `context.skip` takes."""
    parsing = context.parsing
    null = Unusable(f"{quoted(parsing.columns)} is null", NULL)
    most = context.batch_bytes
    for rows in batches:
        columns = {f".{path}": _values_of(context, rows, path) for path in parsing.values}
        columns |= {KEPT + path: _kept_of(context, rows, path) for path in context.kept}
        for item in arrow.string_batches(rows.column(parsing.columns[0]), columns, cuts_long, most):
            if isinstance(item, Batch):
                yield item
            else:
                yield number + item, null, rows_of(columns, slice(item, item + 1))
        number += len(rows)


def is_flat(context: ReadContext, schema: Any) -> bool:
    """Whether one array of strings is all of the text, so that no row need become an object."""
    first, *others = context.parsing.columns
    is_one = not others and not context.parsing.needs_rows and first in schema.names
    return is_one and arrow.is_string(schema.field(first).type)


def _values_of(context: ReadContext, rows: Any, path: str) -> NDArray[Any]:
    if not isinstance(found := _column_at(rows, field_of(context, rows.schema, path), path), list):
        return values_in(found)
    context.account.lacking[path] += sum(value is ABSENT for value in found)
    return column_of([None if value is ABSENT else plain_value(value) for value in found])


def _kept_of(context: ReadContext, rows: Any, path: str) -> NDArray[Any]:
    name = _field_for(rows.schema, path)
    found = [ABSENT] * len(rows) if name is None else _column_at(rows, name, path)
    if isinstance(found, list):
        values = found
    elif found.type == pa.float32():
        values = [*values_in(found)]
    else:
        values = arrow.plain_values(found)
    return column_of([kept_value(value, path, context)[0] for value in values])


def _column_at(rows: Any, name: str, path: str) -> Any:
    """The array at a path in the field `name`, or where there is none, a list of the values."""
    column, rest = rows.column(name), () if plain_name(name) == plain_name(path) else steps_of(path)
    for step in rest[1:]:
        if not pa.types.is_struct(column.type) or column.type.get_field_index(step) < 0:
            return [value_at(row, path) for row in arrow.plain_rows(rows.select([name]))]
        column = column.flatten()[column.type.get_field_index(step)]
    return column


def values_in(column: Any) -> NDArray[Any]:
    """An array as a batch's column."""
    if (numbers := arrow.numbers_of(column)) is not None:
        return numbers
    values = column.to_pylist()
    is_plain = arrow.example_of(column.type) == ""
    return column_of(values if is_plain else [*map(plain_value, values)])


def records_of(context: ReadContext, batches: Iterable[Any], first_row: int = 1) -> Records:
    """Numbered records, with the fields that are read."""
    chosen = (rows.select(fields_read(context, rows.schema)) for rows in batches)
    return _records(context, chosen, first_row)


def _records(context: ReadContext, batches: Iterable[Any], number: int = 1) -> Records:
    for part in chain.from_iterable(map(arrow.slices, batches)):
        if len(part) == 1 and (size := arrow.bytes_of(part)) > LONG_RECORD:
            refuse_if_too_long(size, f"a row of {context.name}", "Divide it.")
            reason = f"for a row of {context.name}, of {format_size(size)}"
            context.claims.claim("row", _COPIES_AS_OBJECTS * size, reason)
        plain = arrow.plain_rows(part, is_sparse=context.parsing.whole_records)
        if context.parsing.values or context.kept:
            _widen(plain, part.schema)
        yield from items_of(enumerate(plain, number), context.parsing.records)
        number += len(part)


def _widen(rows: list[Any], fields: Iterable[Any]) -> None:
    """So that each float32 compares as it does in an array."""
    for field in fields:
        is_struct, name = pa.types.is_struct(field.type), field.name
        if is_struct or field.type == pa.float32():
            holders = [row for row in rows if row.get(name) is not None]
            if is_struct:
                _widen([row[name] for row in holders], field.type)
            for row in () if is_struct else holders:
                row[name] = widened(row[name])
