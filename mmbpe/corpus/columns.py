"""The values at a path in a record, by the same rules for JSON, tables and Python's dicts."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache

from mmbpe.corpus.account import MISSING, NULL, Unusable
from mmbpe.corpus.sources.decoding import MARK_INVALID

WHOLE_RECORD = "."  # the column of a record that is a bare string
EACH = "[]"
PART_TEXT = "[].text"
ABSENT = object()  # in place of the value of a field that a record does not have
BETWEEN_FIELDS = "\0"

_QUESTIONS = ("question", "problem", "prompt", "query", "text", "input", "sentence", "goal")
_DEEPEST_PATH = 8
_ITEMS_LOOKED_AT = 200


def text_of(
    record: object, columns: Sequence[str], required: Sequence[str] = (), between: str = "\n"
) -> bytes:
    """The strings at `columns`, joined by `between`. Some may be null or absent, but not all."""
    strings: list[str] = []
    absent = 0
    for column in columns:
        for value in _texts_at(record, column):
            if isinstance(value, str):
                strings.append(value)
            elif isinstance(value, bytes):
                strings.append(value.decode(errors=MARK_INVALID))
            elif value is ABSENT:
                absent += 1
                if column in required:
                    raise Unusable(f"{quoted([column])} is missing", MISSING)
            elif value is not None:
                raise Unusable(f"{quoted([column])} is not a string")
    if not strings:
        fault, reason = ("missing", MISSING) if absent >= len(columns) else ("null", NULL)
        raise Unusable(f"{quoted(columns)} is {fault}", reason)
    return between.join(strings).encode(errors=MARK_INVALID)


def fields_of(record: object, columns: Sequence[str], takes_all: bool) -> bytes:
    """The strings at `columns`, or all that there are, joined by `BETWEEN_FIELDS`.

    Of all, the question comes first: the one with such a name, or else the longest.
    """
    found = leaves(record, items=None) if takes_all else ()
    if not (fields := [(path, text) for path, text in found if isinstance(text, str) and text]):
        return text_of(record, columns, between=BETWEEN_FIELDS)

    def rank(field: tuple[str, str]) -> tuple[int, int]:
        steps = () if EACH in field[0] else steps_of(plain_name(field[0]))
        is_named = [name in steps for name in _QUESTIONS]
        return [*is_named, True].index(True), -len(field[1])

    texts = (text for _, text in sorted(fields, key=rank))
    return BETWEEN_FIELDS.join(texts).encode(errors=MARK_INVALID)


def _texts_at(record: object, column: str) -> list[object]:
    """A turn's content is a string, or else a list of parts, of which some have a `text`."""
    if not column.endswith(("content", f"content{PART_TEXT}")):
        return values_at(record, column)
    texts: list[object] = []
    for value in values_at(record, column.removesuffix(PART_TEXT)):
        has_parts = isinstance(value, list | tuple) and all(isinstance(v, Mapping) for v in value)
        texts += values_at(value, PART_TEXT) if has_parts else [value]
    return texts


def values_at(record: object, column: str) -> list[object]:
    """Inside a null there is a null, and inside a value of the wrong shape `ABSENT`."""
    if isinstance(record, dict | Mapping) and column in record:  # a name may hold a dot
        return [record[column]]
    values = [record]
    for step in steps_of(column):
        inner: list[object] = []
        for value in values:
            if step == EACH and isinstance(value, list | tuple):
                inner += value
            elif step != EACH and isinstance(value, dict | Mapping):
                inner.append(value.get(step, ABSENT))
            else:
                inner.append(None if value is None else ABSENT)
        values = inner
    return values


def value_at(record: object, column: str) -> object:
    """For a filter or a group: a list if the path has `[]`. A top-level name has no letter case."""
    if type(record) is dict and column in record and EACH not in column:  # the usual case, quickly
        return record[column]
    values = values_at(record, column)
    if EACH in column:
        return [None if value is ABSENT else value for value in values]
    if values[0] is ABSENT and isinstance(record, Mapping):
        name = plain_name(column)
        return next((record[key] for key in record if plain_name(str(key)) == name), ABSENT)
    return values[0]


@lru_cache(maxsize=256)
def steps_of(column: str) -> tuple[str, ...]:
    """`messages[].content` gives `messages`, `[]`, `content`."""
    return tuple(re.findall(r"\[\]|(?:(?!\[\])[^.])+", column))


def inside(records: str, column: str) -> str:
    """A path from a row as one from its records: `data` and `data[].text` give `text`."""
    prefix = f"{records}[]"
    return (column[len(prefix) + 1 :] or ".") if records and column.startswith(prefix) else column


def quoted(columns: Iterable[str]) -> str:
    return " + ".join(json.dumps(column, ensure_ascii=False) for column in columns)


def plain_name(name: str) -> str:
    return name.strip().lower()


def leaves(
    value: object, path: str = "", depth: int = _DEEPEST_PATH, items: int | None = _ITEMS_LOOKED_AT
) -> Iterator[tuple[str, object]]:
    """`leaves({"a": [{"b": 1}]})` gives `("a[].b", 1)`."""
    if depth and value.__class__ is not str and isinstance(value, Mapping) and value:
        for name, item in value.items():
            yield from leaves(item, f"{path}.{name}" if path else str(name), depth - 1, items)
    elif depth and isinstance(value, list | tuple) and value:
        for item in value[:items]:
            yield from leaves(item, path + EACH, depth - 1, items)
    else:
        yield path or WHOLE_RECORD, value
