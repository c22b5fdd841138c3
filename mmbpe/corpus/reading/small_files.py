"""Knows a small text file that is one document as it stands, which most are.

For those, the layers of reading would take five times as long as opening the file.
"""

from functools import lru_cache

from mmbpe.corpus.listing.file_types import compression_of
from mmbpe.corpus.reading.recipe import Recipe
from mmbpe.kernels.plain_text import is_utf8
from mmbpe.runtime.sizes import KIB

SMALL_FILE_BYTES = 32 * KIB

_TELLING_STARTS = (b"{", "\ufeff".encode())


@lru_cache(maxsize=64)
def takes_text_as_it_is(recipe: Recipe) -> bool:
    harmless = {
        name: getattr(recipe, name) for name in ("is_guess", "is_optional", "separator", "on_error")
    }
    return recipe == Recipe("text", **harmless)


def is_one_document(data: bytes, recipe: Recipe) -> bool:
    """False wherever the text reader would have anything to decide."""
    return (
        bool(data)
        and b"\0" not in data
        and not data.startswith(_TELLING_STARTS)
        and not (recipe.separator and recipe.separator.encode() in data)
        and (data.isascii() or is_utf8(data))
        and not compression_of(data)
    )
