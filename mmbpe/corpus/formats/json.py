"""JSON Lines, and JSON under any other layout, which is rewritten as lines while it passes.

A kernel takes a top-level field. Python's `json` takes odd lines, and nested or joined columns.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from mmbpe.corpus.account import Unusable
from mmbpe.corpus.batch import KEPT, Batch, Columns, column_of
from mmbpe.corpus.columns import plain_name, quoted, steps_of, value_at
from mmbpe.corpus.context import ReadContext, Span, peek
from mmbpe.corpus.cutting import CutFinder
from mmbpe.corpus.formats.format import Format
from mmbpe.corpus.formats.registry import TELLING_BYTES
from mmbpe.corpus.formats.text import spans_between
from mmbpe.corpus.memory import refuse_if_too_long, whole_lines
from mmbpe.corpus.recipe import Parsing
from mmbpe.corpus.records import Records, WithText, kept_value, record_batches
from mmbpe.corpus.sources.decoding import MARK_INVALID, damaged
from mmbpe.corpus.text_column import ColumnSurvey
from mmbpe.errors import Error
from mmbpe.kernels.json_field import take_field, without_field
from mmbpe.kernels.json_layout import Abridger, Reliner
from mmbpe.runtime.arrays import view
from mmbpe.runtime.sizes import KIB, MIB, format_size

_DEEPEST_NESTING = 500
_KERNEL_COPIES = 4  # the line, the text as it grows, the text, and the text repaired
_OBJECT_BYTES = 100  # the most that `json` makes of one comma, colon or bracket
_LONGEST_SAMPLE = 256 * KIB
_LINES_AT_ONCE, _BYTES_AT_ONCE = 64, 64 * KIB
_KEY = re.compile(rb'\s*("(?:[^"\\]|\\.)*+")\s*:')
# How pandas writes a table as one object: by columns, by index, or split.
_DATA_FRAME = re.compile(
    rb'\s*\{\s*("[^"]*"\s*:\s*\{\s*"\d+"\s*:|"\d+"\s*:\s*\{|"columns"\s*:\s*\[)'
)

_LineSource: TypeAlias = Callable[[ReadContext], Iterator[bytes]]

_decode = json.JSONDecoder().decode
_decode_with_floats = json.JSONDecoder(parse_int=float).decode  # `int` refuses a very long number


class JsonLines(Format):
    """A name may mislead, so the file's start decides whether it has a record to a line."""

    trusts_name = True

    def read(self, context: ReadContext) -> Iterator[Batch]:
        lines: _LineSource = ReadContext.text_blocks
        if context.position.is_whole:
            if not self._has_lines(context):
                context.parsing, lines = context.parsing._replace(line_unit="record"), _relined_file
            _choose_columns(context, lines)
        parsing, number = context.parsing, 0
        columns = parsing.columns
        is_one_field = len(columns) == 1 and steps_of(columns[0]) == columns != ("[]",)
        is_for_kernel = is_one_field and not parsing.needs_rows and not parsing.values
        for block in whole_lines(lines(context), context.name, context.claims, _KERNEL_COPIES):
            at = 0
            while at < len(block):
                end = len(block)
                if is_for_kernel:
                    key = columns[0].encode(errors=MARK_INVALID)
                    text, bounds, stop, taken = take_field(block, at, key)
                    kept = _kept_of(context, block, at, stop, key) if context.kept else {}
                    number, at = number + taken, stop
                    yield Batch(text, view(bounds, np.int32), columns=kept)
                    end = block.find(b"\n", at) + 1
                if at < end:
                    records = _records(context, block[at:end], number + 1)
                    yield from record_batches(context, records, parsing.line_unit)
                    number += block.count(b"\n", at, end)
                    at = end
            block = text = b""  # a long record must not be held while the next is gathered

    def split(self, context: ReadContext, cutter: CutFinder | None) -> Iterator[Span]:
        if not context.is_plain_utf8() or not self._has_lines(context):
            return super().split(context, cutter)
        self.choose_columns(context)
        return spans_between(context, b"\n", None)

    def splits_remotely(self, parsing: Parsing) -> bool:
        return not parsing.compression

    def as_lines(self, context: ReadContext) -> Iterator[bytes]:
        head, blocks = peek(context.text_blocks(), TELLING_BYTES)
        if not self._looks_like_lines(head, context.parsing):
            context.parsing = context.parsing._replace(line_unit="record")
            blocks = _relined_records(context, blocks)
        context.parsing = context.parsing._replace(format="jsonl")
        return blocks

    def choose_columns(self, context: ReadContext) -> None:
        _choose_columns(context, ReadContext.text_blocks)

    def _has_lines(self, context: ReadContext) -> bool:
        head = peek(context.aside().text_blocks(), TELLING_BYTES)[0]
        return self._looks_like_lines(head, context.parsing)

    def _looks_like_lines(self, head: bytes, parsing: Parsing) -> bool:
        if parsing.records:
            return False
        first, second, *_ = (*head[:TELLING_BYTES].lstrip().split(b"\n", 2), b"")
        first = first.rstrip()
        if first.startswith(b"["):
            if any(column.startswith("[]") for column in parsing.columns):
                return self.trusts_name or first.endswith(b"]")
            is_array = first[1:].lstrip()[:1] in (b"", b"{", b'"', b"[", b"]")
            return not is_array or (first.endswith(b"]") and second.startswith(b"["))
        if first == b"{" or (b"}\r" in first and not second):  # indented, or with CR for line ends
            return False
        # The first line of an indented value is no value by itself, and nor is the second.
        return self.trusts_name or not second or any(map(_is_object_or_string, (first, second)))


