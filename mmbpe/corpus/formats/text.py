"""Plain text: documents between separators, or one to a line."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import IO

import numpy as np

from mmbpe.corpus.batch import BATCH_BYTES, PIECE, Batch, batch_of, character_start
from mmbpe.corpus.context import ReadContext, Span, pass_over_type, peek
from mmbpe.corpus.cutting import CutFinder
from mmbpe.corpus.formats import format as contract
from mmbpe.corpus.formats.format import Format, format_named
from mmbpe.corpus.formats.registry import (
    FORMATS,
    HEAD_BYTES,
    RECORD_START,
    TELLING_BYTES,
    format_of,
    type_of,
)
from mmbpe.corpus.memory import LONGEST_RECORD
from mmbpe.corpus.recipe import Parsing, Recipe
from mmbpe.corpus.sources.source import Source, in_turn
from mmbpe.errors import Error
from mmbpe.kernels.plain_text import is_utf8, split_documents
from mmbpe.runtime.arrays import view
from mmbpe.runtime.sizes import KIB

_WINDOW = 64 * KIB
_LOOKS_AT_ONCE = 12
_WINDOWS_BEFORE_CUT = 4  # a separator is the better boundary, if one is near
_SMALL_FILE_BYTES = 32 * KIB
_SMALL_FILES_AT_ONCE = BATCH_BYTES // _SMALL_FILE_BYTES
_HARMLESS = ("is_guess", "is_optional", "is_forced", "separator", "on_error", "presumed_column")
_BOM = "\ufeff".encode()
_TELLING_STARTS = frozenset(b"{[ \t\n\r\f\v" + _BOM[:1])  # quicker to ask than the pattern


class Text(Format):
    def read(self, context: ReadContext) -> Iterator[Batch]:
        """A long document comes in parts, the first of which has at least half a batch's bytes."""
        parsing, position, blocks = context.parsing, context.position, context.inflated_blocks()
        if position.is_head and parsing.is_guess:
            head, blocks = peek(blocks, HEAD_BYTES if context.source.is_stream else TELLING_BYTES)
            if (format := format_of(head, parsing.encoding)) != "text":
                yield from _read_as(format, context, head, blocks)
                return
        separator, continued, rest = parsing.separator.encode(), position.continued, b""
        for block in context.text_blocks(blocks):
            if separator:
                text, bounds, rest = split_documents(rest, block, separator, parsing.lines)
                if len(bounds) > 1:
                    yield Batch(text, view(bounds, np.int32), continued)
                    continued = False
            else:
                rest += block
            if len(rest) > context.batch_bytes // 2 + len(separator) + 4:
                # What stays behind may be the start of a separator, or of a character.
                cut = character_start(rest, len(rest) - len(separator) - 1)
                yield batch_of([rest[:cut]], continued, unfinished=True)
                rest, continued = rest[cut:], True
        if rest or continued:
            yield batch_of([rest], continued, position.unfinished)

    def split(self, context: ReadContext, cutter: CutFinder | None) -> Iterator[Span]:
        format = "text" if context.is_plain_utf8() else None
        if format and context.parsing.is_guess:
            format = format_of(context.source.read(0, TELLING_BYTES), None)
        if format == "text":
            return spans_between(context, context.parsing.separator.encode(), cutter)
        if format == "json":
            context.parsing = _parsing_as(format, context.parsing)
            return format_named(format).split(context, cutter)
        return super().split(context, cutter)

    def splits_remotely(self, parsing: Parsing) -> bool:
        return not parsing.compression


