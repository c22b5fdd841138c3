"""What mmbpe does only to an interpreter of its own, the command's or a worker's."""

import gc
import sys
from contextlib import suppress

_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # options of glibc's `mallopt`

_is_own = False


def take_over() -> None:
    global _is_own
    _is_own = True
    # Imports and vocabularies make many objects and few cycles, so collecting finds little.
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)


def exempt_from_collection() -> None:
    """What the imports made stays, so no collection need visit it, not even the one at exit."""
    if _is_own:
        gc.freeze()


def is_own() -> bool:
    return _is_own


def keep_freed_buffers(largest: int = 4 << 20) -> None:
    """Let glibc reuse a batch's buffers for the next, where it would fault their pages in anew."""
    if sys.platform == "linux":
        import ctypes

        with suppress(AttributeError, OSError):  # another C library
            for option in ((_TRIM_THRESHOLD, 2 * largest), (_MMAP_THRESHOLD, largest)):
                ctypes.CDLL(None).mallopt(*option)


def release_freed_memory() -> bool:
    """Hand the system what glibc kept of the freed memory. Returns False without glibc."""
    if sys.platform == "linux":
        import ctypes

        with suppress(AttributeError, OSError):
            ctypes.CDLL(None).malloc_trim(0)
            return True
    return False
