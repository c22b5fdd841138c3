"""CSV and TSV, as programs and spreadsheets save them.

The start of a table tells what separates its cells and where its header is. Where it could be read
in two ways, the job stops and names the option that settles it.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from mmbpe.corpus.account import Unusable
from mmbpe.corpus.batch import Batch
from mmbpe.corpus.columns import plain_name, quoted
from mmbpe.corpus.context import ReadContext, peek
from mmbpe.corpus.formats.format import Format
from mmbpe.corpus.formats.registry import TELLING_BYTES
from mmbpe.corpus.memory import LONGEST_RECORD, Held, whole_lines
from mmbpe.corpus.recipe import Parsing
from mmbpe.corpus.records import Records, record_batches
from mmbpe.corpus.sources.decoding import MARK_INVALID
from mmbpe.corpus.text_column import KNOWN_NAMES, SAMPLE_RECORDS, USUAL_NAMES, ColumnSurvey
from mmbpe.errors import Error

_ROW_COPIES = 16  # `csv` and `StringIO` each take four bytes a character, in buffers that double
_DELIMITERS = ",\t;|"
_ONE_COLUMN = "\udffe"  # a delimiter that no decoded text holds
_MOST_TITLE_ROWS = 20
_MOST_WORDS_IN_NAME = 3
_LETTER = re.compile(r"[^\W\d]")  # numbers and dates have none
_GROUPED = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_DECIMAL_COMMA = re.compile(r"-?[\d.]*\d,\d{1,2}")
_EXCEL_HINT = re.compile(r'sep=([^"\r\n])[\r\n]')
_OPENING_FENCE = re.compile(r"[\r\n]*(`{3,}|~{3,}) ?\w* *[\r\n]")  # of a Markdown code block
_NO_QUOTING = "If quotes are text there, pass --quoting none"

_Row = list[str] | csv.Error


class _Dialect(NamedTuple):
    delimiter: str
    has_quotes: bool  # many TSV files have none, so that a quote is text
    has_padding: bool = False  # a space after each delimiter

    def rows(self, lines: Iterable[str]) -> Iterator[tuple[int, _Row]]:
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


class _Header(NamedTuple):
    dialect: _Dialect
    line: int  # 0 if there is none
    names: list[str]
    is_named: bool = False  # it has the name of the text column
    is_sure: bool = True
    may_be_bare: bool = False  # its start does not show that quotes enclose cells


class Csv(Format):
    def read(self, context: ReadContext) -> Iterator[Batch]:
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
        start, blocks = peek(context.text_blocks(), TELLING_BYTES)
        if not (is_all := len(start) < TELLING_BYTES):
            start = start[: start.rfind(b"\n", 0, TELLING_BYTES) + 1 or TELLING_BYTES]
        head = start.decode(errors=MARK_INVALID)
        if fence := _OPENING_FENCE.match(head):  # blanked, so that the lines keep their numbers
            head = re.sub(f"{fence[1]}[^\r\n]*", "", head, count=1)
            head = head.rstrip().removesuffix(f"\n{fence[1]}") if is_all else head
        if header := _find_header(head, context.parsing, is_all=is_all):
            if not context.parsing.whole_records:
                _choose_columns(context, header, head, is_all=is_all)
            if header.dialect.delimiter == ";":
                _refuse_grouped_numbers(context, header, head)
            records = _records(context, blocks, header, fence and fence[1])
            yield from record_batches(context, records, "line", are_cells=True)


def _find_header(head: str, parsing: Parsing, *, is_all: bool) -> _Header | None:
    """`is_all` says that `head` is the whole file."""
    own, given = "\t" if parsing.extension == ".tsv" else ",", parsing.delimiter
    if hint := _EXCEL_HINT.match(head):
        given, head = given or hint[1], head[hint.end() - 1 :]
    delimiters = [each for each in given or dict.fromkeys(own + _DELIMITERS) if each in head]
    dialects = [_Dialect(each, parsing.quoting != "none") for each in (*delimiters, _ONE_COLUMN)]
    if parsing.no_header:
        header = _numbered(head, dialects, given or own)
    else:
        header = _best([h for d in dialects if (h := _header_under(d, head, parsing))], head)
    if header and not parsing.quoting and "\t" in (own, header.dialect.delimiter):
        bare = header._replace(dialect=header.dialect._replace(has_quotes=False))
        without, with_ = _faults(head, bare, is_all), _faults(head, header, is_all)
        return bare if without < with_ else header._replace(may_be_bare=without == with_)
    return header


def _numbered(head: str, dialects: list[_Dialect], own: str) -> _Header | None:
    """Under the first delimiter that is in every row, or that should be and is in most."""
    for dialect in dialects:
        widths = Counter(map(len, dialect.first_rows(head).values()))
        width = max(widths, key=widths.__getitem__, default=0)
        is_table = width > 1 and (len(widths) == 1 or dialect.delimiter == own)
        if is_table or (width and dialect is dialects[-1]):
            return _Header(dialect, 0, [str(at + 1) for at in range(width)])
    return None


def _header_under(dialect: _Dialect, head: str, parsing: Parsing) -> _Header | None:
    """The row that names the text column, or else the first that is as full as most."""
    rows = {line: row for line, row in dialect.first_rows(head).items() if any(row)}
    widths = Counter(max(at for at, cell in enumerate(row, 1) if cell) for row in rows.values())
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    is_column = dialect.delimiter == _ONE_COLUMN
    names, full = set(map(plain_name, parsing.columns)), None
    for line, row in islice(rows.items(), _MOST_TITLE_ROWS if width > 1 else 5):
        # Further down, a usual name may as well be a label, or a word in a list of words.
        usual = () if names or full else KNOWN_NAMES
        if (is_column or len(row) > 1) and {*names, *usual} & {*map(plain_name, row)}:
            return _Header(dialect, line, row, is_named=True)
        is_title = " " in row[0] if is_column else width < 2 or not all(row[1:width])
        full = full or (None if is_title or len(row) < width else line)
    if is_column and rows:
        line, row = next(iter(rows.items()))
        words = {*map(plain_name, (cells[0] for cells in islice(rows.values(), 5)))}
        is_sure = (
            line == full and line + 1 in (*rows, max(rows) + 1) and USUAL_NAMES[0] not in words
        )
        return _Header(dialect, line, row, is_sure=is_sure)
    if full is None:
        return None
    above = [row for line, row in rows.items() if line < full]
    below = (row for line, row in rows.items() if line > full and len(row) == len(rows[full]))
    tops_numbers = any(
        cells and _LETTER.search(name) and not _LETTER.search("".join(cells))
        for name, *cells in zip(rows[full], *below, strict=True)
    )
    is_set_off = full - 1 not in rows or all(len(row) > 1 and not any(row[1:]) for row in above)
    return _Header(dialect, full, rows[full], is_sure=tops_numbers or is_set_off)


def _best(headers: list[_Header], head: str) -> _Header | None:
    """One that names the text column, then a table over one column, the highest and the widest."""
    headers.sort(key=lambda h: (not h.is_named, len(h.names) == 1, h.line, -len(h.names)))
    if not headers:
        return None
    best, *others = headers
    if not best.is_named and any(h.line == best.line and len(h.names) > 1 for h in others):
        return best._replace(is_sure=False)
    if len(best.names) > 1 and all(name.startswith(" ") for name in best.names[1:]):
        padded = best.dialect._replace(has_padding=True)
        names = padded.first_rows(head).get(best.line, best.names)
        return best._replace(dialect=padded, names=names)
    return best


def _faults(head: str, header: _Header, is_all: bool) -> int:
    return sum(
        len(row) != len(header.names) if isinstance(row, list) else is_all or not _is_cut_off(row)
        for line, row in header.dialect.rows(io.StringIO(head, newline=""))
        if line > header.line
    )


def _is_cut_off(row: _Row) -> bool:
    return isinstance(row, csv.Error) and "end of data" in str(row)


def _choose_columns(context: ReadContext, header: _Header, head: str, *, is_all: bool) -> None:
    rows = [row for line, row in header.dialect.first_rows(head).items() if line > header.line]
    cells = [[*zip(header.names, row, strict=False)] for row in rows]
    advice = "If it has no header, pass --no-header, and a number as --column"
    if header.line and not header.is_named and not context.parsing.columns:
        has_values = any(
            (name and not _LETTER.search(name)) or len(name.split()) > _MOST_WORDS_IN_NAME
            for name in header.names
        )
        recurs = len(header.names) > 1 and any(a == b != "" for row in cells for a, b in row)
        if not header.is_sure or has_values or recurs:
            raise Error(
                f"{context.name}, line {header.line} may be a title or data, and not the header. "
                f"Name the text's column with --column, and check --delimiter. {advice}."
            )
    if not rows and is_all and len(header.names) > 1:  # an empty part, as Spark writes one
        return
    survey = ColumnSurvey(context)
    survey.see(dict.fromkeys(header.names, ""))
    for row in cells:
        if record := {name: cell for name, cell in row if _LETTER.search(cell)}:
            survey.see(record)
    try:
        columns = survey.choose()
    except Error as error:
        is_unsure = header.line and not header.is_named
        raise (Error(f"{error}\n{advice}.") if is_unsure else error) from None
    for column in columns:
        if header.names.count(column) > 1:
            raise Error(f"{context.name} has several columns named {quoted([column])}. Rename one.")


def _refuse_grouped_numbers(context: ReadContext, header: _Header, head: str) -> None:
    """Where spreadsheets save with semicolons, 1.400 is 1400, and a filter would take it for 1.4.

    It is a fraction if its column has one such as 0.5, or if nothing else points to that custom.
    """
    used = {*map(plain_name, (*context.parsing.values, *context.kept))}
    rows = header.dialect.first_rows(head) if used else {}
    rows = {line: row for line, row in rows.items() if line > header.line}
    has_commas = any(_DECIMAL_COMMA.fullmatch(cell) for row in rows.values() for cell in row)
    for at in (at for at, name in enumerate(header.names) if plain_name(name) in used):
        cells = {line: row[at].strip() for line, row in rows.items() if at < len(row)}
        dotted = [(line, cell) for line, cell in cells.items() if "." in cell]
        are_grouped = dotted and all(_GROUPED.fullmatch(cell) for _, cell in dotted)
        if are_grouped and (has_commas or any(map(str.isdecimal, cells.values()))):
            line, cell = dotted[0]
            raise Error(
                f"{context.name}, line {line}: {cell} under {quoted([header.names[at]])} may be a "
                f"fraction or {cell.replace('.', '')}. Save the file with no separator of "
                "thousands or, if it is a fraction, with commas between its cells."
            )


def _records(
    context: ReadContext, blocks: Iterator[bytes], header: _Header, fence: str | None
) -> Records:
    names, parsing, name = header.names, context.parsing, context.name
    filtered = {*map(plain_name, parsing.values)} - {*map(plain_name, parsing.columns)}
    nullable = [key for key in names if plain_name(key) in filtered]  # where a cell is empty
    held = Held(context.claims, f"a row of {name}", _ROW_COPIES, "Look for an open quote.")
    rows = header.dialect.rows(_lines(context, blocks, held))
    for number, row in _inside(fence, rows) if fence else rows:
        held.size = 0
        if number <= header.line:
            continue
        if _is_cut_off(row):
            raise Error(
                f"{name}: a quote in the row at line {number} is never closed. {_NO_QUOTING}; "
                "else the file is truncated."
            )
        if isinstance(row, csv.Error):
            yield number, Unusable(f"a quote inside a quoted cell is not doubled. {_NO_QUOTING}")
        elif any(row[len(names) :]):
            yield number, Unusable(f"{len(row)} cells under a header of {len(names)}")
        elif row == names and len(names) > 1 and header.line:
            yield number, Unusable("the header again")
        elif len(names) == 1 or len(row) > 1 or row[0].strip():
            if header.may_be_bare and any(_holds_rows(c, len(names)) for c in row):
                raise Error(
                    f"In {name}, the quotes from line {number} make one cell of several rows. "
                    f"{_NO_QUOTING}, or else --quoting csv."
                )
            record: dict[str, str | None] = dict(zip(names, row, strict=False))
            record.update({key: None for key in nullable if record.get(key) == ""})
            yield number, record


def _inside(fence: str, rows: Iterator[tuple[int, _Row]]) -> Iterator[tuple[int, _Row]]:
    """Without the first row, and without the last if it closes the fence."""
    held = None
    for number, row in islice(rows, 1, None):
        if held:
            yield held
        if not (held := (number, row) if row == [fence] else None):
            yield number, row


def _holds_rows(cell: str, width: int) -> bool:
    """Whether its lines would be the end of a row, whole rows, and the start of one."""
    if "\n" not in cell:
        return False
    first, *whole, last = (line.count("\t") for line in re.split("[\r\n]+", cell))
    return first + last == width - 1 and all(tabs == width - 1 for tabs in whole)


def _lines(context: ReadContext, blocks: Iterator[bytes], row: Held) -> Iterator[str]:
    """Feeds `csv`, and claims a cell that runs over many blocks. A row's end empties `row`."""
    blocks = whole_lines(blocks, context.name, context.claims, _ROW_COPIES)
    for block in blocks:
        if row.size:
            row.add(block)
            row.parts.clear()  # `csv` holds them
            while row.beside is not None:  # it does not fit, so only its end is looked for
                if b'"' in block.replace(b'""', b"") or not (block := next(blocks, b"")):
                    row.take()
                row.add(block)
        for line in io.StringIO(block.decode(errors=MARK_INVALID), newline=""):
            row.size = row.size or 1
            yield line
