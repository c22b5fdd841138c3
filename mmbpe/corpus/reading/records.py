"""Gathers records that are read one at a time into batches."""

from collections.abc import Iterable, Iterator, Sequence

from mmbpe.corpus.batch import BATCH_BYTES, BATCH_DOCUMENTS, Batch, batch_of
from mmbpe.corpus.reading.columns import Unusable, quoted, text_of
from mmbpe.corpus.reading.reading import Reading
from mmbpe.corpus.reading.whole_records import document_of


def note_columns(reading: Reading, columns: Sequence[str]) -> None:
    """Have the summary name columns that the user did not."""
    if reading.recipe.columns_chosen or not reading.recipe.columns:
        reading.statistics.columns = [quoted(columns)]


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
