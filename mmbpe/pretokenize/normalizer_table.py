"""The Unicode data behind Hugging Face's normalizers and other steps that take no regex.

Each rests on another Unicode version, so `tools/freeze-normalizer-table` probes them one by one.
"""

import json
from functools import cache
from pathlib import Path
from typing import Literal, TypeAlias

from mmbpe.runtime.integrity import Json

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


@cache
def _table() -> Json:
    table: Json = json.loads(Path(__file__).with_name("normalizer-table.json").read_bytes())
    return table


def class_ranges(name: ClassName) -> list[tuple[int, int]]:
    """The first and last code point of each run of the class, ascending."""
    flat = _table()["classes"][name]
    return list(zip(flat[::2], flat[1::2], strict=True))


def lowercase_forms() -> dict[str, str]:
    forms: dict[str, str] = _table()["lowercase"]
    return forms
