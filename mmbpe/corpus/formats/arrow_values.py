"""Arrow's arrays as batches, as numpy's arrays, and as Python's values in small slices."""

import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmbpe.corpus.batch import (
    BATCH_BYTES,
    BATCH_DOCUMENTS,
    Batch,
    Columns,
    batch_spans,
    parts_of,
    rows_of,
)
from mmbpe.corpus.memory import refuse_if_too_long

# pyarrow's own allocator keeps the memory of a large page after it is freed, outside any budget.
# So it gets the system's, unless the program has already imported it or chosen one.
_SETTING = "ARROW_DEFAULT_MEMORY_POOL"
_is_chosen = _SETTING in os.environ
os.environ.setdefault(_SETTING, "system")
try:
    import pyarrow

    pa = pyarrow
    pa.default_memory_pool()  # the setting is read once, here at the latest
finally:
    if not _is_chosen:
        del os.environ[_SETTING]


_STRINGS = (pa.string(), pa.large_string(), pa.string_view())
_BINARIES = (pa.binary(), pa.large_binary(), pa.binary_view())
OFFSET_TYPES = {
    pa.string(): np.int32,
    pa.binary(): np.int32,
    pa.large_string(): np.int64,
    pa.large_binary(): np.int64,
}


def example_of(kind: Any) -> object:
    """A value of this type, as far as the choice of a column cares."""
    if kind in _STRINGS or kind in _BINARIES:
        return "" if kind in _STRINGS else b""
    if pa.types.is_map(kind):
        return 0
    if pa.types.is_struct(kind):
        return {field.name: example_of(field.type) for field in kind}
    if pa.types.is_dictionary(kind):
        return example_of(kind.value_type)
    return [example_of(kind.value_type)] if hasattr(kind, "value_type") else 0


def is_untyped(kind: Any) -> bool:
    inner = (kind.field(at).type for at in range(kind.num_fields))
    return isinstance(kind, pa.JsonType | pa.MapType) or any(map(is_untyped, inner))


def plain_rows(rows: Any, *, is_sparse: bool = False) -> list[Any]:
    """The rows as JSON Lines would give them.

    A struct has the keys of all rows. With `is_sparse`, those that are null in a row are left out.
    """
    plain: list[Any] = rows.to_pylist()
    for field in rows.schema:
        for row in plain if is_sparse or is_untyped(field.type) else ():
            row[field.name] = _plain(row[field.name], field.type, is_sparse)
    return plain


def plain_values(column: Any) -> list[Any]:
    """As `plain_rows`, for one array."""
    values: list[Any] = column.to_pylist()
    return [_plain(v, column.type, False) for v in values] if is_untyped(column.type) else values


def _plain(value: Any, kind: Any, is_sparse: bool) -> object:
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    if isinstance(kind, pa.MapType):
        return {str(key): _plain(item, kind.item_type, is_sparse) for key, item in value}
    if isinstance(kind, pa.StructType):
        fields = (field for field in kind if not is_sparse or value[field.name] is not None)
        return {field.name: _plain(value[field.name], field.type, is_sparse) for field in fields}
    is_list = isinstance(value, list) and hasattr(kind, "value_type")
    return [_plain(item, kind.value_type, is_sparse) for item in value] if is_list else value


