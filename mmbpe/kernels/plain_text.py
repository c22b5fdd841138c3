"""Checks UTF-8, searches text, and cuts it at a separator."""

from typing import Final

from librt.strings import BytesWriter, read_u64_le
from librt.vecs import append, vec
from mypy_extensions import i32, i64, u64

from mmbpe.kernels.lanes import ONES, TOPS, first_lane

_INVALID: Final[u64] = 1
_LONG_DOCUMENT: Final = 1024
_NEAR: Final = 128


def is_utf8(data: bytes) -> bool:
    """Whether Python's strict decoder would take `data`."""
    body: i64 = max(len(data) - 1, 0) & ~7
    owed = _check_words(data, body, 0)
    return owed != _INVALID and _check_words(data[body:] + bytes(17), 16, owed) == 0


def _check_words(data: bytes, size: i64, owed: u64) -> u64:
    """Check `size` bytes, eight at a time, looking one byte further.

    `owed` marks which of the next bytes must continue a character. Gives the same for what follows.
    """
    faults: u64 = 0
    at: i64 = 0
    while at < size:
        word = read_u64_le(data, at)
        at += 8
        if word & TOPS | owed == 0:
            continue
        leads = word & word << 1 & TOPS
        leads_of_3 = leads & word << 2  # these two include the leads of longer characters
        leads_of_4 = leads_of_3 & word << 3
        faults |= (word & TOPS ^ leads) ^ (owed | leads << 8 | leads_of_3 << 16 | leads_of_4 << 24)
        owed = leads >> 56 | leads_of_3 >> 48 | leads_of_4 >> 40
        faults |= (leads ^ leads_of_3) & ~_at_least(word & ONES * 0x1F, 2)  # overlong
        if leads_of_3 != 0:
            following = read_u64_le(data, at - 7)
            nibbles = word & ONES * 0x0F
            top_bits = nibbles | following & ONES * 0x20  # 0 if overlong, 0x2D for a surrogate
            is_fine = _at_least(top_bits, 1) & _at_least(top_bits ^ ONES * 0x2D, 1)
            faults |= (leads_of_3 ^ leads_of_4) & ~is_fine
            if leads_of_4 != 0:
                plane = nibbles << 2 | following >> 4 & ONES * 3
                faults |= leads_of_4 & (~_at_least(plane, 1) | _at_least(plane, 17))
    return _INVALID if faults != 0 else owed


def _at_least(small_bytes: u64, least: u64) -> u64:
    """Sets the top bit of each byte that is at least `least`. All must be below 128."""
    return small_bytes + ONES * (128 - least)


def holds_at(data: bytes, at: i64, wanted: bytes) -> bool:
    size: i64 = len(wanted)
    if at + size > len(data):
        return False
    index: i64 = 0
    while index < size and i64(data[at + index]) == i64(wanted[index]):
        index += 1
    return index == size


def split_documents(
    rest: bytes, block: bytes, separator: bytes, drop_cr: bool
) -> tuple[bytes, vec[i32], bytes]:
    """The documents of `rest + block` that a separator ends: their text and bounds, and the rest.

    `rest` holds no whole separator. With `drop_cr`, a carriage return before one goes with it.
    """
    seam = rest[-len(separator) :] + block[: len(separator)]
    if len(rest) > 0 and separator in seam:  # else the two need not be copied together
        rest, block = b"", rest + block
    starts = vec[i32]()
    bounds = vec[i32]([0])
    start: i64 = 0
    size: i64 = len(rest)
    while (found := find(block, start, separator)) >= 0:
        has_cr = drop_cr and found > start and i64(block[found - 1]) == 13
        size += (found - 1 if has_cr else found) - start
        starts = append(starts, i32(start))
        bounds = append(bounds, i32(size))
        start = found + len(separator)
    if len(starts) == 0:
        return b"", bounds, rest + block
    return _gather(rest, block, starts, bounds), bounds, block[start:]


def _gather(rest: bytes, block: bytes, starts: vec[i32], bounds: vec[i32]) -> bytes:
    """Long documents are copied just once, through views. For short ones, views cost too much."""
    count: i64 = len(starts)
    starts[0] -= i32(len(rest))  # so that each document ends at its start plus its length
    if count * _LONG_DOCUMENT < len(block):
        whole, parts = memoryview(block), [memoryview(rest)]
        for k in range(count):
            parts.append(whole[max(starts[k], i32(0)) : starts[k] + bounds[k + 1] - bounds[k]])
        return b"".join(parts)
    text = BytesWriter()
    text.write(rest)
    for k in range(count):
        text.write(block[max(starts[k], i32(0)) : starts[k] + bounds[k + 1] - bounds[k]])
    return text.getvalue()


def find(data: bytes, at: i64, wanted: bytes) -> i64:
    """As `bytes.find`, which is quick only for one byte.

    So that leaps to where the highest wanted byte is, which tends to be the rarest. In case it is
    common, some way is searched without it after each leap.
    """
    found = _find_near(data, at, wanted)
    if found < 0 and at + _NEAR < len(data):
        offset: i64 = 0
        for index in range(i64(len(wanted))):
            offset = index if i64(wanted[index]) > i64(wanted[offset]) else offset
        while found < 0 and (leap := i64(data.find(wanted[offset], at + _NEAR + offset))) >= 0:
            at = leap - offset
            found = _find_near(data, at, wanted)
    return found


def _find_near(data: bytes, at: i64, wanted: bytes) -> i64:
    """Tries `_NEAR` places, eight at once, by the first and the last byte."""
    reach: i64 = len(wanted) - 1
    end = min(at + _NEAR, i64(len(data)) - reach)
    firsts = ONES * u64(i64(wanted[0]))
    lasts = ONES * u64(i64(wanted[reach]))
    while at + 8 <= end:
        misses = (read_u64_le(data, at) ^ firsts) | (read_u64_le(data, at + reach) ^ lasts)
        marks = (misses - ONES) & ~misses & TOPS
        if marks == 0:
            at += 8
            continue
        at += first_lane(marks)
        if holds_at(data, at, wanted):
            return at
        at += 1
    while at < end and not holds_at(data, at, wanted):
        at += 1
    return at if at < end else -1
