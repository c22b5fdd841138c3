"""JSON Lines. A kernel takes a top-level field; `json` takes odd lines and nested paths."""

import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from mmbpe.corpus.batch import Batch, CutFinder
from mmbpe.corpus.formats.text import spans_between
from mmbpe.corpus.reading.claims import DEEPEST_NESTING
from mmbpe.corpus.reading.columns import ColumnSurvey, Unusable, steps_of
from mmbpe.corpus.reading.decoding import MARK_INVALID
from mmbpe.corpus.reading.left_out import note_columns, text_sizes, wants_sizes
from mmbpe.corpus.reading.lines import whole_lines
from mmbpe.corpus.reading.reading import Reading
from mmbpe.corpus.reading.recipe import Recipe, Span
from mmbpe.corpus.reading.records import record_batches
from mmbpe.corpus.reading.unheld import UnheldText
from mmbpe.corpus.statistics import no_usable_record
from mmbpe.errors import Error
from mmbpe.kernels.json_field import take_field
from mmbpe.kernels.json_layout import Abridger, Reliner
from mmbpe.runtime.arrays import view
from mmbpe.runtime.sizes import KIB, MIB, format_size

_KERNEL_COPIES = 4  # the line, the text as it grows, the text, and the text repaired
_OBJECT_BYTES = 100  # the most that `json` makes of one comma, colon or bracket
_LONGEST_SAMPLE = 256 * KIB

# No number is ever used, and `int` refuses a very long one.
_decode = json.JSONDecoder(parse_int=float).decode

LineSource = Callable[[Reading], Iterator[bytes]]


def read(reading: Reading, blocks_of: LineSource = Reading.text_blocks) -> Iterator[Batch]:
    columns = reading.recipe.columns
    if reading.recipe.is_whole:
        columns = choose_columns(reading, blocks_of)
    note_columns(reading, columns, None)
    is_unseen = wants_sizes(reading)
    is_top_level = _is_top_level(columns) and not reading.recipe.needs_whole_rows
    key = columns[0].encode(errors=MARK_INVALID)
    number = 0
    for block in whole_lines(reading, blocks_of(reading), _KERNEL_COPIES, _parsed_size_of_part):
        if is_unseen and block and not block.isspace():
            note_columns(reading, columns, text_sizes(_first_records(block), columns))
            is_unseen = False
        at = 0
        while at < len(block):
            end = len(block)
            if is_top_level:
                text, bounds, at, lines = take_field(block, at, key)
                number += lines
                yield Batch(text, view(bounds, np.int32))
                end = block.find(b"\n", at) + 1
            if at < end:
                records = _records(reading, block[at:end], number + 1)
                yield from record_batches(reading, records, columns, reading.recipe.line_unit)
                number += block.count(b"\n", at, end)
                at = end
        block = text = b""  # a long record must not be held while the next is gathered


def _first_records(block: bytes) -> Iterator[object]:
    is_long = block.find(b"\n") > _LONGEST_SAMPLE
    for line in _abridged_lines(iter([block]), 64 * KIB) if is_long else io.BytesIO(block):
        if len(line) <= _LONGEST_SAMPLE:  # a longer one must be claimed before it is parsed
            with suppress(ValueError, RecursionError):
                yield _decode(line.decode(errors="replace"))


def _is_top_level(columns: tuple[str, ...]) -> bool:
    return len(columns) == 1 and steps_of(columns[0]) == columns != ("[]",)


def plan(reading: Reading, _cutter: CutFinder | None) -> Iterator[Span]:
    if not reading.is_plain_utf8():
        return iter([Span(0, reading.source.size, reading.recipe)])
    return spans_between(replace(reading, recipe=with_columns(reading)), b"\n", None)


def with_columns(reading: Reading) -> Recipe:
    """The recipe for the pieces of a file, all of which take the columns that its start shows."""
    columns = choose_columns(reading, Reading.text_blocks)
    return reading.recipe._replace(columns=columns, columns_chosen=not reading.recipe.columns)


