"""The documents of `texts=`: strings, rows, batches of rows, or tables."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np

from mmbpe.corpus.batch import BATCH_BYTES, Batch, joined
from mmbpe.corpus.columns import WHOLE_RECORD, quoted, steps_of
from mmbpe.corpus.context import ReadContext
from mmbpe.corpus.formats.format import Format
from mmbpe.corpus.records import items_of, record_batches, surveyed
from mmbpe.corpus.sources.decoding import MARK_INVALID
from mmbpe.corpus.sources.source import Stream
from mmbpe.corpus.text_column import USUAL_NAMES
from mmbpe.errors import Error, UsageError

_ROWS_AT_ONCE = 1000


@dataclass(frozen=True, kw_only=True)
class TextsSource(Stream):
    items: Iterable[object] = field(compare=False)
    most: int  # documents in a batch, so that no more is drawn than a limit needs
    name: str = "texts"
    location: str = "texts"


class Texts(Format):
    def read(self, context: ReadContext) -> Iterator[Batch]:
        """The same documents are always cut into the same batches, whose bytes name their cache."""
        source = context.source
        assert isinstance(source, TextsSource)
        items = _drawn([source.items] if _is_table(source.items) else source.items)
        first = list(islice(items, 1))
        items = chain(first, items)
        if first and _is_table(first[0]):
            return _table_batches(context, items, source.most)
        if first and _is_batch(first[0], context):
            is_usual = len(first[0]) > 1 and any(usual in first[0] for usual in USUAL_NAMES)
            if not is_usual and not getattr(source.items, "__qualname__", "").endswith(".iter"):
                context.account.warn(
                    "records",
                    "Each dict of lists in texts= is read as many rows. To join a list instead, "
                    f"name it as in column='{next(iter(first[0]))}[]'.",
                )
            items = (row for item in items for row in _rows_of(item))
        records = iter(items_of(enumerate(items, 1), context.parsing.records))
        leading: list[tuple[int, object]] = []
        for record in islice(records, _ROWS_AT_ONCE):
            leading.append(record)
            if record[1] is not None:
                break
        example, parsing = leading[-1][1] if leading else None, context.parsing
        if isinstance(example, list | tuple) and not parsing.columns:
            raise UsageError(
                "texts= takes strings or dicts, not lists. Flatten batches with "
                "itertools.chain.from_iterable."
            )
        if isinstance(example, Mapping | list | tuple) or parsing.whole_records:
            rows = surveyed(context, chain(leading, records))
            return record_batches(context, rows, "item", source.most)
        context.parsing = parsing._replace(columns=(WHOLE_RECORD,))
        return record_batches(context, chain(leading, records), "item", source.most)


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


def _is_batch(item: object, context: ReadContext) -> bool:
    """Whether a dict is many rows, as `Dataset.iter` gives them, and not one row of lists."""
    parsing = context.parsing
    if not isinstance(item, Mapping) or not _has_columns(item) or parsing.records:
        return False
    firsts = {name: values[0] for name, values in item.items()}
    if any(isinstance(v, Mapping) and ("role" in v or "from" in v) for v in firsts.values()):
        return False  # a conversation
    for name, *rest in filter(None, map(steps_of, parsing.columns)):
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


def _table_batches(context: ReadContext, frames: Iterable[Any], most: int) -> Iterator[Batch]:
    from mmbpe.corpus.formats import tables

    batches: Iterator[Any] = filter(len, chain.from_iterable(map(_record_batches, frames)))
    if (first := next(batches, None)) is None:
        return
    batches = tables.surveyed(context, first.schema, chain([first], batches))
    if not tables.is_flat(context, first.schema):
        yield from record_batches(context, tables.records_of(context, batches), "item", most)
        return
    # As `record_batches` would cut them: when one is full, and before each null.
    held: list[Batch] = []
    size = count = 0
    for item in tables.flat_items(context, (_as_strings(context, rows) for rows in batches)):
        while isinstance(item, Batch) and item.size:
            taken = min(int(item.offsets.searchsorted(BATCH_BYTES - size)), most - count, item.size)
            held.append(item.slice(0, taken))
            size, count = size + len(held[-1].data), count + taken
            item = item.slice(taken, item.size)
            if size >= BATCH_BYTES or count >= most:
                yield joined(held)
                held, size, count = [], 0, 0
        if not isinstance(item, Batch):
            yield from [joined(held)] if held else []
            held, size, count = [], 0, 0
            context.skip("item", *item)
    if held:
        yield joined(held)


def _record_batches(frame: Any) -> Iterator[Any]:
    from mmbpe.corpus.formats.arrow_values import pa

    def array_of(series: Any) -> Any:
        """A column of mixed types becomes JSON, as it does in `datasets`."""
        try:
            return pa.array(series, from_pandas=True)
        except (pa.ArrowException, OverflowError, UnicodeError):
            return pa.array([json.dumps(v, default=lambda _: None) for v in series], pa.json_())

    if hasattr(frame, "with_format"):
        shown = None if frame.format["output_all_columns"] else frame.format["columns"]
        for table in frame.with_format("arrow", columns=shown).iter(_ROWS_AT_ONCE):
            yield from table.to_batches()
    elif hasattr(frame, "iloc"):  # pandas would convert all its rows at once
        for start in range(0, len(frame), _ROWS_AT_ONCE):
            part = frame.iloc[start : start + _ROWS_AT_ONCE]
            arrays = {str(name): array_of(series) for name, series in part.items()}
            yield from pa.table(arrays).to_batches()
    elif isinstance(frame, pa.Array | pa.ChunkedArray):
        yield from pa.table({"text": frame}).to_batches()
    else:
        yield from pa.RecordBatchReader.from_stream(frame)


def _as_strings(context: ReadContext, rows: Any) -> Any:
    """A DataFrame's text column may be of another type further down."""
    from mmbpe.corpus.formats.arrow_values import is_string, pa, plain_rows

    if (at := rows.schema.get_field_index(name := context.parsing.columns[0])) < 0:
        raise Error(f"A table in texts= has no column {quoted([name])}, unlike the first.")
    if is_string(rows.column(at).type):
        return rows
    values = (row[name] for row in plain_rows(rows.select([name])))
    texts = [v.encode(errors=MARK_INVALID) if isinstance(v, str) else None for v in values]
    return rows.set_column(at, name, pa.array(texts, pa.large_binary()))
