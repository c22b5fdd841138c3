"""Works out from the start of a table how its cells are separated, and which row is the header."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from mmbpe.corpus.reading.columns import SAMPLE_RECORDS, USUAL_NAMES, plain_name

_DELIMITERS = ",\t;|"
_MOST_TITLE_ROWS = 20
_EXCEL_HINT = re.compile(r"sep=(.)[\r\n]")

Row = list[str] | csv.Error


class Dialect(NamedTuple):
    delimiter: str
    has_quotes: bool  # many TSV files have none, so that a quote is text
    has_padding: bool = False  # a space after each delimiter

    def rows(self, lines: Iterable[str]) -> Iterator[tuple[int, Row]]:
        """Each row that is not blank, with the number of its first line."""
        reader = csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.has_quotes else csv.QUOTE_NONE,
            skipinitialspace=self.has_padding,
            strict=True,
        )
        while True:
            number = reader.line_num + 1
            try:
                cells = next(reader)
                # A lone pair of quotes is an empty document, unlike a row of empty cells.
                if len(cells) == 1 or any(cells):
                    yield number, cells
            except StopIteration:
                return
            except csv.Error as error:
                yield number, error


class Layout(NamedTuple):
    dialect: Dialect
    header_line: int
    header: list[str]
    sample: list[list[str]]  # the first rows under the header
    score: tuple[float, ...]


def find_layout(head: str, wanted: Sequence[str], extension: str) -> Layout | None:
    """Try each dialect on `head`, and take the one under which it looks most like a table."""
    delimiters = "\t" + _DELIMITERS if extension == ".tsv" else _DELIMITERS
    if hint := _EXCEL_HINT.match(head):
        delimiters, head = hint[1], head[hint.end() - 1 :]
    dialects = [Dialect(delimiter, True) for delimiter in delimiters if delimiter not in '"\r\n']
    if "\t" in delimiters:
        dialects.append(Dialect("\t", False))
    names = set(map(plain_name, wanted or USUAL_NAMES))
    layouts = filter(None, (_layout_under(dialect, head, names) for dialect in dialects))
    best = max(layouts, key=lambda layout: layout.score, default=None)
    if best and len(best.header) > 1 and all(name.startswith(" ") for name in best.header[1:]):
        return _layout_under(best.dialect._replace(has_padding=True), head, names)
    if best and len(best.header) == 1 and extension != ".tsv" and best.dialect.delimiter != ",":
        return best if best.dialect.has_quotes else _layout_under(dialects[0], head, names)
    return best


def _layout_under(dialect: Dialect, head: str, names: set[str]) -> Layout | None:
    found = list(islice(dialect.rows(io.StringIO(head, newline="")), SAMPLE_RECORDS))
    if found and is_cut_off(found[-1][1]):
        found.pop()
    rows = [(number, row) for number, row in found if isinstance(row, list)]
    if not rows:
        return None
    widths = Counter(len(row) for _, row in rows)
    width = max(widths, key=lambda width: (widths[width], width))
    top = [row for _, row in rows[:_MOST_TITLE_ROWS]]
    # A title fills fewer cells than a header does.
    full = (at for at, row in enumerate(top) if len(row) >= width > 1 and _filled(row) > width // 2)
    first_full = next(full, None)
    candidates = top[: 5 if first_full is None else first_full + 1]
    named = (at for at, row in enumerate(candidates) if names & set(map(plain_name, row)))
    first_named = next(named, None)
    at = (first_full or 0) if first_named is None else first_named
    number, header = rows[at]
    sample = [row for _, row in rows[at + 1 :]]
    fitting = sum(len(row) == len(header) for row in sample) + 1
    share = fitting / (sum(line > number for line, _ in found) + 1)
    is_table = len(header) > 1 and (share > 0.5 or first_named is not None)
    score = (first_named is not None, is_table, share, len(header))
    return Layout(dialect, number, header, sample, score)


def is_cut_off(row: Row) -> bool:
    return isinstance(row, csv.Error) and "end of data" in str(row)


def _filled(row: list[str]) -> int:
    return sum(1 for cell in row if cell.strip())
