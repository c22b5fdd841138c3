"""A word as two integers, and its hash.

A word of up to 15 bytes is its own key, with its length in the top byte. A longer word's key is a
digest of its bytes, then `LONG` with its length.
"""

from typing import Final

from librt.strings import read_u64_le
from mypy_extensions import i64, u64

PADDING: Final = b"\0" * 16  # must follow the words, since they are read 16 bytes at a time
LONGEST_INLINE: Final = 15
LONG: Final = 16 << 56
MIX_ONE: Final = 0x9E3779B97F4A7C15
MIX_TWO: Final = 0xD6E8FEB86659FD93


def with_padding(data: bytes, start: i64, end: i64) -> tuple[bytes, i64, i64]:
    """One text of many, with its start and end. Only one near the end of `data` is copied."""
    if end + len(PADDING) <= len(data):
        return data, start, end
    return data[start:end] + PADDING, 0, end - start


def word_hash(data: bytes, start: i64, end: i64) -> u64:
    """The hash that orders a store's words. It is part of the store's format."""
    low, high = key_of(data, start, end)
    return hash_of_key(low, high)


def key_of(data: bytes, start: i64, end: i64) -> tuple[u64, u64]:
    length = end - start
    if length <= LONGEST_INLINE:
        high = eight_bytes(data, start + 8, end) | u64(length) << 56
        return eight_bytes(data, start, end), high
    digest = u64(length)
    while start < end:
        digest = (digest ^ eight_bytes(data, start, end)) * MIX_ONE
        digest ^= digest >> 32
        start += 8
    return digest, LONG | u64(length)


def hash_of_key(low: u64, high: u64) -> u64:
    mixed = (low ^ low >> 32) * MIX_ONE ^ min(high, u64(LONG))
    mixed = (mixed ^ mixed >> 32) * MIX_TWO
    return (mixed ^ mixed >> 32) * MIX_ONE


def eight_bytes(data: bytes, start: i64, end: i64) -> u64:
    return read_u64_le(data, start) & low_bytes(end - start)


def low_bytes(count: i64) -> u64:
    half = u64(min(max(count, i64(0)), i64(8)) << 2)
    return (u64(1) << half << half) - 1  # in two steps, since a shift by 64 is undefined