def slices(rows: Any) -> Iterator[Any]:
    """Slices that are small as Python objects, however unevenly the text lies."""
    if len(rows) <= 1 or (len(rows) <= 4096 and bytes_of(rows) <= BATCH_BYTES):
        yield rows
    else:
        yield from slices(rows.slice(0, len(rows) // 2))
        yield from slices(rows.slice(len(rows) // 2))


def bytes_of(rows: Any) -> int:
    """`nbytes` counts all that a slice shares with its array, if that has views or a dictionary."""
    size = 0
    for column in rows.columns:
        if column.type in (pa.string_view(), pa.binary_view()):
            views = np.frombuffer(
                column.buffers()[1], np.int32, 4 * len(column), 16 * column.offset
            )
            size += int(views[::4].sum())
        elif pa.types.is_dictionary(column.type) and column.type.value_type in OFFSET_TYPES:
            ends = offsets_of(column.dictionary)
            used = np.array([at for at in column.indices.to_pylist() if at is not None], np.int64)
            size += int((ends[used + 1] - ends[used]).sum())
        else:
            size += column.nbytes
    return size


def offsets_of(column: Any) -> Any:
    offsets = np.frombuffer(column.buffers()[1], OFFSET_TYPES[column.type])
    return offsets[column.offset : column.offset + len(column) + 1]


def is_string(kind: Any) -> bool:
    return example_of(kind) in ("", b"")


def string_batches(
    column: Any, columns: Columns, cuts_long: bool, most: int = BATCH_BYTES
) -> Iterator[Batch | int]:
    """An array of any kind of strings, with `columns` beside it. Each null comes as its row.

    With `cuts_long`, a long string comes in parts, and so is never copied whole.
    """
    if column.type not in OFFSET_TYPES:
        start = 0
        for part in slices(pa.record_batch([column], [""])):
            own = rows_of(columns, slice(start, start + len(part)))
            for item in string_batches(_with_offsets(part.column(0)), own, cuts_long, most):
                yield start + item if isinstance(item, int) else item
            start += len(part)
        return
    for start in range(0, len(column), BATCH_DOCUMENTS):
        part = column.slice(start, BATCH_DOCUMENTS)
        offsets = offsets_of(part).astype(np.int64)
        data = memoryview(part.buffers()[2] or b"").cast("B")
        if offsets[0] < 0 or offsets[-1] > len(data) or np.any(np.diff(offsets) < 0):
            raise ValueError("the offsets of its text are out of order")
        run = 0
        for null in [*np.flatnonzero(_nulls_of(part)).tolist(), len(part)]:
            for first, stop in batch_spans(bounds := offsets[run : null + 1], most):
                low, high = int(bounds[first]), int(bounds[stop])
                own = rows_of(columns, slice(start + run + first, start + run + stop))
                if cuts_long and stop == first + 1 and high - low > BATCH_BYTES:
                    yield from parts_of(data[low:high], False, False, own)
                else:
                    refuse_if_too_long(high - low, "a text", "Save it as a file.")
                    ends = (bounds[first : stop + 1] - low).astype(np.int32)
                    yield Batch(bytes(data[low:high]), ends, columns=own)
            if null < len(part):
                yield start + null
            run = null + 1


def _with_offsets(column: Any) -> Any:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary.cast(pa.large_binary()).take(column.indices)
    return column.cast(pa.large_binary())


def _nulls_of(column: Any) -> NDArray[np.bool_]:
    return ~bits_of(column, 0) if column.null_count else np.zeros(0, bool)


def bits_of(column: Any, buffer: int) -> NDArray[np.bool_]:
    """Buffer 0 says which values are not null, and buffer 1 of bools which are true.

    Without `pyarrow.compute`, which is slow to import.
    """
    if (data := column.buffers()[buffer]) is None:
        return np.ones(len(column), bool)
    packed = np.frombuffer(data, np.uint8)[column.offset // 8 :]
    bits = np.unpackbits(packed[: len(column) // 8 + 2], bitorder="little")
    return bits[column.offset % 8 :][: len(column)].view(bool)


def numbers_of(column: Any) -> NDArray[Any] | None:
    """With NaN for a null. None unless that array can hold them exactly."""
    kind = column.type
    if not (pa.types.is_floating(kind) or (pa.types.is_integer(kind) and not column.null_count)):
        return None
    letter = "f" if pa.types.is_floating(kind) else "i" if pa.types.is_signed_integer(kind) else "u"
    dtype = np.dtype(f"{letter}{kind.byte_width}")
    numbers = np.frombuffer(column.buffers()[1], dtype, len(column), column.offset * dtype.itemsize)
    return np.where(_nulls_of(column), np.nan, numbers) if column.null_count else numbers
