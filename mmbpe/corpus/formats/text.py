"""Plain text: documents between separators, or one to a line."""

import re
from collections.abc import Iterator
from typing import IO

import numpy as np

from mmbpe.corpus.batch import BATCH_BYTES, Batch, CutFinder, batch_of
from mmbpe.corpus.reading import reading as layout
from mmbpe.corpus.reading.decoding import character_start, encoding_of
from mmbpe.corpus.reading.reading import Reading, peek
from mmbpe.corpus.reading.recipe import Span
from mmbpe.errors import Error
from mmbpe.kernels.plain_text import is_utf8, split_documents
from mmbpe.runtime.arrays import view
from mmbpe.runtime.sizes import KIB

_WINDOW = 64 * KIB
_WINDOWS_BEFORE_CUT = 4  # a separator is the better boundary, if one is near
_JSON_RECORD = re.compile(rb'(\xef\xbb\xbf)?\{(".{0,999})?"(?i:text|content)": ?"')
_BINARY_FORMATS = {b"PAR1\x15": "parquet", b"ARROW1\0\0": "arrow", b"\xff\xff\xff\xff": "arrow"}


def read(reading: Reading) -> Iterator[Batch]:
    """A long document comes in parts, the first of which has at least half a batch's bytes."""
    recipe = reading.recipe
    head, blocks = peek(reading.inflated_blocks())
    if recipe.is_head and _is_passed_over(reading, head):
        return
    separator = recipe.separator.encode()
    continued = recipe.continued
    rest = b""
    for block in reading.text_blocks(blocks):
        rest += block
        if separator:
            text, bounds, used = split_documents(rest, separator, recipe.lines)
            if used:
                yield Batch(text, view(bounds, np.int32), continued)
                rest, continued = rest[used:], False
        if len(rest) > BATCH_BYTES // 2 + len(separator) + 4:
            # What stays behind may be the start of a separator, or of a character.
            cut = character_start(rest, len(rest) - len(separator) - 1)
            yield batch_of([rest[:cut]], continued=continued, unfinished=True)
            rest, continued = rest[cut:], True
    if rest or continued:
        yield batch_of([rest], continued=continued, unfinished=recipe.unfinished)


def _is_passed_over(reading: Reading, head: bytes) -> bool:
    recipe, name = reading.recipe, reading.source.name
    if recipe.is_guess and not recipe.is_optional and _JSON_RECORD.match(head):
        raise Error(f"{name} looks like JSON Lines. Pass --format jsonl, or else --format text.")
    if not _may_be_binary(reading, head):
        return False
    for magic, format in _BINARY_FORMATS.items():
        if head.startswith(magic) and not recipe.is_optional:
            raise Error(f"{name} is not text. Pass --format {format}.")
    if recipe.is_optional:
        reading.statistics.pass_over(f"{name} (not text)")
    return recipe.is_optional


def _may_be_binary(reading: Reading, head: bytes) -> bool:
    is_utf8_file = encoding_of(head, reading.recipe.encoding)[0] is None
    return reading.recipe.is_guess and is_utf8_file and b"\0" in head[:KIB]


def plan(reading: Reading, cutter: CutFinder | None) -> Iterator[Span]:
    recipe = reading.recipe
    if reading.is_plain_utf8() and not _may_be_binary(reading, reading.head()):
        return spans_between(reading, recipe.separator.encode(), cutter)
    return iter([Span(0, reading.source.size, recipe)])


def spans_between(reading: Reading, separator: bytes, cutter: CutFinder | None) -> Iterator[Span]:
    """Pieces that end after a separator or, with a cutter, inside a long document."""
    size = reading.source.size
    start, continued = 0, False
    with reading.open() as file:
        while start < size:
            end, unfinished = _boundary(file, start + layout.PIECE_BYTES, size, separator, cutter)
            recipe = reading.recipe._replace(continued=continued, unfinished=unfinished)
            yield reading.span(start, end, recipe)
            start, continued = end, unfinished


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
