"""JSON under any layout: a top-level array, values one after another, or JSON Lines.

This tells them apart, and hands each to `jsonl` as lines.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import replace

from mmbpe.corpus.batch import Batch, CutFinder
from mmbpe.corpus.formats import jsonl
from mmbpe.corpus.reading.columns import quoted, steps_of
from mmbpe.corpus.reading.compression import damaged
from mmbpe.corpus.reading.reading import Reading, peek
from mmbpe.corpus.reading.recipe import Recipe, Span
from mmbpe.errors import Error
from mmbpe.kernels.json_layout import Reliner
from mmbpe.runtime.sizes import KIB

HEAD_BYTES = 256 * KIB  # of a file, from which its layout is told
_KEY = re.compile(rb'\s*("(?:[^"\\]|\\.)*+")\s*:')


def read(reading: Reading) -> Iterator[Batch]:
    if not reading.recipe.is_whole or _has_lines(reading):
        return jsonl.read(reading)
    reading = replace(reading, recipe=reading.recipe._replace(line_unit="record"))
    return jsonl.read(reading, lambda each: as_lines(each, each.text_blocks()))


def plan(reading: Reading, cutter: CutFinder | None) -> Iterator[Span]:
    if reading.is_plain_utf8() and _has_lines(reading):
        return jsonl.plan(reading, cutter)
    return iter([Span(0, reading.source.size, reading.recipe)])


def _has_lines(reading: Reading) -> bool:
    return looks_like_lines(peek(reading.aside().text_blocks(), HEAD_BYTES)[0], reading.recipe)


def looks_like_lines(head: bytes, recipe: Recipe) -> bool:
    """Whether JSON that begins with `head` has one record to a line. Names often mislead."""
    if recipe.records:
        return False
    first, second, *_ = (*head[:HEAD_BYTES].lstrip().split(b"\n", 2), b"")
    first = first.rstrip()
    if first.startswith(b"["):
        if any(column.startswith("[]") for column in recipe.columns):
            return recipe.format == "jsonl" or first.endswith(b"]")
        is_array = first[1:].lstrip()[:1] in (b"", b"{", b'"', b"[", b"]")
        return not is_array or (first.endswith(b"]") and second.startswith(b"["))
    if first == b"{" or (b"}\r" in first and not second):  # indented, or with CR for line ends
        return False
    if recipe.format == "jsonl" or not second:
        return True
    # The first line of an indented value is no value by itself, and nor is the second.
    return any(map(_is_object_or_string, (first, second)))


def _is_object_or_string(line: bytes) -> bool:
    try:
        return not line[:1].isspace() and isinstance(json.loads(line), dict | str)
    except (ValueError, RecursionError):
        return False


def as_lines(reading: Reading, blocks: Iterator[bytes]) -> Iterator[bytes]:
    """A line for each record. A list that --records names is taken apart as it passes."""
    blocks = relined(reading, blocks, "[")
    for name in steps_of(reading.recipe.records):
        if name != "[]":
            blocks = relined(reading, _values_of(name, reading, relined(reading, blocks, "{")), "[")
    return blocks


def _values_of(name: str, reading: Reading, members: Iterator[bytes]) -> Iterator[bytes]:
    """The values of those lines `"key": value` whose key is `name`."""
    keys = {json.dumps(name, ensure_ascii=only).encode(errors="ignore") for only in (True, False)}
    start, is_wanted, is_found = b"", None, False
    for block in members:
        taken = []
        for part in re.findall(rb"[^\n]*\n|[^\n]+", block):
            value = part
            if is_wanted is None and (key := _KEY.match(start := start + part)):
                is_wanted, value = key[1] in keys, start[key.end() :]
            elif is_wanted is None and len(start) > HEAD_BYTES:
                is_wanted = False
            if is_wanted:
                taken.append(value)
            if part.endswith(b"\n"):
                start, is_wanted = b"", None
        is_found |= bool(taken)
        yield b"".join(taken)
    if not is_found:
        raise Error(f"{reading.source.name} has no field {quoted([name])}. Check --records.")


def relined(reading: Reading, blocks: Iterator[bytes], container: str) -> Iterator[bytes]:
    """One line for each item of a top-level `container`, and for each other top-level value."""
    reliner = Reliner(ord(container))
    for block in blocks:
        yield reliner.feed(block)
        if reliner.depth < 0:
            raise damaged(reading.source.name, "its JSON closes a bracket that is not open")
    if reliner.depth or reliner.in_string:
        raise damaged(reading.source.name, "its JSON ends with a bracket or a string open")
