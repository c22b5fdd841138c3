"""Tests on the eight bytes of a u64 at once. A result marks a byte by setting its top bit."""

from typing import Final

from mypy_extensions import i64, u64

ONES: Final[u64] = 0x0101010101010101
TOPS: Final[u64] = 0x8080808080808080
_LANE_NUMBERS: Final[u64] = 0x0001020304050607


def lanes_below(word: u64, limit: u64) -> u64:
    """Marks the first byte below `limit`, at most 128. Marks after the first may be false."""
    return (word - ONES * limit) & ~word & TOPS


def first_lane(marks: u64) -> i64:
    """The place of the first marked byte, from 0 to 7."""
    lowest = marks & (~marks + 1)
    return i64(((lowest >> 7) * _LANE_NUMBERS) >> 56)
