"""Gathers records that are read one at a time into batches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real

import numpy as np

from mmbpe.corpus.batch import BATCH_BYTES, BATCH_DOCUMENTS, Batch, batch_of
from mmbpe.corpus.reading.columns import Unusable, plain_name, quoted, text_of, values_at
from mmbpe.corpus.reading.reading import Reading
from mmbpe.corpus.reading.whole_records import document_of

_LONGEST_GROUP = 1000  # characters


def items_of(rows: Iterable[tuple[int, object]], path: str) -> Iterable[tuple[int, object]]:
    """For --records: the items of the list at `path` in each row, under that row's number."""
    if not path:
        return rows
    missing = [Unusable(f"there is no list at {quoted([path])}")]
    return (
        (number, item)
        for number, row in rows
        for items in values_at(row, path)
        for item in (items if isinstance(items, list | tuple) else missing)
    )


def inside(records: str, column: str) -> str:
    """A path from a row as one from its records: `data` and `data[].text` give `text`."""
    prefix = f"{records}[]"
    return (column[len(prefix) + 1 :] or ".") if records and column.startswith(prefix) else column


def record_batches(
    reading: Reading,
    records: Iterable[tuple[int, object]],
    columns: Sequence[str],
    noun: str,
    most: int = BATCH_DOCUMENTS // 4,
) -> Iterator[Batch]:
    """The text of numbered records. An `Unusable` stands for one that could not be parsed."""
    documents: list[bytes] = []
    groups: list[str] = []
    size = 0

    def batch() -> Batch:
        return batch_of(documents)._replace(groups=np.array(groups, object) if groups else None)

    for number, record in records:
        fault = None
        try:
            if isinstance(record, Unusable):
                raise record
            group = [_group_of(record, column)] if (column := reading.recipe.group_by) else []
            if reading.recipe.whole_records:
                documents.append(
                    document_of(record, columns, noun, reading.records_before + number)
                )
            else:
                documents.append(text_of(record, columns))
            size += len(documents[-1])
            groups += group
        except Unusable as unusable:
            fault = str(unusable)
        if documents and (fault or size >= BATCH_BYTES or len(documents) >= most):
            yield batch()
            documents, groups, size = [], [], 0
        if fault:
            reading.skip(noun, number, fault)
    if documents:
        yield batch()


def _group_of(record: object, column: str) -> str:
    values = [value for value in values_at(record, column) if value is not None]
    if not values and isinstance(record, Mapping):
        values = [record[key] for key in record if plain_name(str(key)) == plain_name(column)]
    match values:
        case [] | [None]:
            raise Unusable(f"{quoted([column])} is null or missing")
        case [str(value)] if len(value) <= _LONGEST_GROUP:
            return value
        case [bool(value)]:
            return str(value).lower()
        case [Real() as value] if abs(float(value)) < 2**53 and float(value).is_integer():
            return str(int(float(value)))  # a reader of JSON gives every number as a float
    raise Unusable(f"{quoted([column])} is not one short string or whole number")
