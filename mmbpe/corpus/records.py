"""Gathers records that are read one at a time into batches."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from mmbpe.corpus.account import MISSING, NULL, Unusable
from mmbpe.corpus.batch import (
    BATCH_BYTES,
    BATCH_DOCUMENTS,
    GROUP,
    KEPT,
    PLACE,
    Batch,
    Columns,
    batch_of,
    column_of,
)
from mmbpe.corpus.columns import (
    ABSENT,
    fields_of,
    inside,
    plain_name,
    quoted,
    text_of,
    value_at,
    values_at,
)
from mmbpe.corpus.context import ReadContext
from mmbpe.corpus.sources.decoding import MARK_INVALID
from mmbpe.corpus.text_column import ColumnSurvey, required_of
from mmbpe.errors import Error
from mmbpe.runtime.sizes import MIB

# Each with its number in its file. An `Unusable` stands for one that could not be parsed.
Records: TypeAlias = Iterable[tuple[int, object]]

# What `kept_value` gives for a field that is not there, and the keys under which it gives a CSV's
# cell, which may stand for a number, and a number that is to keep its width.
LACKING: dict[str, object] = {}
CELL, FLOAT32 = "cell", "float32"

_LONGEST_KEPT = MIB  # characters
_LONGEST_GROUP = 1000  # characters
_MOST_RECORDS_HELD = 1000


class WithText(tuple[object, bytes]):
    """A record with the JSON that it was parsed from, if it was parsed at all."""


def items_of(rows: Records, path: str) -> Records:
    """For --records: the items of the list at `path` in each row, under that row's number."""
    if not path:
        return rows
    fault = f"there is no list at {quoted([path])}"
    return (
        (number, item)
        for number, row in rows
        for items in values_at(row, path)
        for item in (
            items
            if isinstance(items, list | tuple)
            else [Unusable(fault, NULL if items is None else MISSING)]
        )
    )


def surveyed(context: ReadContext, records: Records) -> Records:
    """`records` again, once the first of them have shown which columns hold the text."""
    survey, records, seen = ColumnSurvey(context), iter(records), []
    for number, record in () if context.parsing.whole_records else records:
        seen.append((number, record))
        if record is not None and not isinstance(record, Unusable):
            survey.see(record)
        if survey.has_seen_enough() or len(seen) >= _MOST_RECORDS_HELD:
            break
    if survey.records:
        survey.choose()
    return chain(seen, records)


def record_batches(
    context: ReadContext,
    records: Records,
    noun: str,
    most: int = BATCH_DOCUMENTS // 4,
    *,
    are_cells: bool = False,
) -> Iterator[Batch]:
    """The documents at the context's columns. A message calls a record `noun`."""
    parsing, required = context.parsing, required_of(context)
    columns = [inside(parsing.records, column) for column in parsing.columns]
    names = [f".{path}" for path in parsing.values] + [KEPT + path for path in context.kept]
    names += [GROUP] * bool(parsing.group_by) + [PLACE] * parsing.whole_records
    documents: list[bytes] = []
    rows: list[list[object]] = []
    size = kept_size = 0

    def columns_of(rows: list[list[object]]) -> Columns:
        return dict(zip(names, map(column_of, zip(*rows, strict=True)), strict=False))

    for number, record in records:
        fault, row, text = None, [], None
        try:
            if type(record) is WithText:
                record, text = record
            if isinstance(record, Unusable):
                raise record
            if names:
                row = [_value_of(record, path, context) for path in parsing.values]
                for path in context.kept:
                    value, length = kept_value(value_at(record, path), path, context)
                    row.append({CELL: value} if are_cells and type(value) is str else value)
                    kept_size += length
                row += [_group_of(record, parsing.group_by)] if parsing.group_by else []
            if parsing.whole_records:
                row.append(f"{noun} {context.records_before + number}")
                documents.append(text or _as_json(record, [*columns, *parsing.other_columns]))
            elif parsing.by_field:
                documents.append(fields_of(record, columns, parsing.columns_chosen))
            else:
                documents.append(text_of(record, columns, required))
            size += len(documents[-1])
            rows.append(row)
        except Unusable as unusable:
            fault = unusable.with_traceback(None)
        is_full = size + kept_size * context.is_for_kept >= BATCH_BYTES or len(documents) >= most
        if documents and (fault or is_full):
            yield batch_of(documents, columns=columns_of(rows))
            documents, rows, size, kept_size = [], [], 0, 0
        if fault:
            context.skip(noun, number, fault, columns_of([row]))
    if documents:
        yield batch_of(documents, columns=columns_of(rows))


