"""Finds the text in a record, by the same rules for JSON, tables and Python's dicts."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate

from mmbpe.corpus.reading.decoding import MARK_INVALID
from mmbpe.errors import Error

USUAL_NAMES = ("text", "content", "trajectory", "prompt", "response")
WHOLE_RECORD = "."  # the column of a record that is a bare string
SAMPLE_RECORDS = 200

_PLAINLY_LONGER = 3
_LONGER_THAN_LABELS = 1.5
_MOST_PATHS = 1000
_DEEPEST_PATH = 8
_LONGEST_LIST = 160  # characters of the columns that an error lists
_WORDS = re.compile(r"[A-Za-z][.,:;!?]?\s[^A-Za-z]{0,20}[A-Za-z]|[^\W\0-\x7f]")
_EACH = "[]"
_PART_TEXT = "[].text"
_TURN_TEXT = re.compile(r"(?i)\[\]\.(text|content|content\[\]\.text|value)$")


class Unusable(Exception):
    """A record has no text. The argument says why."""


def text_of(record: object, columns: Sequence[str]) -> bytes:
    """The strings at `columns`, joined by line feeds. Some may be null or missing, but not all."""
    strings: list[str] = []
    for column in columns:
        for value in _texts_at(record, column):
            if isinstance(value, str):
                strings.append(value)
            elif isinstance(value, bytes):
                strings.append(value.decode(errors=MARK_INVALID))
            elif value is not None:
                raise Unusable(f"{quoted([column])} is not a string")
    if not strings:
        raise Unusable(f"{quoted(columns)} is null or missing")
    return "\n".join(strings).encode(errors=MARK_INVALID)


def _texts_at(record: object, column: str) -> list[object]:
    """A turn's content is a string, or else a list of parts, of which some have a `text`."""
    if not column.endswith(("content", f"content{_PART_TEXT}")):
        return values_at(record, column)
    texts: list[object] = []
    for value in values_at(record, column.removesuffix(_PART_TEXT)):
        has_parts = isinstance(value, list | tuple) and all(isinstance(v, Mapping) for v in value)
        texts += values_at(value, _PART_TEXT) if has_parts else [value]
    return texts


def values_at(record: object, column: str) -> list[object]:
    if isinstance(record, dict | Mapping) and column in record:  # a name may hold a dot
        return [record[column]]
    values = [record]
    for step in steps_of(column):
        if step == _EACH:
            values = [item for each in values if isinstance(each, list | tuple) for item in each]
        else:
            values = [each.get(step) for each in values if isinstance(each, dict | Mapping)]
    return values


@lru_cache(maxsize=256)
def steps_of(column: str) -> tuple[str, ...]:
    """`messages[].content` gives `messages`, `[]`, `content`."""
    return tuple(re.findall(r"\[\]|(?:(?!\[\])[^.])+", column))


def quoted(columns: Iterable[str]) -> str:
    return " + ".join(json.dumps(column, ensure_ascii=False) for column in columns)


