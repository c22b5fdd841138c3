"""How arrays cross into and out of a kernel.

In: `bytes`, or a contiguous numpy array of exactly the item type that the kernel names, which it
copies into a vec with one memcpy. Never a vec: one passed from interpreted code is never freed.
Out: a vec that the kernel will not touch again, which `runtime.arrays.view` wraps with no copy.
"""

import ctypes
import mmap
import sys
from typing import Any, Final, TypeAlias

import numpy as np
from librt.vecs import vec
from mypy_extensions import i32, i64, u64

Array: TypeAlias = Any

_HUGE_PAGE: Final = 2 << 20


def assert_within(index: i64, length: i64) -> None:
    """Indexing right after it needs no check, nor the branch that counts from the end."""
    assert u64(index) < u64(length)


def first_of(items: vec[i32], count: i64) -> vec[i32]:
    """As `items[:count]`, which copies an item at a time."""
    whole: Any = items
    return vec[i32](memoryview(whole)[:count])


def address_of(items: Array) -> i64:
    return i64(np.frombuffer(items, np.uint8).ctypes.data)


def prefer_huge_pages(items: Array, capacity_bytes: int) -> None:
    """For a table that is yet to be filled. It then takes fewer page faults and address misses."""
    if capacity_bytes >= 2 * _HUGE_PAGE:
        advise_huge_pages(int(address_of(items)), capacity_bytes)


def advise_huge_pages(address: int, size: int) -> None:
    if sys.platform == "linux":
        skipped = -address % mmap.PAGESIZE
        start, size = ctypes.c_void_p(address + skipped), size - skipped
        size -= size % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)


def with_room(items: vec[i32], size: i64) -> vec[i32]:
    """`items` if it has `size` cells, else a larger vec that starts with the same items."""
    if len(items) >= size:
        return items
    larger = vec[i32]([0] * max(size, len(items) + (len(items) >> 1)))
    for index in range(len(items)):
        larger[index] = items[index]
    return larger
