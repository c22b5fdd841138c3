"""Gathers records that are read one at a time into batches."""

from collections.abc import Iterable, Iterator, Sequence

from mmbpe.corpus.batch import BATCH_BYTES, BATCH_DOCUMENTS, Batch, batch_of
from mmbpe.corpus.reading.columns import Unusable, quoted, text_of, values_at
from mmbpe.corpus.reading.reading import Reading
from mmbpe.corpus.reading.whole_records import document_of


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
    size = 0
    for number, record in records:
        fault = None
        try:
            if isinstance(record, Unusable):
                raise record
            if reading.recipe.whole_records:
                documents.append(
                    document_of(record, columns, noun, reading.records_before + number)
                )
            else:
                documents.append(text_of(record, columns))
            size += len(documents[-1])
        except Unusable as unusable:
            fault = str(unusable)
        if documents and (fault or size >= BATCH_BYTES or len(documents) >= most):
            yield batch_of(documents)
            documents, size = [], 0
        if fault:
            reading.skip(noun, number, fault)
    if documents:
        yield batch_of(documents)
