"""The strings by which vocabulary files name tokens.

The byte unit writes each byte as one printable character, so ` the` is `Ġthe`. The Unicode unit
writes text as it is, and a byte on its own as `<0x41>`.
"""

import codecs
from typing import Literal, TypeAlias

from mmbpe.pretokenize.rules import BYTE_NAMES as BYTE_NAMES

Unit: TypeAlias = Literal["byte", "unicode"]

# By byte.
FALLBACK_NAMES = tuple(f"<0x{byte:02X}>" for byte in range(256))

BYTE_NAMES_IN_GPT2_ORDER = tuple(sorted(BYTE_NAMES))

_TO_BYTES = {ord(name): byte for byte, name in enumerate(BYTE_NAMES)}


def name_of(spelling: bytes, unit: Unit) -> str | None:
    """`name_of(b" a", "byte")` gives `Ġa`. Part of a character has no name in the Unicode unit."""
    if unit == "byte":
        return codecs.charmap_decode(spelling, "strict", BYTE_NAMES)[0]
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return None


def spelling_of(name: str, unit: Unit) -> bytes | None:
    """The reverse of `name_of`."""
    if unit == "unicode":
        return name.encode()
    try:
        return codecs.charmap_encode(name, "strict", _TO_BYTES)[0]
    except UnicodeEncodeError:
        return None
