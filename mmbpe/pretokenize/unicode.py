"""Sets of code points, and the frozen Unicode tables of the patterns and of the normalizers.

A set is its sorted edges: (97, 100, 120, 121) is a, b, c and x.
"""

import json
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal, TypeAlias

from mmbpe.runtime.integrity import Json

UNICODE_VERSION = "16.0"
CODE_POINTS = 0x110000

CharacterSet: TypeAlias = tuple[int, ...]

EVERYTHING: CharacterSet = (0, CODE_POINTS)

# Hugging Face's normalizers, and its steps that take no regex, each rest on another version of
# Unicode. So they have a table of their own, which `tools/freeze-normalizer-table` probes.
TABLE_VERSION = 1

# "normalized" is what NFC and its kin know of: the characters of Unicode 9.
# The last three are parts of a grapheme cluster.
ClassName: TypeAlias = Literal[
    "normalized",
    "accent",
    "whitespace",
    "digit",
    "punctuation",
    "word",
    "extend",
    "prepend",
    "control",
]


def ranges(characters: CharacterSet) -> Iterator[tuple[int, int]]:
    """Each run of the set as (first, last + 1)."""
    return zip(characters[::2], characters[1::2], strict=True)


def contains(characters: CharacterSet, code: int) -> bool:
    return bisect_right(characters, code) % 2 == 1


def set_of(text: Iterable[str]) -> CharacterSet:
    return union(*((code, code + 1) for code in map(ord, text)))


def union(*sets: CharacterSet) -> CharacterSet:
    edges: list[int] = []
    for low, high in sorted(run for characters in sets for run in ranges(characters)):
        if not edges or low > edges[-1]:
            edges += (low, high)
        elif high > edges[-1]:
            edges[-1] = high
    return tuple(edges)


def complement(characters: CharacterSet) -> CharacterSet:
    edges = characters[1:] if characters[:1] == (0,) else (0, *characters)
    return edges[:-1] if edges[-1] == CODE_POINTS else (*edges, CODE_POINTS)


def intersection(*sets: CharacterSet) -> CharacterSet:
    return complement(union(*map(complement, sets)))


@cache
def _table() -> Any:
    return json.loads(Path(__file__).with_name("unicode-16.json").read_bytes())


def canonical_name(name: str) -> str | None:
    r"""The table's key for \p{name}, or None: "Lu" gives "uppercaseletter"."""
    key = name.lower().translate({ord(ignored): None for ignored in " -_"})
    key = _table()["aliases"].get(key, key)
    return key if key in _table()["classes"] else None


@cache
def property_set(name: str) -> CharacterSet:
    """The characters of a property: "L", "Han", "White_Space", "word". KeyError if unknown."""
    lengths = _table()["classes"][canonical_name(name) or name]
    return tuple(accumulate(int(length, 16) for length in lengths.split()))


def scripts() -> list[str]:
    """The properties that are scripts, by their canonical names."""
    return str(_table()["scripts"]).split()


@cache
def _case_groups() -> dict[str, str]:
    return {character: group for group in _table()["cases"].split() for character in group}


def cases_of(character: str) -> str:
    """The characters that match this one when case is ignored: "k" gives K, k and Kelvin."""
    return _case_groups().get(character, character)


def in_any_case(characters: CharacterSet) -> CharacterSet:
    groups = [group for one, group in _case_groups().items() if contains(characters, ord(one))]
    return union(characters, set_of("".join(groups)))


def long_folds() -> dict[str, str]:
    """The characters that fold to several, such as "ß" to "ss"."""
    folds: dict[str, str] = _table()["long_folds"]
    return folds


@cache
def _normalizer_table() -> Json:
    table: Json = json.loads(Path(__file__).with_name("normalizer-table.json").read_bytes())
    return table


def class_ranges(name: ClassName) -> list[tuple[int, int]]:
    """The first and last code point of each run of the class, ascending."""
    flat = _normalizer_table()["classes"][name]
    return list(zip(flat[::2], flat[1::2], strict=True))


def lowercase_forms() -> dict[str, str]:
    forms: dict[str, str] = _normalizer_table()["lowercase"]
    return forms
