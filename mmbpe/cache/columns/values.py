"""Gives a column one type, from the kinds of all its values, and makes arrays of that type.

A JSON file may have whole numbers for a million records and then a fraction. So the kinds are
gathered first, and the type is the narrowest that changes no value; text holds them all.
"""

import json
import math
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from mmbpe.corpus.records import CELL, FLOAT32
from mmbpe.corpus.sources.decoding import MARK_INVALID
from mmbpe.corpus.where import WORDS_FOR_NUMBERS

# Neither a leading zero nor a plus sign, which ids and telephone numbers have.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,39}")
_FRACTION = re.compile(r"-?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*|(?=e))|\.[0-9]+)(?:e[+-]?[0-9]+)?")
_OF_INTEGERS = {"int", "negative", "over int64", "over uint64", "over float64"}


def untagged(values: list[Any], kinds: set[str]) -> list[Any]:
    """What `kept_value` gave, as plain values. Their kinds are added to `kinds`."""
    meant = values
    if dict in map(type, values):
        tags = [value for value in values if type(value) is dict and value]
        meant = [value for value in values if type(value) is not dict]
        for cell in {tag[CELL] for tag in tags if tag.get(CELL)}:
            meant.append(number := _meaning_of(cell))
            if number != number:
                kinds |= {"word for null", "single"}
        if any(tag[FLOAT32] == tag[FLOAT32] for tag in tags if FLOAT32 in tag):
            kinds |= {"float32", "single"}
        values = [v.get(FLOAT32, v.get(CELL) or None) if type(v) is dict else v for v in values]
    meant = [value for value in meant if value is not None and value == value]
    types = set(map(type, meant))
    kinds |= {"list" if each is list else "single" for each in types}
    if list in types:
        meant = [item for value in meant for item in (value if type(value) is list else [value])]
        types = {type(item) for item in meant if item is not None and item == item}
    kinds |= {each.__name__ for each in types}
    if int in types:
        integers = [value for value in meant if type(value) is int]
        least, most = min(integers), max(integers)
        is_small = max(-least, most) <= 1 << 53
        facts = {
            "negative": least < 0,
            "over int64": most >= 1 << 63,
            "over uint64": most >= 1 << 64 or least < -1 << 63,
            "over float64": not is_small and any(abs(n) >> 1000 or n != float(n) for n in integers),
        }
        kinds |= {kind for kind, holds in facts.items() if holds}
    return values


def _meaning_of(cell: str) -> object:
    """A cell as a JSON file would have it. A word for null gives NaN."""
    if (word := cell.strip().lower()) in WORDS_FOR_NUMBERS:
        return WORDS_FOR_NUMBERS[word]
    if _INTEGER.fullmatch(word):
        return int(word)
    is_number = _FRACTION.fullmatch(word) and math.isfinite(float(word))
    return float(word) if is_number or word in ("inf", "-inf") else cell


def type_name(kinds: Collection[str]) -> str:
    """Such as `int64` or `list<string>`."""
    if "list" in kinds:
        return "string" if "single" in kinds else f"list<{type_name({*kinds} - {'list'})}>"
    found = {*kinds} - {"single", "word for null"}
    if not found:
        return "string" if "word for null" in kinds else "null"
    if found in ({"bool"}, {"float32"}):
        return found.pop()
    if found <= {"int", "negative", "over float64"}:
        return "int64"
    if found <= {"int", "over int64", "over float64"}:
        return "uint64"
    if found - _OF_INTEGERS in ({"float"}, {"float32"}, {"float", "float32"}):
        return "string" if "over float64" in found else "float64"
    return "string"


def arrow_type(name: str) -> Any:
    from mmbpe.corpus.formats.arrow_values import pa

    if name.startswith("list<"):
        return pa.list_(arrow_type(name[5:-1]))
    return pa.large_string() if name == "string" else pa.type_for_alias(name)


def array_of(values: Sequence[Any], name: str) -> Any:
    """Of the type `name`, with NaN as null. `pyarrow.array` would import pandas, if it is there."""
    from mmbpe.corpus.formats.arrow_values import pa

    if name == "null":
        return pa.nulls(len(values))
    if name != "string" and str in map(type, values):
        values = [_meaning_of(value) if type(value) is str else value for value in values]
    values = [value if value == value else None for value in values]
    is_valid = np.array([value is not None for value in values], bool)
    buffers: list[Any] = [None if is_valid.all() else np.packbits(is_valid, bitorder="little")]
    children = None
    if name == "string":
        texts = [*map(_text_of, values)]
        buffers += [np.cumsum([0, *map(len, texts)], dtype=np.int64), b"".join(texts)]
    elif name.startswith("list<"):
        buffers.append(np.cumsum([0, *(len(value or ()) for value in values)], dtype=np.int32))
        children = [array_of([item for value in values for item in value or ()], name[5:-1])]
    else:
        numbers = np.array([0 if value is None else value for value in values], name)
        buffers.append(np.packbits(numbers, bitorder="little") if name == "bool" else numbers)
    buffers = [each if each is None else pa.py_buffer(each) for each in buffers]
    return pa.Array.from_buffers(arrow_type(name), len(values), buffers, children=children)


def taken(array: Any, positions: Any) -> Any:
    """As `array.take`, with no import of pandas."""
    from mmbpe.corpus.formats.arrow_values import pa

    data = pa.py_buffer(np.ascontiguousarray(positions, np.int64))
    return array.take(pa.Array.from_buffers(pa.int64(), len(positions), [None, data]))


def _text_of(value: object) -> bytes:
    if value is None:
        return b""
    text = value if isinstance(value, str) else _dumps(value)
    try:
        return text.encode()
    except UnicodeError:
        return text.encode(errors=MARK_INVALID).decode(errors="replace").encode()


_dumps = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