def _value_of(record: object, path: str, context: ReadContext) -> object:
    if (value := value_at(record, path)) is ABSENT:
        context.account.lacking[path] += 1
        return None
    return plain_value(value)


def kept_value(value: Any, path: str, context: ReadContext) -> tuple[object, int]:
    """A value as JSON can hold it, and about how long it is.

    Whatever nests deeper than a list of simple values becomes JSON text, so a dict is never data.
    """
    if value is None or type(value) in (int, float, bool):
        return value, 0
    if value is ABSENT:
        return LACKING, 0
    if type(value) is np.float32:
        return {FLOAT32: widened(value)}, 0
    try:
        if type(value) is not str:
            text = _dumps_kept(value)
            value = text if text.startswith("{") else json.loads(text)
            if type(value) is list and any(type(item) in (list, dict) for item in value):
                value = text
        else:
            text = value
        if len(text) <= _LONGEST_KEPT:
            return value, len(text)
        fault = f"has a value longer than the limit of {_LONGEST_KEPT:,} characters"
    except UnicodeError:
        fault = "holds bytes that are not text"
    except (TypeError, ValueError, RecursionError) as error:
        fault = f"is not plain data ({error})"
    raise Error(f"In {context.name}, the column {quoted([path])} {fault}. Leave it out of --keep.")


def widened(float32: Any) -> float:
    """With no more digits than it has. By its bits, 0.7 would fail `>= 0.7`."""
    return float(str(np.float32(float32)))


def _plain_to_keep(value: Any) -> object:
    """Unlike a filter, this may lose nothing of an id."""
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, Decimal) and value.is_finite() and int(value.as_tuple().exponent) >= 0:
        return int(value)
    if type(value).__name__ in ("NAType", "NaTType"):  # the nulls of pandas
        return None
    if isinstance(value, np.datetime64):  # whose `tolist` may count nanoseconds
        return None if np.isnat(value) else str(value)
    return str(value) if (plain := plain_value(value)) is value else plain


def _group_of(record: object, column: str) -> str:
    match plain_value(value_at(record, column)):
        case None:
            raise Unusable(f"{quoted([column])} is null", NULL)
        case value if value is ABSENT:
            raise Unusable(f"{quoted([column])} is missing", MISSING)
        case str(value) | [str(value)] if len(value) <= _LONGEST_GROUP:
            return value
        case bool(value):
            return str(value).lower()
        case int(value):
            return str(value)
        case float(value) if value.is_integer():
            return str(int(value))
    raise Unusable(f"{quoted([column])} is not one short string or whole number")


def _as_json(record: object, fields: Sequence[str]) -> bytes:
    """Of a row, only the `fields` are kept."""
    if isinstance(record, bytes):
        return record
    if isinstance(record, Mapping):
        record = {k: record[k] for k in record if k in fields or plain_name(str(k)) in fields}
    try:
        return _dumps(record).encode(errors=MARK_INVALID)
    except (TypeError, ValueError, RecursionError) as error:
        raise Unusable(f"not plain data ({error})") from None


def plain_value(value: Any) -> object:
    """As JSON would have it, where there is a usual way."""
    if value is None or type(value) in (str, int, float, bool, list, dict):
        return value
    if isinstance(value, bytes):
        return value.decode(errors=MARK_INVALID)
    if isinstance(value, Mapping | Decimal):
        return dict(value) if isinstance(value, Mapping) else float(value)
    for method in ("tolist", "isoformat", "model_dump"):  # of numpy, datetime and pydantic
        if hasattr(value, method):
            return getattr(value, method)()
    return value


def _plain_or_fail(value: object) -> object:
    if (plain := plain_value(value)) is value:
        raise TypeError(f"it holds a {type(value).__name__}")
    return plain


_dumps = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_plain_or_fail).encode
_dumps_kept = json.JSONEncoder(
    ensure_ascii=False, separators=(",", ":"), default=_plain_to_keep
).encode
