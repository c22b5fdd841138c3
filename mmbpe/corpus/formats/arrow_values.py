"""Arrow's types and rows as Python's values, in slices that are small as objects."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from mmbpe.corpus.batch import BATCH_BYTES
from mmbpe.corpus.formats.lean_pyarrow import pa
from mmbpe.corpus.reading.columns import leaves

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


def may_hold_text(kind: Any) -> bool:
    return is_untyped(kind) or any(value == "" for _, value in leaves(example_of(kind)))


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
