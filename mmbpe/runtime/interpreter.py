"""What mmbpe does only to an interpreter of its own, the command's or a worker's."""

import gc
import sys
from contextlib import suppress
from functools import lru_cache

_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000  # more than a command's imports make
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


@lru_cache(maxsize=1)
def keep_freed_buffers(largest: int = 4 << 20, *, on_huge_pages: bool = False) -> None:
    """Let glibc reuse a batch's buffers for the next, where it would fault their pages in anew.

    With `on_huge_pages`, they and the smaller tables push few addresses out of the processor's TLB.
    """
    if sys.platform == "linux":
        import ctypes

        from mmbpe.kernels.buffers import advise_huge_pages

        with suppress(AttributeError, OSError):  # another C library
            libc = ctypes.CDLL(None)
            libc.mallopt(_TRIM_THRESHOLD, 2 * largest)
            libc.mallopt(_MMAP_THRESHOLD, largest)
            if on_huge_pages:
                # These are never touched. Once freed, they are where the heap grows next.
                libc.malloc.restype, size = ctypes.c_void_p, largest - largest // 16
                for address in [libc.malloc(size), libc.malloc(size)]:
                    advise_huge_pages(address or 0, size)
                    libc.free(ctypes.c_void_p(address))


def release_freed_memory() -> bool:
    """Hand the system what glibc kept of the freed memory. Returns False without glibc."""
    if sys.platform == "linux":
        import ctypes

        with suppress(AttributeError, OSError):
            ctypes.CDLL(None).malloc_trim(0)
            return True
    return False
