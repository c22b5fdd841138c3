"""Arrow files and streams. A file holds a stream, so both are read message by message.

A recipe's `part` is where the schema ends, and how many rows come before the piece.
"""

import io
import struct
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any, NamedTuple

from flatbuffers.number_types import Uint8Flags, Uint64Flags
from flatbuffers.table import Table

from mmbpe.corpus.batch import Batch, CutFinder
from mmbpe.corpus.formats.lean_pyarrow import pa
from mmbpe.corpus.formats.tables import (
    choose_columns,
    explained_arrow_errors,
    text_batches,
    text_sizes_in,
)
from mmbpe.corpus.listing.file_types import compression_of
from mmbpe.corpus.reading import reading as layout
from mmbpe.corpus.reading.compression import BLOCK_BYTES, BlockFile
from mmbpe.corpus.reading.left_out import note_columns
from mmbpe.corpus.reading.reading import Reading
from mmbpe.corpus.reading.recipe import Span
from mmbpe.runtime.integrity import checksum
from mmbpe.runtime.sizes import MIB, format_size

_FILE_MAGIC = b"ARROW1\0\0"
_MESSAGE_MARK = b"\xff\xff\xff\xff"
_END_MARK = _MESSAGE_MARK + bytes(4)
_DICTIONARY, _RECORD_BATCH = 2, 3
_LONGEST_HEADER = 16 * MIB
_ORDINARY_MESSAGE = 4 * MIB


class _Message(NamedTuple):
    header: bytes
    kind: int
    body_size: int
    end: int  # in the file
    rows: int
    compressed_buffers: list[int]  # where in the body each begins, with its inflated size


def read(reading: Reading) -> Iterator[Batch]:
    with explained_arrow_errors(reading):
        schema, batches = _record_batches(reading)
        columns = reading.recipe.columns
        if reading.recipe.is_whole:
            columns, batches = _choose_columns(reading, schema, batches)
        note_columns(reading, columns, None)
        number = 1 + (reading.recipe.part[1] if reading.recipe.part else 0)
        for rows in batches:
            rows.validate()
            if number == 1 and not reading.recipe.whole_records:
                note_columns(reading, columns, text_sizes_in(rows, columns))
            yield from text_batches(reading, rows, columns, number)
            number += len(rows)
            del rows  # before the next is read


def plan(reading: Reading, _cutter: CutFinder | None) -> Iterator[Span]:
    size = reading.source.size
    with explained_arrow_errors(reading), reading.open() as file:
        messages = _messages(file, reading.aside())
        if compression_of(reading.head()) or _has_dictionary(reading):
            yield Span(0, size, reading.recipe)
            return
        columns, _ = _choose_columns(reading, *_record_batches(reading.aside()))
        recipe = reading.recipe._replace(columns=columns, columns_chosen=not reading.recipe.columns)
        schema_end = position = next(messages).end
        start = rows_before = rows = 0
        for message in messages:
            if position - start >= layout.PIECE_BYTES:
                yield reading.span(start, position, recipe._replace(part=(schema_end, rows_before)))
                start, rows_before = position, rows
            position = file.seek(message.end)
            rows += message.rows
        yield reading.span(start, size, recipe._replace(part=(schema_end, rows_before)))


def other_checksums(reading: Reading) -> list[str]:
    return [checksum(reading.source.read(0, end)) for end in reading.recipe.part[:1]]


def _has_dictionary(reading: Reading) -> bool:
    """Its rows then depend on earlier messages, so the file is read as one piece."""
    with reading.open() as file:
        return any(
            message.kind != _RECORD_BATCH
            for message in islice(_messages(file, reading.aside()), 1, 2)
        )


def _choose_columns(
    reading: Reading, schema: Any, batches: Iterator[Any]
) -> tuple[tuple[str, ...], Iterator[Any]]:
    """The columns, and all the batches again."""
    seen: list[Any] = []

    def first_rows(_names: list[str]) -> Iterator[Any]:
        while sum(rows.nbytes for rows in seen) < MIB and (rows := next(batches, None)) is not None:
            seen.append(rows)
            yield rows

    columns = choose_columns(reading, schema, first_rows)
    return columns, chain((seen.pop(0) for _ in range(len(seen))), batches)


