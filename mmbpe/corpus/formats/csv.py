"""CSV and TSV, as programs and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice

from mmbpe.corpus.batch import Batch
from mmbpe.corpus.formats.csv_layout import (
    LETTER,
    MOST_WORDS_IN_NAME,
    Layout,
    Row,
    find_layout,
    is_cut_off,
)
from mmbpe.corpus.reading.claims import LONGEST_RECORD, refuse_if_too_long
from mmbpe.corpus.reading.columns import ColumnSurvey, Unusable, quoted
from mmbpe.corpus.reading.compression import damaged
from mmbpe.corpus.reading.decoding import MARK_INVALID
from mmbpe.corpus.reading.left_out import note_columns, text_sizes
from mmbpe.corpus.reading.lines import LONG_LINE, whole_lines
from mmbpe.corpus.reading.reading import Reading, peek
from mmbpe.corpus.reading.records import record_batches
from mmbpe.corpus.reading.unheld import UnheldText
from mmbpe.errors import Error
from mmbpe.runtime.sizes import KIB, format_size

_SAMPLE_BYTES = 256 * KIB
_ROW_COPIES = 16  # `csv` and `StringIO` each take four bytes a character, in buffers that double
_NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*")
_SENTENCE = re.compile(r"\S\s+\S+\s+\S|\w[.!?]$|[^\0-\x7f]{12}")
_OPENING_FENCE = re.compile(r"[\r\n]*(`{3,}|~{3,}) ?\w* *[\r\n]")  # of a Markdown code block
_NO_QUOTING = "If quotes are text there, pass --quoting none"


def read(reading: Reading) -> Iterator[Batch]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
    start, blocks = peek(reading.text_blocks(), _SAMPLE_BYTES)
    if not (is_all := len(start) < _SAMPLE_BYTES):
        start = start[: start.rfind(b"\n", 0, _SAMPLE_BYTES) + 1 or _SAMPLE_BYTES]
    head = start.decode(errors=MARK_INVALID)
    if fence := _OPENING_FENCE.match(head):
        head = _blanked(head, fence[1], is_all=is_all)
    if (layout := find_layout(head, reading.recipe, is_all=is_all)) is None:
        return
    if layout.doubt:
        reading.statistics.doubt("layout", f"{reading.source.name} {layout.doubt}.")
    columns = reading.recipe.columns
    if not reading.recipe.whole_records:
        rows = layout.dialect.first_rows(head).items()
        cells = (
            zip(layout.header, row, strict=False) for at, row in rows if at > layout.header_line
        )
        sample = [{column: cell for column, cell in row if LETTER.search(cell)} for row in cells]
        columns = _choose_columns(reading, layout, sample)
        note_columns(reading, columns, text_sizes(sample, columns))
    records = _records(reading, blocks, layout, fence and fence[1])
    yield from record_batches(reading, records, columns, "line")


def _blanked(head: str, fence: str, *, is_all: bool) -> str:
    """With blank lines for the fences, so that the others keep their numbers."""
    head = re.sub(f"{fence}[^\r\n]*", "", head, count=1)
    return head.rstrip().removesuffix(f"\n{fence}") if is_all else head


def _inside(fence: str, rows: Iterator[tuple[int, Row]]) -> Iterator[tuple[int, Row]]:
    """Without the first row, and without the last if it closes the fence."""
    held = None
    for number, row in islice(rows, 1, None):
        if held:
            yield held
        if not (held := (number, row) if row == [fence] else None):
            yield number, row


def _choose_columns(
    reading: Reading, layout: Layout, sample: list[dict[str, str]]
) -> tuple[str, ...]:
    name, header = reading.source.name, layout.header
    survey = ColumnSurvey(reading.recipe.columns, name)
    survey.see(dict.fromkeys(header, ""))
    is_unsure = bool(layout.header_line) and not survey.is_named
    for record in filter(None, sample):
        survey.see(record)
    advice = "If it has no header, pass --no-header"
    try:
        columns = survey.choice()
    except Error as error:
        is_numbered = any(map(str.isdigit, reading.recipe.columns))
        if layout.header_line and (is_unsure or is_numbered):
            raise Error(f"{error}\n{advice}, and a number as --column.") from None
        raise
    if is_unsure:
        doubt = f"{name}, line {layout.header_line} looks like data, not a header. {advice}"
        if len(columns[0].split()) > MOST_WORDS_IN_NAME or any(map(_NUMBER.fullmatch, header)):
            raise Error(f"{doubt}; if it has one, pass --column.")
        labels = {pair for record in sample for pair in record.items() if pair[0] != columns[0]}
        if _SENTENCE.search(columns[0]) or any(column == cell for column, cell in labels):
            reading.statistics.doubt("header", f"{doubt}; if it has one, pass --column.")
    for column in columns:
        if header.count(column) > 1:
            raise Error(f"{name} has several columns named {quoted([column])}. Rename one.")
    return columns


def _records(
    reading: Reading, blocks: Iterator[bytes], layout: Layout, fence: str | None
) -> Iterator[tuple[int, object]]:
    header, recipe, name = layout.header, reading.recipe, reading.source.name
    may_be_bare = not recipe.quoting and (
        layout.dialect.delimiter == "\t" or recipe.extension == ".tsv"
    )
    lines = _Lines(reading, blocks)
    rows = layout.dialect.rows(lines)
    for number, row in _inside(fence, rows) if fence else rows:
        lines.row_size = 0
        if number <= layout.header_line:
            continue
        if is_cut_off(row):
            raise Error(
                f"{name}: a quote in the row at line {number} is never closed. {_NO_QUOTING}; "
                "else the file is truncated."
            )
        if isinstance(row, csv.Error):
            yield number, Unusable(f"a quote inside a quoted cell is not doubled. {_NO_QUOTING}")
        elif any(row[len(header) :]):
            yield number, Unusable(f"{len(row)} cells under a header of {len(header)}")
        elif row == header and len(header) > 1 and layout.header_line:
            yield number, Unusable("the header again")
        elif len(header) == 1 or len(row) > 1 or row[0].strip():
            if may_be_bare and any(_holds_rows(cell, len(header)) for cell in row):
                doubt = f"In {name}, the quotes from line {number} make one cell of several rows"
                reading.statistics.doubt(
                    "quoting", f"{doubt}. {_NO_QUOTING}, or else --quoting csv."
                )
                may_be_bare = False
            yield number, dict(zip(header, row, strict=False))


def _holds_rows(cell: str, width: int) -> bool:
    return "\n" in cell and cell.count("\t") >= len(re.findall("[\r\n]+", cell)) * (width - 1)


class _Lines:
    """Feeds `csv`, and claims the memory of a quoted cell that runs over many lines."""

    def __init__(self, reading: Reading, blocks: Iterator[bytes]) -> None:
        self._reading, self._blocks = reading, blocks
        self.row_size = 0

    def __iter__(self) -> Iterator[str]:
        claims = self._reading.claims
        lines = (
            line
            for block in whole_lines(self._reading, self._blocks, _ROW_COPIES)
            for line in io.StringIO(block.decode(errors=MARK_INVALID), newline="")
        )
        for line in lines:
            is_inside_quotes = self.row_size > 0
            self.row_size += len(line)
            if is_inside_quotes and self.row_size > LONG_LINE:
                self._check_size()
                if not claims.can_hold("row", self.row_size * _ROW_COPIES):
                    self._measure_and_claim(line, lines)
                    line = '"\n'  # the row is passed over
            yield line

    def _measure_and_claim(self, line: str, lines: Iterator[str]) -> None:
        quotes, unheld = line.count('"'), UnheldText(self._reading, self.row_size)
        while quotes % 2 == 0:
            if not (line := next(lines, "")):
                raise damaged(self._reading.source.name, "a quote is never closed")
            quotes += line.count('"')
            unheld.add(line.encode(errors="ignore"))
            self.row_size += len(line)
            self._check_size()
        reason = f"for a row of {format_size(self.row_size)} in {self._reading.source.name}"
        self._reading.claims.admit("row", self.row_size * _ROW_COPIES, reason, unheld.finish())

    def _check_size(self) -> None:
        what = f"A row of {self._reading.source.name}"
        refuse_if_too_long(self.row_size, what, "Look for a quote that is never closed.")
