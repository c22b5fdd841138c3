"""Knows a small text file that is one document as it stands, which most are.

For those, the layers of reading would take five times as long as opening the file.
"""

from functools import lru_cache

from mmbpe.corpus.listing.file_types import type_of
from mmbpe.corpus.reading.first_bytes import RECORD_START
from mmbpe.corpus.reading.recipe import Recipe
from mmbpe.kernels.plain_text import is_utf8
from mmbpe.runtime.sizes import KIB

SMALL_FILE_BYTES = 32 * KIB

_HARMLESS = ("is_guess", "is_optional", "is_forced", "separator", "on_error")
_BOM = "\ufeff".encode()
_TELLING_BYTES = frozenset(b"{[ \t\n\r\f\v" + _BOM[:1])  # quicker to ask than the pattern


@lru_cache(maxsize=64)
def takes_text_as_it_is(recipe: Recipe) -> bool:
    return recipe == Recipe("text", **{name: getattr(recipe, name) for name in _HARMLESS})


def is_one_document(data: bytes, recipe: Recipe) -> bool:
    """False wherever the text reader would have anything to decide."""
    return (
        bool(data)
        and b"\0" not in data
        and not (data[0] in _TELLING_BYTES and (data.startswith(_BOM) or RECORD_START.match(data)))
        and not (recipe.separator and recipe.separator.encode() in data)
        and (data.isascii() or is_utf8(data))
        and not type_of(data)
    )
