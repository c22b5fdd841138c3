"""Reads a row of ids as a document, with the loss mask that its other columns give."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmbpe.cache.export import chunks
from mmbpe.cache.export.token_files import PARQUET_IDS, PARQUET_MASK
from mmbpe.cache.imports.listing import FileSet
from mmbpe.cache.imports.readers import ImportOptions, Part, TokenChunk, TokenReader
from mmbpe.corpus.context import ReadContext
from mmbpe.corpus.formats.arrow_values import numbers_of, pa
from mmbpe.corpus.formats.parquet import opened_table
from mmbpe.corpus.formats.tables import explained_arrow_errors
from mmbpe.corpus.recipe import Parsing, Position
from mmbpe.errors import Error
from mmbpe.runtime.arrays import Int64s, bounds_of

_IDS = (PARQUET_IDS, "token_ids", "tokens", "ids")
_LABELS, _PADDING = "labels", "attention_mask"
_MASKS = (PARQUET_MASK, "completion_mask", "loss_mask", _LABELS)
_MAY_BE_A_MASK = re.compile(r"(?!special_tokens_mask$).*(mask|label|loss|weight|target).*", re.I)
_IGNORED_LABEL = -100


class ParquetReader(TokenReader):
    """A part is a range of row groups."""

    format = "parquet"

    def __init__(self, file: FileSet, options: ImportOptions) -> None:
        super().__init__(file, options)
        with self._opened() as (_, table):
            lists = [field.name for field in table.schema if _is_list_of_numbers(field.type)]
            known = [name for name in _IDS if name in lists]
            self._ids = options.column or next(iter(known), "")
            self._masks = [name for name in _MASKS if name in lists and name != self._ids]
            if options.mask_column or options.drop_mask:
                self._masks = [options.mask_column] if options.mask_column else []
            self._names = [self._ids, *self._masks, *[_PADDING] * (_PADDING in lists)]
            for name, option in ((self._ids, "--column"), (options.mask_column, "--mask-column")):
                if name is not None and lists.count(name) != 1:
                    raise Error(
                        f"{file.name} has no list of numbers named {name or PARQUET_IDS}. Its "
                        f"columns are {', '.join(table.schema.names)}. Name one with {option}; "
                        "text is for `mmbpe encode`."
                    )
            for name in () if options.mask_column or options.drop_mask else lists:
                if name not in self._names and _MAY_BE_A_MASK.fullmatch(name):
                    raise Error(
                        f"{file.name} has a column {name}, which may say what is learned. Name "
                        "the loss mask with --mask-column, or go without one with --drop-mask."
                    )
            self.has_mask = bool(self._masks)
            self._parts: list[tuple[int, Part]] = [(file.size, (0, table.groups))]
            if not table.is_a_copy and table.is_in_order(table.leaves_of(self._names)):
                self._parts = list(table.parts(self._names))

    @contextmanager
    def _opened(self) -> Iterator[tuple[ReadContext, Any]]:
        context = ReadContext(self.file.ids, 0, None, Parsing(self.format), Position(), ())
        with explained_arrow_errors(context), opened_table(context) as table:
            yield context, table

    def parts(self) -> Iterator[tuple[int, Part]]:
        return iter(self._parts)

    def chunks(self, part: Part) -> Iterator[TokenChunk]:
        with self._opened() as (context, table):
            row = sum(map(table.rows_in, range(part[0])))
            for group in range(*part):
                for rows in table.rows(group, table.leaves_of(self._names), []):
                    # pyarrow holds a row whole, and grows its buffers by doubling them.
                    context.claims.claim("rows", 4 * rows.nbytes, f"for a row of {self.file.name}")
                    yield from self._chunks_of(rows, row)
                    row += len(rows)

    def _chunks_of(self, rows: Any, first_row: int) -> Iterator[TokenChunk]:
        def fault(row: Any, how: str, remedy: str = "Mend it, or filter it out") -> Error:
            return Error(f"{self.file.name}, row {first_row + int(row) + 1}: {how}. {remedy}.")

        def row_of(token: Any) -> int:
            return int(bounds.searchsorted(token, "right")) - 1

        columns, bounds = {}, _flattened(rows[self._ids])[1]
        for name in self._names:
            if (column := rows[name]).null_count:
                raise fault(column.is_null().index(True).as_py(), f"{name} is null")
            values, own_bounds = _flattened(column)
            if (differs := own_bounds != bounds).any():
                remedy = "Mend it" + ", or pass --drop-mask" * (name != _PADDING)
                raise fault(differs.argmax() - 1, f"{name} is not as long as {self._ids}", remedy)
            if values.null_count:
                raise fault(row_of(values.is_null().index(True).as_py()), f"{name} holds a null")
            columns[name] = _numbers(values)
        ended = 0
        for start, stop in chunks.spans(0, max(int(bounds[-1]), 1)):
            ids, mask = columns[self._ids][start:stop], None
            ends = bounds[1 + ended : bounds.searchsorted(stop, "right")] - start
            is_kept = columns[_PADDING][start:stop] != 0 if _PADDING in columns else None
            for name in self._masks:
                values = columns[name][start:stop]
                is_learned = values != (_IGNORED_LABEL if name == _LABELS else 0)
                is_odd = is_learned & (values != (ids if name == _LABELS else 1))
                if (is_odd := is_odd if is_kept is None else is_odd & is_kept).any():
                    what = f"{_IGNORED_LABEL} nor the id there" if name == _LABELS else "0 nor 1"
                    raise fault(
                        row_of(start + is_odd.argmax()),
                        f"{name} has {values[is_odd.argmax()]}, which is neither {what}",
                        "Name the loss mask with --mask-column, or go without one with --drop-mask",
                    )
                mask = is_learned if mask is None else mask & is_learned
            if is_kept is not None and not is_kept.all():
                ids = np.where(is_kept, ids, 0)  # padding need not be a token
            if (at := self.first_wrong(ids)) is not None:
                row = row_of(start + at)
                place = f"token {start + at - bounds[row]:,} of row {first_row + row + 1}"
                raise self.wrong_id(ids[at], place)
            ended += len(ends)
            if is_kept is not None and not is_kept.all():
                ids, ends = ids[is_kept], bounds_of(is_kept, np.int64)[ends]
                mask = None if mask is None else mask[is_kept]
            yield TokenChunk(ids, ends, mask)


def _is_list_of_numbers(kind: Any) -> bool:
    types = pa.types
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and any(
        test(kind.value_type) for test in (types.is_integer, types.is_floating, types.is_boolean)
    )


def _flattened(column: Any) -> tuple[Any, Int64s]:
    """Its values, and the bounds of its rows among them."""
    if isinstance(column.type, pa.FixedSizeListType):
        offsets = (np.arange(len(column) + 1) + column.offset) * column.type.list_size
    else:
        kind = np.int64 if isinstance(column.type, pa.LargeListType) else np.int32
        offsets = np.frombuffer(column.buffers()[1], kind)[column.offset :][: len(column) + 1]
    start, stop = int(offsets[0]), int(offsets[-1])
    return column.values.slice(start, stop - start), offsets.astype(np.int64) - start


def _numbers(values: Any) -> NDArray[Any]:
    if not len(values):
        return np.zeros(0, np.int32)
    if (numbers := numbers_of(values)) is not None:
        return numbers
    bits = np.unpackbits(np.frombuffer(values.buffers()[1], np.uint8), bitorder="little")
    return bits[values.offset :][: len(values)]
