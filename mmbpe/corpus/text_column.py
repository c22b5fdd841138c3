"""Chooses the columns that hold a file's text, and stops where a guess would drop much of it."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from mmbpe.corpus.columns import EACH, PART_TEXT, inside, leaves, plain_name, quoted, steps_of
from mmbpe.corpus.context import ReadContext
from mmbpe.corpus.formats.registry import FORMATS
from mmbpe.corpus.layout import SAMPLES
from mmbpe.errors import Error
from mmbpe.runtime.sizes import MIB

SAMPLE_RECORDS = 200
# The fields of instruction records, in the order that they are joined. The first and the last are
# required. A system prompt comes before them.
INSTRUCTIONS = (
    ("instruction", "input", "output"),  # Alpaca
    ("instruction", "context", "response"),  # Dolly
    ("prompt", "response"),
    ("prompt", "completion"),
    ("question", "answer"),
    ("question", "response"),
)
USUAL_NAMES = ("text", "content", "trajectory", "prompt", "response")
KNOWN_NAMES = frozenset(USUAL_NAMES).union(shape[0] for shape in INSTRUCTIONS)

_SYSTEM_PROMPTS = ("system", "system_prompt")
_MUCH = 0.2  # of a file's text
_PLAINLY_LONGER, _LONGER_THAN_LABELS = 3, 1.5
_MOST_PATHS = 1000
_LONGEST_LIST = 160  # characters of the columns that an error lists
_WORDS = re.compile(r"[A-Za-z][.,:;!?]?\s[^A-Za-z]{0,20}[A-Za-z]|[^\W\0-\x7f]")
_TURN_TEXT = re.compile(r"(?i)\[\]\.(text|content|content\[\]\.text|value)$")
_CONVERSATION = re.compile(
    r"(?i)(messages|conversations?|turns|chat|chosen|dialog(ue)?|content)\[\]|^\["
)


class ColumnSurvey:
    """Looks at the first records of a file, until it can tell which columns hold the text."""

    def __init__(self, context: ReadContext) -> None:
        self._context, parsing = context, context.parsing
        self._wanted = [inside(parsing.records, column) for column in parsing.columns]
        self._wanted = self._wanted or list(filter(None, [parsing.presumed_column]))
        self.records = 0
        self._looks_like_counts = False
        self._sizes: Counter[str] = Counter()  # the bytes at each path that has strings
        self._prose: Counter[str] = Counter()  # of those with words, unlike ids and addresses
        self._others: dict[str, None] = {}

    def see(self, record: object) -> None:
        self.records += 1
        is_numbers = isinstance(record, dict) and {*map(type, record.values())} in ({int}, {float})
        self._looks_like_counts = self.records == 1 and is_numbers
        for path, value in leaves(record):
            if len(self._sizes) + len(self._others) > _MOST_PATHS and not self._is_asked(path):
                continue
            # Bytes are text only by their column's name, since they may as well be a picture.
            if isinstance(value, str):
                self._sizes[path] += (size := len(value.encode(errors="replace")))
                self._prose[path] += size if _WORDS.search(value, 0, 1000) else 0
            elif isinstance(value, bytes) and self._is_asked(path):
                self._sizes[path] += len(value)
            else:
                self._others[path] = None

    @property
    def paths(self) -> list[str]:
        """Those that hold text."""
        return list(self._sizes)

    @property
    def is_named(self) -> bool:
        """Whether a name decides, whatever the lengths."""
        return bool(self._wanted or self._named())

    @property
    def is_certain(self) -> bool:
        """Whether no further record could change the choice."""
        return all(map(self._find, self._wanted or USUAL_NAMES[:1]))

    def has_seen_enough(self, *, is_at_limit: bool = False) -> bool:
        """`is_at_limit` says that the records so far were large, so fewer must do."""
        if self._wanted and not self.is_certain:
            return False
        if self.is_certain and not self._context.is_preview:
            return True
        # A column with a usual name may be null for a long while, and is worth waiting for.
        if not self._named() and any(plain_name(path) in USUAL_NAMES for path in self._others):
            return self.records >= 500 * SAMPLE_RECORDS
        is_at_limit |= self._sizes.total() > MIB
        return bool(self._sizes) and (is_at_limit or self.records >= SAMPLE_RECORDS)

    def choose(self, prefix: str = "") -> tuple[str, ...]:
        """The columns, which it also sets in the context, each after `prefix`."""
        context, columns = self._context, self._choice()
        taken = [path for path in self._sizes if _is_taken(path, columns)]
        others = Counter({path: size for path, size in self._prose.items() if path not in taken})
        share = others.total() / max(others.total() + sum(map(self._sizes.__getitem__, taken)), 1)
        context.account.left_out = round(share, 3)
        if not self._wanted and not context.parsing.by_field:
            self._refuse_if_doubtful(columns, share, [path for path, _ in (+others).most_common(3)])
            if not self.is_named and not self._prose[columns[0]]:
                context.account.wordless = [quoted(columns)]
        elif not self._wanted and self.records == 1 and not context.parsing.records:
            longest = max(self._sizes, key=self._sizes.__getitem__)
            if f"{EACH}." in longest:  # a whole benchmark may be one object, with a list of items
                self._refuse_if_doubtful([longest], 0, [])
        paths = tuple((prefix + column).rstrip(".") if prefix else column for column in columns)
        context.parsing = context.parsing._replace(
            columns=paths, columns_chosen=not context.parsing.columns
        )
        return columns

    def _choice(self) -> tuple[str, ...]:
        for column in self._wanted:
            if not self._find(column):
                raise self._refusal(f"has no text in a column {quoted([column])}")
        if self._wanted:
            return tuple(self._find(column) or column for column in self._wanted)
        if self._context.parsing.by_field and self._sizes:
            return tuple(self._sizes)
        if named := self._named():
            return named
        if any(plain_name(path) == USUAL_NAMES[0] for path in self._others) or not self._sizes:
            raise self._refusal("has no usable record, for want of a text column")
        sizes = self._sizes.copy()
        for path in self._sizes:
            sizes[path] += sizes.pop(path + PART_TEXT, 0)
        (longest, size), *others = sizes.most_common(2)
        lead = _LONGER_THAN_LABELS if [*+self._prose] == [longest] else _PLAINLY_LONGER
        is_plain = not others or size > lead * others[0][1]
        # Short turns may be no longer than their roles, or than the id of their conversation.
        turns = [path for path in sizes if sizes[path] and _TURN_TEXT.search(path)]
        if len(turns) == 1 and not (is_plain and self._prose[longest]):
            return (turns[0],)
        if not is_plain:
            raise self._refusal("has several columns that could be the text")
        return (longest,)

    def _named(self) -> tuple[str, ...]:
        if text := self._find(USUAL_NAMES[0]):
            return (text,)
        for shape in INSTRUCTIONS:
            if self._find(shape[0]) and self._find(shape[-1]):
                # A field in the middle may first appear in a later record.
                first, *middle, last = (self._find(name) or name for name in shape)
                others = {*map(self._find, ("input", "context") if middle else ())} - {*middle}
                fields = (first, *middle, *sorted(filter(None, others)), last)
                return (*filter(None, map(self._find, _SYSTEM_PROMPTS)), *fields)
        return tuple(filter(None, map(self._find, USUAL_NAMES)))[:1]

    def _refuse_if_doubtful(self, columns: Sequence[str], share: float, others: list[str]) -> None:
        name, records = self._context.name, self._context.parsing.records
        if share >= _MUCH and plain_name(columns[0]) != USUAL_NAMES[0]:
            paths = [path for path in self._sizes if path in (*columns, *others)]
            options = " ".join(f"--column {shlex.quote(path[:80])}" for path in paths)
            raise Error(
                f"The column {quoted(columns)} would leave out about {share:.0%} of the text in "
                f"{name}. To take that too, pass {options}; or name only what you mean."
            )
        if EACH in columns[0] and not _CONVERSATION.search(columns[0]):
            path = f"{records}[]." * bool(records) + columns[0].rpartition(EACH)[0]
            raise Error(
                f"In {name}, the text is in the items of {quoted([path])}. Pass --records "
                f"{shlex.quote(path)} to make each a document, or --column "
                f"{shlex.quote(columns[0])} to join them."
            )

    def _is_asked(self, path: str) -> bool:
        return plain_name(path) in map(plain_name, self._wanted or USUAL_NAMES)

    def _find(self, column: str) -> str | None:
        if column in self._sizes:
            return column
        names = (plain_name(column), plain_name(column).removeprefix("."))  # as jq spells a path
        found = next((path for path in self._sizes if plain_name(path) in names), None)
        if not found and self._wanted and column.endswith("content"):
            return self._find(column + PART_TEXT)
        return found

    def _refusal(self, problem: str) -> Error:
        others = [f"{path} (not text)" for path in self._others if path not in self._sizes]
        names = [name[:80] if name.isprintable() else quoted([name[:80]]) for name in self._sizes]
        names += others
        shown = sum(end <= _LONGEST_LIST for end in accumulate(len(name) + 2 for name in names))
        listed = ", ".join(names[:shown]) + (", ..." if len(names) > shown else "")
        hint = "\nIf it holds word counts, pass --format counts." * self._looks_like_counts
        is_text = "encoding" in FORMATS[self._context.parsing.format].options
        if self.records == 1 and is_text and not hint and not self._context.source.is_named:
            hint = "\nIf each file is one document, as in source code, pass --format text."
        name = self._context.name
        return Error(f"{name} {problem}. Pass --column; its columns are: {listed}.{hint}")


def note_columns(context: ReadContext) -> None:
    """Have the summary name the columns that the user did not."""
    parsing = context.parsing
    if parsing.columns_chosen:
        column = quoted(inside(parsing.records, column) for column in parsing.columns)
        context.account.add({"columns": [column], "column_files": {column: context.name}})
        context.account.joined = int(len(parsing.columns) > 1 or parsing.layout == SAMPLES)


def required_of(context: ReadContext) -> list[str]:
    """The fields without which an instruction record would be only half of one."""
    parsing, ends = context.parsing, {shape[end] for shape in INSTRUCTIONS for end in (0, -1)}
    columns = (inside(parsing.records, column) for column in parsing.columns)
    return [column for column in columns if parsing.columns_chosen and plain_name(column) in ends]


def _is_taken(path: str, columns: Sequence[str]) -> bool:
    """Whether `path` is one of `columns`, or lies inside or around one."""
    return path in columns or any(
        all(map(str.__eq__, steps_of(path), steps_of(column)))
        for column in columns
        if column != "."
    )
