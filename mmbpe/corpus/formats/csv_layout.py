"""Tells from the start of a table what separates its cells, and where its header is."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from mmbpe.corpus.reading.columns import SAMPLE_RECORDS, USUAL_NAMES, plain_name
from mmbpe.corpus.reading.recipe import Recipe

LETTER = re.compile(r"[^\W\d]")  # numbers and dates have none
MOST_WORDS_IN_NAME = 5

_DELIMITERS = ",\t;|"
_ONE_COLUMN = "\udffe"  # a delimiter that no decoded text holds
_MOST_TITLE_ROWS = 20
_EXCEL_HINT = re.compile(r'sep=([^"\r\n])[\r\n]')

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

    def first_rows(self, head: str) -> dict[int, list[str]]:
        rows = islice(self.rows(io.StringIO(head, newline="")), SAMPLE_RECORDS)
        return {number: row for number, row in rows if isinstance(row, list)}


class Layout(NamedTuple):
    dialect: Dialect
    header_line: int  # 0 if there is none
    header: list[str]
    is_named: bool = False  # it has the name of the text column
    doubt: str = ""  # how else the file can be read


def find_layout(head: str, recipe: Recipe, *, is_all: bool) -> Layout | None:
    """`is_all` says that `head` is the whole file."""
    own = "\t" if recipe.extension == ".tsv" else ","
    given = recipe.delimiter
    if hint := _EXCEL_HINT.match(head):
        given, head = given or hint[1], head[hint.end() - 1 :]
    names = set(map(plain_name, recipe.columns or USUAL_NAMES))
    dialects = [
        Dialect(delimiter, recipe.quoting != "none")
        for delimiter in given or dict.fromkeys(own + _DELIMITERS)
        if delimiter in head
    ]
    single = Dialect(_ONE_COLUMN, recipe.quoting != "none")
    if recipe.no_header:
        layout = _numbered(head, [*dialects, single], given or own)
    else:
        layout = _with_header(head, dialects, single, names, is_given=bool(given))
    if layout and not recipe.quoting and "\t" in (own, layout.dialect.delimiter) and '"' in head:
        bare = layout._replace(dialect=layout.dialect._replace(has_quotes=False))
        if _faults(head, bare, is_all) < _faults(head, layout, is_all):
            return bare
    return layout


def _numbered(head: str, dialects: list[Dialect], own: str) -> Layout | None:
    """Under the first delimiter that is in every row, or that should be and is in most."""
    for dialect in dialects:
        widths = Counter(map(len, dialect.first_rows(head).values()))
        width = max(widths, key=widths.__getitem__, default=0)
        is_table = width > 1 and (len(widths) == 1 or dialect.delimiter == own)
        if is_table or (width and dialect is dialects[-1]):
            return Layout(dialect, 0, [str(at + 1) for at in range(width)])
    return None


def _with_header(
    head: str, dialects: list[Dialect], single: Dialect, names: set[str], *, is_given: bool
) -> Layout | None:
    """A header that names the text column comes first, then the highest, then the widest."""
    tables = [table for dialect in dialects if (table := _table(head, dialect, names))]
    column = _one_column(head, single, names)
    tables += [column] if column and column.is_named else []
    tables.sort(key=lambda table: (not table.is_named, table.header_line, -len(table.header)))
    if not tables:
        for dialect in dialects if column and not is_given else ():
            if len(rows := [*dialect.first_rows(head).values()]) > 2 and _usual_width(rows) > 1:
                doubt = f"is read as one column. If {dialect.delimiter!r} separates its cells"
                return column and column._replace(doubt=f"{doubt}, pass --delimiter")
        return column
    best, *others = tables
    if others and not best.is_named and others[0].header_line == best.header_line:
        doubt = f"is split at {best.dialect.delimiter!r}, and could be at another character"
        return best._replace(doubt=f"{doubt}. Pass --delimiter")
    if len(best.header) > 1 and all(name.startswith(" ") for name in best.header[1:]):
        padded = best.dialect._replace(has_padding=True)
        return best._replace(
            dialect=padded, header=padded.first_rows(head).get(best.header_line, best.header)
        )
    return best


def _table(head: str, dialect: Dialect, names: set[str]) -> Layout | None:
    """The header is the first row that is as full as most. A title above it fills fewer cells."""
    numbered = dialect.first_rows(head)
    rows = list(numbered.values())
    width = _usual_width([row[: _filled_to(row)] for row in rows])
    is_table = _usual_width(rows) > 1
    for at, (line, row) in enumerate(islice(numbered.items(), _MOST_TITLE_ROWS if is_table else 5)):
        if len(row) > 1 and names.intersection(map(plain_name, row)):
            return Layout(dialect, line, row, is_named=True)
        filled = sum(bool(cell.strip()) for cell in row[1:]) + 1  # pandas leaves the first empty
        if not is_table or len(row) < 2 or _filled_to(row) < width or filled <= width // 2:
            continue
        columns = zip(
            row, *(below for below in rows[at + 1 :] if len(below) == len(row)), strict=True
        )
        tops_numbers = any(
            cells and LETTER.search(name) and not LETTER.search("".join(cells))
            for name, *cells in columns
        )
        if at == 0 or tops_numbers:
            return Layout(dialect, line, row)
        if any(cell.startswith(" ") or len(cell.split()) > MOST_WORDS_IN_NAME for cell in row):
            return None  # a sentence with a comma or a semicolon, in a table of one column
        is_title = len(rows[0]) > 1 or " " in rows[0][0] or line - 1 not in numbered
        doubt = f"is read from its header in line {line}. If it is one column, pass --delimiter tab"
        return Layout(dialect, line, row, doubt="" if is_title else doubt)
    return None


def _one_column(head: str, dialect: Dialect, names: set[str]) -> Layout | None:
    """A word further down is the header only under a title, and not in a list of words."""
    cells = {line: row[0] for line, row in dialect.first_rows(head).items() if row[0]}
    is_given = names != set(USUAL_NAMES)
    titles: list[bool] = []  # whether each row so far could be one
    for line, cell in islice(cells.items(), 5):
        name = plain_name(cell)
        if name in names and (is_given or all(titles)):
            return Layout(dialect, line, [cell], is_named=True)
        is_set_off = cells.get(line - 1, "#").startswith("#") and line + 1 in cells
        if (name == USUAL_NAMES[0] and all(titles[1:])) or (
            titles and all(titles) and is_set_off and " " not in name and not is_given
        ):
            doubt = f"is read from line {line}. If its header is above, pass that as --column"
            return Layout(dialect, line, [cell], name in names, doubt)
        titles.append(" " in name)
    return next((Layout(dialect, line, [cell]) for line, cell in cells.items()), None)


def _faults(head: str, layout: Layout, is_all: bool) -> int:
    return sum(
        len(row) != len(layout.header) if isinstance(row, list) else is_all or not is_cut_off(row)
        for line, row in layout.dialect.rows(io.StringIO(head, newline=""))
        if line > layout.header_line
    )


def is_cut_off(row: Row) -> bool:
    return isinstance(row, csv.Error) and "end of data" in str(row)


def _usual_width(rows: list[list[str]]) -> int:
    widths = Counter(map(len, rows))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _filled_to(row: list[str]) -> int:
    return max((at for at, cell in enumerate(row, 1) if cell.strip()), default=0)
