"""Arrow files and streams. A file holds a stream, so both are read message by message.

A recipe's `part` is where the schema ends, and how many rows come before the piece.
"""

import io
import struct
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any, NamedTuple

from mmbpe.corpus.batch import Batch, CutFinder
from mmbpe.corpus.formats.lean_pyarrow import pa
from mmbpe.corpus.formats.tables import choose_columns, explained_arrow_errors, text_batches
from mmbpe.corpus.listing.file_types import compression_of
from mmbpe.corpus.reading import reading as layout
from mmbpe.corpus.reading.compression import BLOCK_BYTES, BlockFile
from mmbpe.corpus.reading.reading import Reading
from mmbpe.corpus.reading.recipe import Span
from mmbpe.corpus.reading.records import note_columns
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
        note_columns(reading, columns)
        number = 1 + (reading.recipe.part[1] if reading.recipe.part else 0)
        for rows in batches:
            rows.validate()
            yield from text_batches(reading, rows, columns, number)
            number += len(rows)
            del rows  # before the next is read


def plan(reading: Reading, _cutter: CutFinder | None) -> Iterator[Span]:
    size = reading.source.size
    with explained_arrow_errors(reading), reading.open() as file:
        messages = _messages(file)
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
        return any(message.kind != _RECORD_BATCH for message in islice(_messages(file), 1, 2))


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
    for message in _messages(file):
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


def _messages(file: IO[bytes]) -> Iterator[_Message]:
    """The caller moves past each body. The mark at the end is what shows that nothing is lost."""
    position = 0
    prefix = _take(file, 8)
    if prefix == _FILE_MAGIC:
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
        prefix = _take(file, 8)


def _take(file: IO[bytes], size: int) -> bytes:
    if len(data := file.read(size)) < size:
        raise EOFError("it ends too early")
    return data


def _parse_header(header: bytes, body_start: int) -> _Message:
    """The few fields that matter here, from the FlatBuffers tables Message and RecordBatch."""

    def number(code: str, at: int) -> int:
        if not 0 <= at <= len(header) - struct.calcsize(code):
            raise ValueError("a message header makes no sense")
        return int(struct.unpack_from(f"<{code}", header, at)[0]) if at else 0

    def field(table: int, index: int) -> int:
        """Where a field is, or 0 if it is absent."""
        fields = table - number("i", table)
        is_listed = 4 + 2 * index < number("H", fields)
        offset = number("H", fields + 4 + 2 * index) if is_listed else 0
        return table + offset if offset else 0

    def target(at: int) -> int:
        return at + number("I", at)

    message = target(8)
    kind, body_size = number("B", field(message, 1)), number("Q", field(message, 3))
    if kind not in (_DICTIONARY, _RECORD_BATCH):
        return _Message(header, kind, body_size, body_start + body_size, 0, [])
    batch = target(field(message, 2))
    if kind == _DICTIONARY:
        batch = target(field(batch, 1))
    starts = []
    if field(batch, 3):
        buffers = target(field(batch, 2))
        places = range(buffers + 4, buffers + 4 + 16 * number("I", buffers), 16)
        starts = sorted(number("Q", at) for at in places if number("Q", at + 8))
    return _Message(
        header, kind, body_size, body_start + body_size, number("Q", field(batch, 0)), starts
    )
