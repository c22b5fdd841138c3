"""Tables in memory: a `Dataset`, a DataFrame or Arrow's own, read by their columns."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from mmbpe.corpus.batch import BATCH_BYTES, Batch, joined
from mmbpe.corpus.formats import tables
from mmbpe.corpus.formats.arrow_values import OFFSET_TYPES, example_of, plain_rows, slices
from mmbpe.corpus.formats.lean_pyarrow import pa
from mmbpe.corpus.reading.columns import quoted
from mmbpe.corpus.reading.decoding import MARK_INVALID
from mmbpe.corpus.reading.left_out import note_columns
from mmbpe.corpus.reading.reading import Reading
from mmbpe.corpus.reading.records import inside, record_batches
from mmbpe.errors import Error

_ROWS_AT_ONCE = 1000


def frame_batches(reading: Reading, frames: Iterable[Any], most: int) -> Iterator[Batch]:
    batches: Iterator[Any] = filter(len, chain.from_iterable(map(_record_batches, frames)))
    if (first := next(batches, None)) is None:
        return
    columns = tables.choose_columns(reading, first.schema, lambda _names: [first])
    if not reading.recipe.whole_records:
        note_columns(reading, columns, tables.text_sizes_in(first, columns))
    batches = chain([first], batches)
    flat = tables.flat_column(reading, first, columns)
    if flat is not None and example_of(flat.type) in ("", b""):
        yield from _regrouped(reading, _strings(batches, columns[0]), quoted(columns), most)
        return

    def records(number: int = 1) -> Iterator[tuple[int, object]]:
        for rows in batches:
            yield from tables.records_of(reading, rows, columns, number)
            number += len(rows)

    own = [inside(reading.recipe.records, column) for column in columns]
    yield from record_batches(reading, records(), own, "item", most)


def _record_batches(frame: Any) -> Iterator[Any]:
    if hasattr(frame, "with_format"):
        shown = None if frame.format["output_all_columns"] else frame.format["columns"]
        for table in frame.with_format("arrow", columns=shown).iter(_ROWS_AT_ONCE):
            yield from table.to_batches()
    elif hasattr(frame, "iloc"):  # pandas would convert all its rows at once
        for start in range(0, len(frame), _ROWS_AT_ONCE):
            part = frame.iloc[start : start + _ROWS_AT_ONCE]
            arrays = {str(name): _array_of(series) for name, series in part.items()}
            yield from pa.table(arrays).to_batches()
    elif isinstance(frame, pa.Array | pa.ChunkedArray):
        yield from pa.table({"text": frame}).to_batches()
    else:
        yield from pa.RecordBatchReader.from_stream(frame)


def _array_of(series: Any) -> Any:
    """A column of mixed types becomes JSON, as it does in `datasets`."""
    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError, UnicodeError):
        return pa.array([json.dumps(value, default=lambda _: None) for value in series], pa.json_())


def _strings(batches: Iterable[Any], name: str) -> Iterator[Any]:
    """Arrays with offsets. A DataFrame's rows may be of another type further down."""
    for rows in batches:
        if name not in rows.schema.names:
            raise Error(f"A table in texts= has no column {quoted([name])}, unlike the first.")
        if (column := rows.column(name)).type in OFFSET_TYPES:
            yield column
        elif example_of(column.type) in ("", b""):
            yield from (
                part.column(0).cast(pa.large_binary()) for part in slices(rows.select([name]))
            )
        else:
            values = (row[name] for row in plain_rows(rows.select([name])))
            texts = [v.encode(errors=MARK_INVALID) if isinstance(v, str) else None for v in values]
            yield pa.array(texts, pa.large_binary())


def _regrouped(reading: Reading, arrays: Iterable[Any], name: str, most: int) -> Iterator[Batch]:
    """Cut where `record_batches` would, since the bytes of a spool name its cache."""
    held: list[Batch] = []
    size = count = rows_before = 0
    for array in arrays:
        for offsets, data, null in tables.string_runs(reading, array):
            while len(offsets) > 1:
                full = int(offsets.searchsorted(offsets[0] + BATCH_BYTES - size))
                taken = min(full, most - count, len(offsets) - 1)
                bounds = (offsets[: taken + 1] - offsets[0]).astype(np.int32)
                held.append(Batch(bytes(data[offsets[0] : offsets[taken]]), bounds))
                size, count, offsets = size + int(bounds[-1]), count + taken, offsets[taken:]
                if size >= BATCH_BYTES or count >= most:
                    yield joined(held)
                    held, size, count = [], 0, 0
            if null is not None:
                if held:
                    yield joined(held)
                    held, size, count = [], 0, 0
                reading.skip("item", rows_before + null + 1, f"{name} is null or missing")
        rows_before += len(array)
    if held:
        yield joined(held)
