"""Plain text: documents between separators, or one to a line."""

from collections.abc import Iterator
from dataclasses import replace
from typing import IO

import numpy as np

from mmbpe.corpus.batch import BATCH_BYTES, Batch, CutFinder, batch_of
from mmbpe.corpus.listing.file_types import HEAD_BYTES, type_of
from mmbpe.corpus.reading import reading as layout
from mmbpe.corpus.reading.claims import ARROW_BYTES
from mmbpe.corpus.reading.decoding import character_start
from mmbpe.corpus.reading.first_bytes import TELLING_BYTES, format_of
from mmbpe.corpus.reading.pipeline import reader_of
from mmbpe.corpus.reading.reading import Reading, peek
from mmbpe.corpus.reading.recipe import Recipe, Span
from mmbpe.corpus.source import Source
from mmbpe.errors import Error
from mmbpe.kernels.plain_text import is_utf8, split_documents
from mmbpe.runtime.arrays import view
from mmbpe.runtime.sizes import KIB

_WINDOW = 64 * KIB
_LOOKS_AT_ONCE = 12
_WINDOWS_BEFORE_CUT = 4  # a separator is the better boundary, if one is near


def read(reading: Reading) -> Iterator[Batch]:
    """A long document comes in parts, the first of which has at least half a batch's bytes."""
    recipe = reading.recipe
    blocks = reading.inflated_blocks()
    if recipe.is_head and recipe.is_guess:
        head, blocks = peek(blocks, HEAD_BYTES if reading.end is None else TELLING_BYTES)
        if (format := format_of(head, recipe.encoding)) != "text":
            yield from _read_as(format, reading, head, blocks)
            return
    separator = recipe.separator.encode()
    continued = recipe.continued
    rest = b""
    for block in reading.text_blocks(blocks):
        if separator:
            text, bounds, rest = split_documents(rest, block, separator, recipe.lines)
            if len(bounds) > 1:
                yield Batch(text, view(bounds, np.int32), continued)
                continued = False
        else:
            rest += block
        if len(rest) > BATCH_BYTES // 2 + len(separator) + 4:
            # What stays behind may be the start of a separator, or of a character.
            cut = character_start(rest, len(rest) - len(separator) - 1)
            yield batch_of([rest[:cut]], continued=continued, unfinished=True)
            rest, continued = rest[cut:], True
    if rest or continued:
        yield batch_of([rest], continued=continued, unfinished=recipe.unfinished)


def _read_as(
    format: str | None, reading: Reading, head: bytes, blocks: Iterator[bytes]
) -> Iterator[Batch]:
    """A file whose name tells nothing, and whose first bytes say that it is no plain text."""
    name, found = reading.source.name, type_of(head)
    if format == "tar":
        reading.recipe = reading.recipe._replace(format=format, is_guess=False)
        yield from reader_of(format).read(reading, blocks)
        return
    if format is None:
        if reading.recipe.is_optional and not (found and found.role == "dump"):
            reading.statistics.pass_over(name if found else f"{name} (not text)", found)
            return
        remedy = "If it is, pass --format text, or name its --encoding."
        raise found.refusal(name) if found else Error(f"{name} is not text. {remedy}")
    if reading.end is None:  # what has been read of a stream cannot be read again
        format = "jsonl" if format == "json" else format
        raise Error(f"{name} looks like {format}. Pass --format {format}, or else --format text.")
    if format != "json":
        reading.claims.claim("pyarrow", ARROW_BYTES, f"for reading {name}")
    reading.recipe = _recipe_as(format, reading.recipe)
    yield from reader_of(format).read(reading)


def _recipe_as(format: str, recipe: Recipe) -> Recipe:
    return recipe._replace(
        format=format, is_guess=False, is_optional=False, separator="", lines=False
    )


def plan(reading: Reading, cutter: CutFinder | None) -> Iterator[Span]:
    recipe, format = reading.recipe, None
    if reading.is_plain_utf8():
        format = (
            format_of(reading.source.read(0, TELLING_BYTES), None) if recipe.is_guess else "text"
        )
    if format == "text":
        yield from spans_between(reading, recipe.separator.encode(), cutter)
    elif format == "json":
        yield from reader_of(format).plan(
            replace(reading, recipe=_recipe_as(format, recipe)), cutter
        )
    else:
        yield Span(0, reading.source.size, recipe)


def spans_between(reading: Reading, separator: bytes, cutter: CutFinder | None) -> Iterator[Span]:
    """Pieces that end after a separator or, with a cutter, inside a long document."""
    size = reading.source.size
    start, continued = 0, False
    with reading.open() as file:
        while start < size:
            position = _next_look(reading.source, start, len(separator))
            end, unfinished = _boundary(file, position, size, separator, cutter)
            recipe = reading.recipe._replace(continued=continued, unfinished=unfinished)
            yield reading.span(start, end, recipe)
            start, continued = end, unfinished


def _next_look(source: Source, start: int, separator_bytes: int) -> int:
    """In a remote file the places are fixed beforehand, so that many can be asked for at once."""
    step = layout.PIECE_BYTES
    if not source.is_remote:
        return start + step
    places = range(start - start % step + step, source.size + step, step)
    for place in places[:_LOOKS_AT_ONCE]:
        source.fetch_ahead(place, place + _WINDOW + 2 * (separator_bytes + 4))
    return places[0]


def _boundary(
    file: IO[bytes], position: int, size: int, separator: bytes, cutter: CutFinder | None
) -> tuple[int, bool]:
    """A place after `position` where a piece can end, and whether that is inside a document."""
    margin = len(separator) + 4
    for tries, start in enumerate(range(position, size if separator or cutter else 0, _WINDOW)):
        file.seek(start)
        window = file.read(_WINDOW + 2 * margin)
        if separator and (end := _after_separator(window, separator)):
            return start + end, False
        if cutter and tries >= _WINDOWS_BEFORE_CUT and len(window) > 3 * margin:
            # The margins keep clear of a separator that the window shows only in part.
            first = character_start(window, margin + 3)
            inner = window[first : character_start(window, len(window) - margin)]
            is_clean = not (separator and separator in window) and is_utf8(inner)
            if is_clean and (cut := cutter.cut_within(inner)) is not None:
                return start + first + cut, True
    return size, False


def _after_separator(window: bytes, separator: bytes) -> int | None:
    """The end of a separator that a scan from the file's start would find too.

    Where occurrences overlap, as in a run of line feeds, which ones count depends on what came
    before. One that no earlier occurrence overlaps always counts.
    """
    reach = len(separator) - 1
    at = window.find(separator, reach)
    while at >= 0 and window.find(separator, at - reach, at + reach) >= 0:
        at = window.find(separator, at + 1)
    return at + len(separator) if at >= 0 else None
