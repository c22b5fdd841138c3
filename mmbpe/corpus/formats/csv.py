"""CSV and TSV, as programs and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator

from mmbpe.corpus.batch import Batch
from mmbpe.corpus.formats.csv_layout import Layout, find_layout, is_cut_off
from mmbpe.corpus.reading.claims import LONGEST_RECORD, refuse_if_too_long
from mmbpe.corpus.reading.columns import ColumnSurvey, Unusable, quoted
from mmbpe.corpus.reading.compression import damaged
from mmbpe.corpus.reading.decoding import MARK_INVALID
from mmbpe.corpus.reading.lines import LONG_LINE, whole_lines
from mmbpe.corpus.reading.reading import Reading, peek
from mmbpe.corpus.reading.records import note_columns, record_batches
from mmbpe.corpus.reading.unheld import UnheldText
from mmbpe.errors import Error
from mmbpe.runtime.sizes import KIB, format_size

_SAMPLE_BYTES = 256 * KIB
_ROW_COPIES = 16  # `csv` and `StringIO` each take four bytes a character, in buffers that double
_NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*")
_LETTER = re.compile(r"[^\W\d]")  # numbers and dates are no text
_MOST_WORDS_IN_NAME = 5


def read(reading: Reading) -> Iterator[Batch]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
    head, blocks = peek(reading.text_blocks(), _SAMPLE_BYTES)
    if len(head) >= _SAMPLE_BYTES:
        head = head[: head.rfind(b"\n", 0, _SAMPLE_BYTES) + 1 or _SAMPLE_BYTES]
    recipe = reading.recipe
    layout = find_layout(head.decode(errors=MARK_INVALID), recipe.columns, recipe.extension)
    if layout is not None:
        columns = _choose_columns(reading, layout)
        note_columns(reading, columns)
        yield from record_batches(reading, _records(reading, blocks, layout), columns, "line")


def _choose_columns(reading: Reading, layout: Layout) -> tuple[str, ...]:
    if reading.recipe.whole_records:
        return reading.recipe.columns
    name, header = reading.source.name, layout.header
    survey = ColumnSurvey(reading.recipe.columns, name)
    survey.see(dict.fromkeys(header, ""))
    is_named = survey.is_named
    for row in layout.sample:
        cells = zip(header, row, strict=False)
        survey.see({column: cell for column, cell in cells if _LETTER.search(cell)})
    columns = survey.choice()
    if not is_named and (
        len(columns[0].split()) > _MOST_WORDS_IN_NAME or any(map(_NUMBER.fullmatch, header))
    ):
        raise Error(
            f"{name}, line {layout.header_line} looks like data, not a header. Add a header row "
            "or pass --column; for one text to a line, pass --format text --lines."
        )
    for column in columns:
        if header.count(column) > 1:
            raise Error(f"{name} has several columns named {quoted([column])}. Rename one.")
    return columns


def _records(
    reading: Reading, blocks: Iterator[bytes], layout: Layout
) -> Iterator[tuple[int, object]]:
    header = layout.header
    lines = _Lines(reading, blocks)
    for number, row in layout.dialect.rows(lines):
        lines.row_size = 0
        if number <= layout.header_line:
            continue
        if is_cut_off(row):
            raise damaged(
                reading.source.name, f"a quote in the row at line {number} is never closed"
            )
        if isinstance(row, csv.Error):
            yield number, Unusable("a quote inside a quoted cell is not doubled")
        elif any(row[len(header) :]):
            yield number, Unusable(f"{len(row)} cells under a header of {len(header)}")
        elif row == header and len(header) > 1:
            yield number, Unusable("the header again")
        elif len(header) == 1 or len(row) > 1 or row[0].strip():
            yield number, dict(zip(header, row, strict=False))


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
