"""Arrow files and streams. A file holds a stream, so both are read message by message.

A position's `part` is where the schema ends, and how many rows come before the piece.
"""

import io
import struct
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any, NamedTuple

from flatbuffers.number_types import Uint8Flags, Uint64Flags
from flatbuffers.table import Table

from mmbpe.corpus.batch import Batch
from mmbpe.corpus.context import ReadContext, Span
from mmbpe.corpus.cutting import CutFinder
from mmbpe.corpus.formats import format as contract
from mmbpe.corpus.formats import tables
from mmbpe.corpus.formats.arrow_values import pa
from mmbpe.corpus.formats.format import Format
from mmbpe.corpus.formats.registry import compression_of
from mmbpe.corpus.sources.decoding import BLOCK_BYTES, BlockFile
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


class Arrow(Format):
    def read(self, context: ReadContext) -> Iterator[Batch]:
        with tables.explained_arrow_errors(context):
            schema, batches = _record_batches(context)
            if context.position.is_whole:
                batches = tables.surveyed(context, schema, batches)
            number = 1 + sum(context.position.part[1:])
            for rows in batches:
                rows.validate()
                yield from tables.text_batches(context, rows, number)
                number += len(rows)
                del rows  # before the next is read

    def split(self, context: ReadContext, cutter: CutFinder | None) -> Iterator[Span]:
        with tables.explained_arrow_errors(context), context.open() as file:
            if compression_of(context.head()) or _has_dictionary(context):
                yield context.span()
                return
            tables.surveyed(context, *_record_batches(context))
            messages = _messages(file, context)
            schema_end = position = next(messages).end
            start = rows_before = rows = 0
            for message in messages:
                if position - start >= contract.PIECE_BYTES:
                    yield context.span(start, position, part=(schema_end, rows_before))
                    start, rows_before = position, rows
                position = file.seek(message.end)
                rows += message.rows
            yield context.span(start, part=(schema_end, rows_before))

    def other_checksums(self, context: ReadContext) -> list[str]:
        return [checksum(context.source.read(0, end)) for end in context.position.part[:1]]


def _has_dictionary(context: ReadContext) -> bool:
    """Its rows then depend on earlier messages, so the file is read as one piece."""
    with context.open() as file:
        return any(each.kind != _RECORD_BATCH for each in islice(_messages(file, context), 1, 2))


def _record_batches(context: ReadContext) -> tuple[Any, Iterator[Any]]:
    blocks = context.inflated_blocks()
    if context.start:
        blocks = chain(context.source.blocks(0, context.position.part[0]), blocks)
    if context.end is not None and context.end < context.source.size:
        blocks = chain(blocks, [_END_MARK])
    claimed = _claimed(context, io.BufferedReader(BlockFile(blocks)))
    # No buffer to speak of: reading ahead would claim the next message too early.
    stream = pa.ipc.open_stream(
        io.BufferedReader(BlockFile(claimed), 1), options=pa.ipc.IpcReadOptions(use_threads=False)
    )
    return stream.schema, iter(stream)


def _claimed(context: ReadContext, file: IO[bytes]) -> Iterator[bytes]:
    """The stream as pyarrow wants it, with the memory of each message claimed beforehand."""
    dictionaries = 0

    def claim(need: int) -> None:
        reason = f"for a record batch of {format_size(need)} in {context.name}"
        context.claims.claim("message", dictionaries + need - _ORDINARY_MESSAGE, reason)

    for message in _messages(file, context):
        claim(need := message.body_size)
        yield message.header
        position = 0
        for start in [*message.compressed_buffers, message.body_size]:
            while position < start:
                yield (block := _take(file, min(start - position, BLOCK_BYTES)))
                position += len(block)
            if start < message.body_size:
                size, position = _take(file, 8), position + 8
                claim(need := need + max(int.from_bytes(size, "little", signed=True), 0))
                yield size
        dictionaries += need * (message.kind == _DICTIONARY)
    while file.read(BLOCK_BYTES):  # to the end, where a compressed file has its checksum
        pass
    yield _END_MARK


def _messages(file: IO[bytes], context: ReadContext) -> Iterator[_Message]:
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
            name = context.name
            warning = f"{name} has no end mark, so it may have been cut short."
            context.account.warn("end mark", warning)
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
