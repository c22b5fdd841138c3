"""The strings by which vocabulary files name tokens.

The byte unit writes each byte as one printable character, so ` the` is `Ġthe`. The Unicode unit
writes text as it is, and a byte on its own as `<0x41>`.
"""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mmbpe.pretokenize.rules import BYTE_NAMES as BYTE_NAMES
from mmbpe.runtime.arrays import Int64s
from mmbpe.runtime.pickling import PickledWithoutCaches

Unit: TypeAlias = Literal["byte", "unicode"]

# By byte.
FALLBACK_NAMES = tuple(f"<0x{byte:02X}>" for byte in range(256))

BYTE_NAMES_IN_GPT2_ORDER = tuple(sorted(BYTE_NAMES))

_TO_BYTES = {ord(name): byte for byte, name in enumerate(BYTE_NAMES)}

# The bytes 0xFF and 0xFE, which UTF-8 never holds, as `surrogateescape` reads them.
_END, _UNUSED = "\udcff", "\udcfe"


@dataclass(frozen=True, eq=False, repr=False)
class PackedNames(PickledWithoutCaches, Sequence[str | None]):
    """A vocabulary's names in one buffer. Encoding needs few of them, so it makes few strings."""

    text: NDArray[np.uint8]
    ends: Int64s

    @classmethod
    def of(cls, names: Sequence[str | None]) -> "PackedNames":
        if isinstance(names, PackedNames):
            return names
        data = bytearray()
        for name in names:
            data += b"\xfe" if name is None else name.encode()
            data.append(0xFF)
        text = np.frombuffer(data, np.uint8)
        return cls(text, np.flatnonzero(text == 0xFF))

    def __len__(self) -> int:
        return len(self.ends)

    def __iter__(self) -> Iterator[str | None]:
        return iter(self._strings)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice) or "_strings" in vars(self):
            return self._strings[index]
        end = self.ends.item(index)
        start = self.ends.item(index - 1) + 1 if index % len(self) else 0
        name = str(self.text.data[start:end], errors="surrogateescape")
        return None if name == _UNUSED else name

    @cached_property
    def _strings(self) -> tuple[str | None, ...]:
        names = str(self.text.data[:-1], errors="surrogateescape").split(_END)
        return tuple([None if name == _UNUSED else name for name in names])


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
