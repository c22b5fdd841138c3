"""The printable character by which ByteLevel names each byte, and splitting by those names."""

import codecs
from typing import TYPE_CHECKING

import numpy as np

from mmbpe.runtime.arrays import Int32s, bounds_of

if TYPE_CHECKING:
    from mmbpe.pretokenize.regex.pattern import Pattern

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = sorted(set(range(256)).difference(_PRINTABLE))

BYTE_NAMES = "".join(chr(256 + _OTHERS.index(b) if b in _OTHERS else b) for b in range(256))

_NAME_SIZES = bytes(len(name.encode()) for name in BYTE_NAMES)


def split_by_names(pattern: "Pattern", data: bytes, bounds: Int32s) -> tuple[Int32s, Int32s]:
    """As `pattern.split`, on the bytes' names. A word may end inside a character."""
    names = codecs.charmap_decode(data, "strict", BYTE_NAMES)[0].encode()
    starts = bounds_of(np.frombuffer(data.translate(_NAME_SIZES), np.uint8), np.int32)
    name_bounds, places = pattern.split(names, starts[bounds])
    bytes_before = np.empty(len(names) + 1, np.int32)
    bytes_before[starts] = np.arange(len(starts), dtype=np.int32)
    return bytes_before[name_bounds], places