def _record_batches(reading: Reading) -> tuple[Any, Iterator[Any]]:
    blocks = reading.inflated_blocks()
    if reading.start:
        blocks = chain(reading.source.blocks(0, reading.recipe.part[0]), blocks)
    if reading.end is not None and reading.end < reading.source.size:
        blocks = chain(blocks, [_END_MARK])
    claimed = _claimed(reading, io.BufferedReader(BlockFile(blocks)))
    # No buffer to speak of: reading ahead would claim the next message too early.
    stream = pa.ipc.open_stream(
        io.BufferedReader(BlockFile(claimed), 1), options=pa.ipc.IpcReadOptions(use_threads=False)
    )
    return stream.schema, iter(stream)


def _claimed(reading: Reading, file: IO[bytes]) -> Iterator[bytes]:
    """The stream as pyarrow wants it, with the memory of each message claimed beforehand."""
    dictionaries = 0
    for message in _messages(file, reading):
        need = message.body_size
        fits = reading.claims.can_hold("message", dictionaries + need - _ORDINARY_MESSAGE)
        if fits:
            yield message.header
        position = 0
        for start in [*message.compressed_buffers, message.body_size]:
            while position < start:
                block = _take(file, min(start - position, BLOCK_BYTES))
                position += len(block)
                if fits:
                    yield block
            if start < message.body_size:
                size = _take(file, 8)
                position += 8
                need += max(int.from_bytes(size, "little", signed=True), 0)
                fits = reading.claims.can_hold("message", dictionaries + need - _ORDINARY_MESSAGE)
                if fits:
                    yield size
        if not fits:
            reason = f"for a record batch of {format_size(need)} in {reading.source.name}"
            reading.claims.claim("message", dictionaries + need - _ORDINARY_MESSAGE, reason)
        dictionaries += need * (message.kind == _DICTIONARY)
    while file.read(BLOCK_BYTES):  # to the end, where a compressed file has its checksum
        pass
    yield _END_MARK


def _messages(file: IO[bytes], reading: Reading) -> Iterator[_Message]:
    """The caller moves past each body. Only a stream may lack the mark at the end."""
    position = 0
    prefix = _take(file, 8)
    if is_file := prefix == _FILE_MAGIC:
        position += 8
        while not any(prefix := _take(file, 8)):  # padding
            position += 8
        if not prefix.startswith(_MESSAGE_MARK):
            # Polars writes a file's schema with no mark and no size, so it ends at the next mark.
            schema = bytearray(prefix)
            while (word := _take(file, 4)) != _MESSAGE_MARK and len(schema) < _LONGEST_HEADER:
                schema += word
            position += len(schema)
            schema += bytes(-len(schema) % 8)
            yield _parse_header(_MESSAGE_MARK + struct.pack("<I", len(schema)) + schema, position)
            prefix = word + _take(file, 4)
    while prefix != _END_MARK:
        size = int.from_bytes(prefix[4:], "little")
        if prefix[:4] != _MESSAGE_MARK or size > _LONGEST_HEADER:
            raise ValueError("it does not hold Arrow's messages")
        message = _parse_header(prefix + _take(file, size), position + 8 + size)
        yield message
        position = message.end
        if not (prefix := file.read(8)) and not is_file:
            name = reading.source.name
            warning = f"{name} has no end mark, so it may have been cut short."
            reading.statistics.doubt("end mark", warning)
            return
        prefix += _take(file, 8 - len(prefix))


def _take(file: IO[bytes], size: int) -> bytes:
    if len(data := file.read(size)) < size:
        raise EOFError("it ends too early")
    return data


def _parse_header(header: bytes, body_start: int) -> _Message:
    """From the tables Message and RecordBatch. pyarrow shows these only after it has the body."""

    def inner(table: Table, field: int) -> Table:
        return Table(header, table.Indirect(table.Pos + table.Offset(_slot(field))))

    def number(table: Table, field: int, kind: Any = Uint64Flags) -> int:
        return int(table.GetSlot(_slot(field), 0, kind))

    try:
        message = Table(header, Table(header, 0).Indirect(8))
        kind, body_size = number(message, 1, Uint8Flags), number(message, 3)
        rows, starts = 0, []
        if kind in (_DICTIONARY, _RECORD_BATCH):
            batch = inner(inner(message, 2), 1) if kind == _DICTIONARY else inner(message, 2)
            rows, buffers = number(batch, 0), batch.Offset(_slot(2))
            if batch.Offset(_slot(3)):  # it is compressed
                extents = header[batch.Vector(buffers) :][: 16 * batch.VectorLen(buffers)]
                starts = sorted(at for at, size in struct.iter_unpack("<QQ", extents) if size)
    except (struct.error, TypeError):
        raise ValueError("a message header makes no sense") from None
    return _Message(header, kind, body_size, body_start + body_size, rows, starts)


def _slot(field: int) -> int:
    return 4 + 2 * field