def choose_columns(reading: Reading, blocks_of: LineSource) -> tuple[str, ...]:
    wanted, name = reading.recipe.columns, reading.source.name
    if reading.recipe.whole_records:
        return wanted
    survey = ColumnSurvey(wanted, name)
    seen_bytes = 0
    has_long_line = False
    first_fault = None
    for number, line in enumerate(_abridged_lines(blocks_of(reading.aside())), 1):
        if len(line) > _LONGEST_SAMPLE:
            if wanted:
                return wanted
            has_long_line = True
            _refuse_deep_nesting(reading, line, number)
            if usual := _usual_field(line):
                return (usual,)
        elif not line.strip():
            continue
        elif isinstance(record := _parse(reading, line, number), Unusable):
            first_fault = first_fault or reading.place(
                reading.recipe.line_unit, number, str(record)
            )
        else:
            survey.see(record)
            seen_bytes += len(line)
            if survey.has_seen_enough(is_tired=seen_bytes > MIB):
                break
    if has_long_line and not seen_bytes:
        raise Error(
            f"The records of {name} are too large to look for the text. Pass --column, "
            "--records if they lie in a list, or --format counts if it holds word counts."
        )
    if not seen_bytes:
        raise no_usable_record(name, first_fault)
    return survey.choice()


def _usual_field(start: bytes) -> str | None:
    """A field of a usual name among the first of a record that is too long to parse."""
    scalars = rb'\s*\{(?:\s*"[^"]*"\s*:\s*(?:"(?:[^"\\]|\\.)*+"|[\w.+-]+)\s*,)++'
    survey = ColumnSurvey((), "")
    if match := re.match(scalars, start):
        with suppress(ValueError):
            survey.see(_decode(match[0][:-1].decode(errors=MARK_INVALID) + "}"))
    return survey.choice()[0] if survey.is_named else None


def _abridged_lines(blocks: Iterator[bytes], longest: int = 4 * KIB) -> Iterator[bytes]:
    """Lines with their long strings shortened. One that is still too long is cut short."""
    abridger = Abridger(longest)
    rest = b""
    for block in blocks:
        for start in range(0, len(block), 16 * KIB):
            *lines, rest = (rest + abridger.feed(block[start : start + 16 * KIB])).split(b"\n")
            yield from lines
            rest = rest[: _LONGEST_SAMPLE + 1]
    yield rest


def _records(reading: Reading, lines: bytes, first: int) -> Iterator[tuple[int, object]]:
    start, number = 0, first
    while end := lines.find(b"\n", start) + 1:
        line = lines[start:end]
        if not line.isspace():
            yield number, line if reading.recipe.whole_records else _parse(reading, line, number)
        start, number = end, number + 1
    reading.claims.release("objects")


def _parse(reading: Reading, line: bytes, number: int) -> object:
    if len(line) > DEEPEST_NESTING and line.count(b"[") + line.count(b"{") > DEEPEST_NESTING:
        _refuse_deep_nesting(reading, line, number)
    if len(line) > _LONGEST_SAMPLE:
        reason = f"for a record of {format_size(len(line))} in {reading.source.name}"
        if not reading.claims.can_hold("objects", need := _parsed_size(line)):
            (unheld := UnheldText(reading)).add(line)
            reading.claims.admit("objects", need, reason, unheld.finish())
            return Unusable("too large")
    try:
        # Files that were joined end to end have a BOM before some lines.
        return _decode(line.decode(errors=MARK_INVALID).removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        return Unusable(f"not valid JSON ({error.msg.removesuffix(' at').lower()})")


def _parsed_size_of_part(part: bytes) -> int:
    return _parsed_size(part + b"\\u")  # one wide character anywhere widens the whole line


def _parsed_size(line: bytes) -> int:
    """What `json` takes at most, beyond the copies that any long line has room for."""
    character_bytes = 1 if line.isascii() and b"\\u" not in line else 4
    marks = (b'",', b'":', b"[", b"{", b"],", b"},")
    values = sum(map(line.count, marks))
    return (2 * character_bytes - 1) * len(line) + _OBJECT_BYTES * values + 40 * line.count(b",")


def _refuse_deep_nesting(reading: Reading, line: bytes, number: int) -> None:
    brackets = Reliner(0)
    for start in range(0, len(line), MIB):
        brackets.feed(line[start : start + MIB])
        if brackets.deepest > DEEPEST_NESTING:
            fault = f"nested more than {DEEPEST_NESTING} levels deep, which is the limit"
            place = reading.place(reading.recipe.line_unit, number, fault)
            raise Error(f"{reading.describe(place)}. Remove that record.")
