"""The documents of `texts=`: strings, rows, batches of rows, or tables."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from mmbpe.corpus.batch import Batch
from mmbpe.corpus.reading.columns import USUAL_NAMES, WHOLE_RECORD, ColumnSurvey, steps_of
from mmbpe.corpus.reading.left_out import note_columns, text_sizes
from mmbpe.corpus.reading.reading import Reading
from mmbpe.corpus.reading.records import items_of, record_batches
from mmbpe.errors import Error, UsageError
from mmbpe.runtime.sizes import MIB


def batches_of_texts(texts: Iterable[object], reading: Reading, most: int) -> Iterator[Batch]:
    """Batches of at most `most` documents. The same documents are always cut alike."""
    items = _drawn([texts] if _is_table(texts) else texts)
    first = list(islice(items, 1))
    items = chain(first, items)
    if first and _is_table(first[0]):
        from mmbpe.corpus.formats.frames import frame_batches

        yield from frame_batches(reading, items, most)
        return
    if first and _is_batch(first[0], reading):
        name = str(next(iter(first[0])))
        is_usual = len(first[0]) > 1 and any(usual in first[0] for usual in USUAL_NAMES)
        if not is_usual and not getattr(texts, "__qualname__", "").endswith("Dataset.iter"):
            doubt = "Each dict of lists in texts= is read as many rows. To join a list instead"
            reading.statistics.doubt("records", f"{doubt}, name it as in column='{name}[]'.")
        items = (row for item in items for row in _rows_of(item))
    columns, records = _columns_of(
        iter(items_of(enumerate(items, 1), reading.recipe.records)), reading
    )
    yield from record_batches(reading, records, columns, "item", most)


def _drawn(texts: Iterable[Any]) -> Iterator[Any]:
    """Keeps a streaming dataset's network error from being blamed on the spool file."""
    try:
        yield from texts
    except OSError as error:
        raise Error(f"Reading texts= failed: {error!r}. Call again to go on.") from error


def _is_table(value: Any) -> bool:
    """Whether it holds Arrow's columns, or can give them. No library is imported to tell."""
    if getattr(sys.modules.get("datasets"), "Dataset", None) in type(value).__mro__:
        return bool(value.format["type"] != "custom")  # a transform is applied to rows
    if type(value).__module__.startswith("pyarrow"):
        return hasattr(value, "__arrow_c_stream__") or hasattr(value, "__arrow_c_array__")
    return hasattr(type(value), "__arrow_c_stream__") and hasattr(type(value), "columns")


def _is_batch(item: object, reading: Reading) -> bool:
    """Whether a dict is many rows, as `Dataset.iter` gives them, and not one row of lists."""
    recipe = reading.recipe
    if not isinstance(item, Mapping) or not _has_columns(item) or recipe.records:
        return False
    firsts = {name: values[0] for name, values in item.items()}
    if any(isinstance(v, Mapping) and ("role" in v or "from" in v) for v in firsts.values()):
        return False  # a conversation
    for name, *rest in filter(None, map(steps_of, recipe.columns)):
        if rest[:1] == ["[]"] and not isinstance(firsts.get(name), list | tuple | np.ndarray):
            return False
    return True


def _has_columns(item: Mapping[Any, Any]) -> bool:
    lengths = {
        len(v) if isinstance(v, list) or (isinstance(v, np.ndarray) and v.ndim) else 0
        for v in item.values()
    }
    return len(lengths) == 1 and lengths != {0}


def _rows_of(batch: object) -> Iterable[object]:
    if not isinstance(batch, Mapping) or not _has_columns(batch):
        return [batch]
    return (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))


def _columns_of(
    records: Iterator[tuple[int, object]], reading: Reading
) -> tuple[Sequence[str], Iterator[tuple[int, object]]]:
    """The columns of rows, or the whole record for strings, and all the records again."""
    if reading.recipe.whole_records:
        return reading.recipe.columns, records
    survey = ColumnSurvey(reading.recipe.columns, reading.source.name)
    seen: list[tuple[int, object]] = []
    has_rows = False
    for number, item in records:
        seen.append((number, item))
        has_rows |= isinstance(item, Mapping)
        if not has_rows and isinstance(item, str | bytes):
            break
        if item is not None:
            survey.see(item)
        if survey.has_seen_enough(is_tired=survey.text_length > MIB) or len(seen) >= 1000:
            break
        if survey.text_length > 4 * MIB:
            break
    if not has_rows and not any(isinstance(item, list | tuple) for _, item in seen):
        return (WHOLE_RECORD,), chain(seen, records)
    if not has_rows and not reading.recipe.columns:
        raise UsageError(
            "texts= takes strings or dicts, not lists. Flatten batches with "
            "itertools.chain.from_iterable."
        )
    columns = survey.choice()
    note_columns(reading, columns, text_sizes((item for _, item in seen), columns))
    return columns, chain(seen, records)