class AnyJson(JsonLines):
    trusts_name = False


def _kept_of(context: ReadContext, block: bytes, start: int, stop: int, key: bytes) -> Columns:
    """Of the lines that the kernel took. Their text is parsed again only if it is kept too."""
    firsts = {plain_name(steps_of(path)[0]) for path in context.kept}
    is_text_kept = plain_name(context.parsing.columns[0]) in firsts
    lines = without_field(block, start, stop, b'"' if is_text_kept else key)
    columns: dict[str, list[object]] = {path: [] for path in context.kept}
    for records in _parsed_together(context, lines):
        for path, values in columns.items():
            values += [kept_value(value_at(each, path), path, context)[0] for each in records]
    context.claims.release("objects")
    return {KEPT + path: column_of(values) for path, values in columns.items()}


def _parsed_together(context: ReadContext, lines: list[bytes]) -> Iterator[list[object]]:
    """Valid records. For short ones, a call of the parser costs more than its work."""
    for start in range(0, len(lines), _LINES_AT_ONCE):
        some = lines[start : start + _LINES_AT_ONCE]
        if sum(map(len, some)) <= _BYTES_AT_ONCE:
            with suppress(ValueError):  # a very long number
                yield _decode(f"[{b','.join(some).decode(errors=MARK_INVALID)}]")
                continue
        yield from ([parsed(context, line, 0)] for line in some)


def _is_object_or_string(line: bytes) -> bool:
    try:
        return not line[:1].isspace() and isinstance(json.loads(line), dict | str)
    except (ValueError, RecursionError):
        return False


def _relined_file(context: ReadContext) -> Iterator[bytes]:
    return _relined_records(context, context.text_blocks())


def _relined_records(context: ReadContext, blocks: Iterator[bytes]) -> Iterator[bytes]:
    """A line for each record. A list that --records names is taken apart as it passes."""
    blocks = relined(context, blocks, "[")
    for name in steps_of(context.parsing.records):
        if name != "[]":
            blocks = relined(context, _values_of(name, context, relined(context, blocks, "{")), "[")
    return blocks


def _values_of(name: str, context: ReadContext, members: Iterator[bytes]) -> Iterator[bytes]:
    """The values of those lines `"key": value` whose key is `name`."""
    keys = {json.dumps(name, ensure_ascii=only).encode(errors="ignore") for only in (True, False)}
    start, is_wanted, is_found = b"", None, False
    for block in members:
        taken = []
        for part in re.findall(rb"[^\n]*\n|[^\n]+", block):
            value = part
            if is_wanted is None and (key := _KEY.match(start := start + part)):
                is_wanted, value = key[1] in keys, start[key.end() :]
            elif is_wanted is None and len(start) > TELLING_BYTES:
                is_wanted = False
            if is_wanted:
                taken.append(value)
            if part.endswith(b"\n"):
                start, is_wanted = b"", None
        is_found |= bool(taken)
        yield b"".join(taken)
    if not is_found:
        raise Error(f"{context.name} has no field {quoted([name])}. Check --records.")


def relined(context: ReadContext, blocks: Iterator[bytes], container: str) -> Iterator[bytes]:
    """One line for each item of a top-level `container`, and for each other top-level value."""
    reliner = Reliner(ord(container))
    for block in blocks:
        yield reliner.feed(block)
        if reliner.depth < 0:
            raise damaged(context.name, "its JSON closes a bracket that is not open")
    if reliner.depth or reliner.in_string:
        raise damaged(context.name, "its JSON ends with a bracket or a string open")