def _read_as(
    format: str | None, context: ReadContext, head: bytes, blocks: Iterator[bytes]
) -> Iterator[Batch]:
    """A file whose name tells nothing, and whose first bytes say that it is no plain text."""
    name, found = context.name, type_of(head)
    if format is None:
        if not context.parsing.is_optional or (found and found.role == "dump"):
            remedy = "If it is, pass --format text, or name its --encoding."
            raise found.refusal(name) if found else Error(f"{name} is not text. {remedy}")
        pass_over_type(context.account, name, found)
    elif format == "tar":
        context.parsing = context.parsing._replace(format=format, is_guess=False)
        yield from format_named(format).read_blocks(context, blocks)
    elif context.source.is_stream:  # what has been read of it cannot be read again
        format = "jsonl" if format == "json" else format
        raise Error(f"{name} looks like {format}. Pass --format {format}, or else --format text.")
    else:
        context.claims.claim("library", FORMATS[format].memory, f"for reading {name}")
        context.parsing = _parsing_as(format, context.parsing)
        yield from format_named(format).read(context)


def _parsing_as(format: str, guess: Parsing) -> Parsing:
    return guess._replace(
        format=format, is_guess=False, is_optional=False, separator="", lines=False
    )


def spans_between(
    context: ReadContext, separator: bytes, cutter: CutFinder | None
) -> Iterator[Span]:
    """Pieces that end after a separator or, with a cutter, inside a long document."""
    source, step = context.source, contract.PIECE_BYTES
    window = _WINDOW + 2 * (len(separator) + 4)
    # In a remote file the places are fixed beforehand, so that many can be asked for at once.
    fixed = range(step, source.size + step, step)
    places = in_turn(fixed, lambda _: source, lambda at: [(at, at + window)], _LOOKS_AT_ONCE)
    start, continued = 0, False
    with context.open() as file:
        while start < source.size:
            place = next(at for at in places if at > start) if source.is_remote else start + step
            end, unfinished = _boundary(file, place, source.size, separator, cutter)
            yield context.span(start, end, continued=continued, unfinished=unfinished)
            start, continued = end, unfinished


def _boundary(
    file: IO[bytes], position: int, size: int, separator: bytes, cutter: CutFinder | None
) -> tuple[int, bool]:
    """A place after `position` where a piece can end, and whether that is inside a document."""
    margin, end = len(separator) + 4, min(size, position + LONGEST_RECORD)  # then it is refused
    for tries, start in enumerate(range(position, end if separator or cutter else 0, _WINDOW)):
        file.seek(start)
        window = file.read(_WINDOW + 2 * margin)
        if separator and (after := _after_separator(window, separator)):
            return start + after, False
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


# Most small text files are one document as they stand. For those, the layers of reading would
# take five times as long as opening the file.


def is_small_text(source: Source, recipe: Recipe) -> bool:
    return source.size <= _SMALL_FILE_BYTES and _takes_text_as_it_is(recipe)


@lru_cache(maxsize=64)
def _takes_text_as_it_is(recipe: Recipe) -> bool:
    return recipe == Recipe(Parsing("text", **{k: getattr(recipe.parsing, k) for k in _HARMLESS}))


def is_one_document(data: bytes, parsing: Parsing) -> bool:
    """False wherever `Text.read` would have anything to decide."""
    return (
        bool(data)
        and b"\0" not in data
        and not (data[0] in _TELLING_STARTS and (data.startswith(_BOM) or RECORD_START.match(data)))
        and not (parsing.separator and parsing.separator.encode() in data)
        and (data.isascii() or is_utf8(data))
        and not type_of(data)
    )


def gathered(files: Iterable[bytes | Iterator[Batch]]) -> Iterator[Batch]:
    """The batches of files, each of which is one document or has its own. Adds `PIECE`."""
    small: list[bytes] = []

    def batch(stop: int) -> Batch:
        return batch_of(small, columns={PIECE: np.arange(stop - len(small), stop)})

    number = 0
    for number, file in enumerate(files):
        if small and (not isinstance(file, bytes) or len(small) == _SMALL_FILES_AT_ONCE):
            yield batch(number)
            small = []
        if isinstance(file, bytes):
            small.append(file)
            continue
        for each in file:
            yield each.with_column(PIECE, np.full(each.size, number))
            del each  # a long record must not be held while the next is read
    if small:
        yield batch(number + 1)