class ColumnSurvey:
    """Looks at the first records of a file, until it can tell which columns hold the text."""

    def __init__(self, wanted: Sequence[str], source: str) -> None:
        self._wanted, self._source = wanted, source
        self._records = 0
        self._looks_like_counts = False
        self._lengths: Counter[str] = Counter()  # of all the text at each path that has strings
        self._prose: set[str] = set()  # the paths that have more than ids, labels and addresses
        self._others: dict[str, None] = {}

    def see(self, record: object) -> None:
        self._records += 1
        self._looks_like_counts = self._records == 1 and _maps_to_counts(record)
        for path, value in leaves(record):
            if len(self._lengths) + len(self._others) > _MOST_PATHS and not self._is_asked(path):
                continue
            # Bytes are text only by their column's name, since they may as well be a picture.
            if isinstance(value, str) or (isinstance(value, bytes) and self._is_asked(path)):
                self._lengths[path] += len(value)
                if path not in self._prose and is_prose(value):
                    self._prose.add(path)
            else:
                self._others[path] = None

    @property
    def text_length(self) -> int:
        return self._lengths.total()

    @property
    def paths(self) -> list[str]:
        """Those that hold text."""
        return list(self._lengths)

    @property
    def is_named(self) -> bool:
        """Whether a name decides, whatever the lengths."""
        return bool(self._wanted or self._usual())

    def has_seen_enough(self, *, is_tired: bool = False) -> bool:
        """`is_tired` says that the records so far were large, so fewer must do."""
        if self._wanted:
            return all(self._find(column) for column in self._wanted)
        if USUAL_NAMES[0] in self._lengths:
            return True
        # A column with a usual name may be null for a long while, and is worth waiting for.
        if not self._usual() and any(plain_name(path) in USUAL_NAMES for path in self._others):
            return self._records >= 500 * SAMPLE_RECORDS
        return bool(self._lengths) and (is_tired or self._records >= SAMPLE_RECORDS)

    def choice(self) -> tuple[str, ...]:
        for column in self._wanted:
            if not self._find(column):
                raise self._refusal(f"has no text in a column {quoted([column])}")
        if self._wanted:
            return tuple(self._find(column) or column for column in self._wanted)
        if usual := self._usual():
            return (usual,)
        if any(plain_name(path) == USUAL_NAMES[0] for path in self._others) or not self._lengths:
            raise self._refusal("has no usable record, for want of a text column")
        lengths = self._lengths.copy()
        for path in self._lengths:
            lengths[path] += lengths.pop(path + _PART_TEXT, 0)
        (longest, length), *others = lengths.most_common(2)
        lead = _LONGER_THAN_LABELS if self._prose == {longest} else _PLAINLY_LONGER
        is_plain = not others or length > lead * others[0][1]
        # Short turns may be no longer than their roles, or than the id of their conversation.
        turns = [path for path in lengths if lengths[path] and _TURN_TEXT.search(path)]
        if len(turns) == 1 and not (is_plain and longest in self._prose):
            return (turns[0],)
        if not is_plain:
            raise self._refusal("has several columns that could be the text")
        return (longest,)

    def _usual(self) -> str | None:
        return next(filter(None, map(self._find, USUAL_NAMES)), None)

    def _is_asked(self, path: str) -> bool:
        return plain_name(path) in map(plain_name, self._wanted or USUAL_NAMES)

    def _find(self, column: str) -> str | None:
        if column in self._lengths:
            return column
        names = (plain_name(column), plain_name(column).removeprefix("."))  # as jq spells a path
        found = next((path for path in self._lengths if plain_name(path) in names), None)
        if not found and self._wanted and column.endswith("content"):
            return self._find(column + _PART_TEXT)
        return found

    def _refusal(self, problem: str) -> Error:
        others = [f"{path} (not text)" for path in self._others if path not in self._lengths]
        names = [_printable(name[:80]) for name in (*self._lengths, *others)]
        shown = sum(end <= _LONGEST_LIST for end in accumulate(len(name) + 2 for name in names))
        listed = ", ".join(names[:shown]) + (", ..." if len(names) > shown else "")
        hint = "\nIf it holds word counts, pass --format counts." * self._looks_like_counts
        return Error(f"{self._source} {problem}. Pass --column; its columns are: {listed}.{hint}")


def _printable(name: str) -> str:
    return name if name.isprintable() else quoted([name])


def _maps_to_counts(record: object) -> bool:
    """Readers of JSON parse numbers their own way, so any kind of number will do."""
    return isinstance(record, dict) and set(map(type, record.values())) in ({int}, {float})


def is_prose(value: object) -> bool:
    """Whether a value has words, unlike an id, a label, a date or an address."""
    return isinstance(value, str) and _WORDS.search(value, 0, 1000) is not None


def plain_name(name: str) -> str:
    return name.strip().lower()


def leaves(
    value: object, path: str = "", depth: int = _DEEPEST_PATH
) -> Iterator[tuple[str, object]]:
    """`leaves({"a": [{"b": 1}]})` gives `("a[].b", 1)`."""
    if depth and value.__class__ is not str and isinstance(value, Mapping) and value:
        for name, item in value.items():
            yield from leaves(item, f"{path}.{name}" if path else str(name), depth - 1)
    elif depth and isinstance(value, list | tuple) and value:
        for item in value[:SAMPLE_RECORDS]:
            yield from leaves(item, path + _EACH, depth - 1)
    else:
        yield path or WHOLE_RECORD, value