def _choose_columns(context: ReadContext, lines: _LineSource) -> None:
    """An empty file has none."""
    if context.parsing.whole_records:
        return
    survey, name, unit = ColumnSurvey(context), context.name, context.parsing.line_unit
    seen_bytes = long_lines = 0
    first_fault, first_line = None, b""
    for number, line in enumerate(_abridged_lines(lines(context.aside()), name), 1):
        if not line.strip():
            continue
        first_line = first_line or line
        if len(line) > _LONGEST_SAMPLE:
            _refuse_deep_nesting(context, line, number)
            long_lines += 1
            survey.see(_first_fields(line))
            if survey.is_named and not _DATA_FRAME.match(line):
                if context.parsing.columns and not survey.is_certain:
                    return  # it may lie further on
                break
        elif isinstance(record := parsed(context, line, number), Unusable):
            first_fault = first_fault or context.place(unit, number, str(record))
        else:
            survey.see(record)
            seen_bytes += len(line)
            if survey.has_seen_enough(is_at_limit=seen_bytes > MIB):
                break
    if survey.records == 1 and not survey.is_certain and _DATA_FRAME.match(first_line):
        raise Error(
            f"{name} holds a table as one object, as pandas' to_json() writes it by default. Save "
            'it with orient="records" and lines=True, or as Parquet.'
        )
    if long_lines and not seen_bytes and not survey.is_named:
        raise Error(
            f"The records of {name} are too large to look for the text. Pass --column, "
            "--records if they lie in a list, or --format counts if it holds word counts."
        )
    if survey.records:
        survey.choose()
    elif first_fault:
        raise Error(
            f"{name} has no usable record ({first_fault.describe()}). Check --format, or leave "
            "it out."
        )


def _first_fields(start: bytes) -> object:
    """Those before any list or object, of a record that is too long to parse."""
    scalars = rb'\s*\{(?:\s*"[^"]*"\s*:\s*(?:"(?:[^"\\]|\\.)*+"|[\w.+-]+)\s*,)++'
    if match := re.match(scalars, start):
        with suppress(ValueError):
            return _decode(match[0][:-1].decode(errors=MARK_INVALID) + "}")
    return {}


def _abridged_lines(blocks: Iterator[bytes], name: str) -> Iterator[bytes]:
    """Lines with their long strings shortened. One that is still too long is cut short."""
    abridger, rest, size = Abridger(4 * KIB), b"", 0
    for block in blocks:
        size = 0 if b"\n" in block else size + len(block)
        refuse_if_too_long(size, f"a record of {name}", "Check its format, or divide it.")
        for start in range(0, len(block), 16 * KIB):
            *lines, rest = (rest + abridger.feed(block[start : start + 16 * KIB])).split(b"\n")
            yield from lines
            rest = rest[: _LONGEST_SAMPLE + 1]
    yield rest


def _records(context: ReadContext, lines: bytes, first: int) -> Records:
    start, number, parsing = 0, first, context.parsing
    while end := lines.find(b"\n", start) + 1:
        if not (line := lines[start:end]).isspace():
            if not parsing.whole_records:
                yield number, parsed(context, line, number)
            else:  # the job parses it
                values = parsed(context, line, number) if parsing.values or context.kept else None
                if isinstance(values, Unusable) and not parsing.values:
                    values = None  # it counts towards limits and shares, as it does with none kept
                yield number, WithText((values, line))
        start, number = end, number + 1
    context.claims.release("objects")


def parsed(context: ReadContext, line: bytes, number: int) -> object:
    """A record, or an `Unusable`."""
    if len(line) > _DEEPEST_NESTING and line.count(b"[") + line.count(b"{") > _DEEPEST_NESTING:
        _refuse_deep_nesting(context, line, number)
    if len(line) > _LONGEST_SAMPLE:
        reason = f"for a record of {context.name}, of {format_size(len(line))}"
        context.claims.claim("objects", _parsed_size(line), reason)
    # Files that were joined end to end have a BOM before some lines.
    text = line.decode(errors=MARK_INVALID).removeprefix("\ufeff")
    try:
        try:
            return _decode(text)
        except ValueError:
            return _decode_with_floats(text)
    except json.JSONDecodeError as error:
        return Unusable(f"not valid JSON ({error.msg.removesuffix(' at').lower()})")


def _parsed_size(line: bytes) -> int:
    """What `json` takes at most, beyond the copies that any long line has room for."""
    character_bytes = 1 if line.isascii() and b"\\u" not in line else 4
    marks = (b'",', b'":', b"[", b"{", b"],", b"},")
    values = sum(map(line.count, marks))
    return (2 * character_bytes - 1) * len(line) + _OBJECT_BYTES * values + 40 * line.count(b",")


def _refuse_deep_nesting(context: ReadContext, line: bytes, number: int) -> None:
    brackets = Reliner(0)
    for start in range(0, len(line), MIB):
        brackets.feed(line[start : start + MIB])
        if brackets.deepest > _DEEPEST_NESTING:
            fault = f"nested more than {_DEEPEST_NESTING} levels deep, which is the limit"
            place = context.place(context.parsing.line_unit, number, fault)
            raise Error(f"{context.describe(place)}. Remove that record.")
