"""Checks UTF-8, and cuts text at a separator."""

from librt.strings import BytesWriter, read_u64_le, write_u64_le
from librt.vecs import append, vec
from mypy_extensions import i32, i64, u64

from mmbpe.kernels.lanes import ONES, TOPS, lanes_below


def is_utf8(data: bytes) -> bool:
    """Whether Python's strict decoder would take `data`."""
    size: i64 = len(data)
    at: i64 = 0
    while at < size:
        while at + 16 <= size and (read_u64_le(data, at) | read_u64_le(data, at + 8)) & TOPS == 0:
            at += 16
        stop = min(at + 16, size)
        while at < stop:
            lead = i64(data[at])
            if lead < 0x80:
                at += 1
                continue
            length: i64 = 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
            if lead < 0xC2 or lead > 0xF4 or at + length > size:
                return False
            second = i64(data[at + 1])
            if second & 0xC0 != 0x80:
                return False
            if length > 2:
                if i64(data[at + 2]) & 0xC0 != 0x80:
                    return False
                if length == 3:
                    point = (lead & 0x0F) << 12 | (second & 0x3F) << 6
                    if point < 0x800 or point & 0xF800 == 0xD800:
                        return False
                else:
                    point = (lead & 0x07) << 18 | (second & 0x3F) << 12
                    if point < 0x10000 or point > 0x10FFFF or i64(data[at + 3]) & 0xC0 != 0x80:
                        return False
            at += length
    return True


def holds_at(data: bytes, at: i64, wanted: bytes) -> bool:
    size: i64 = len(wanted)
    if at + size > len(data):
        return False
    index: i64 = 0
    while index < size and i64(data[at + index]) == i64(wanted[index]):
        index += 1
    return index == size


def split_documents(data: bytes, separator: bytes, drop_cr: bool) -> tuple[bytes, vec[i32], i64]:
    """The documents that a separator ends: their text, their bounds, and where the rest begins.

    With `drop_cr`, a carriage return just before a separator goes with it.
    """
    text = BytesWriter()
    bounds = vec[i32]([0])
    size: i64 = len(data)
    reach: i64 = len(separator) - 1
    firsts = ONES * u64(i64(separator[0]))
    lasts = ONES * u64(i64(separator[reach]))
    rest: i64 = 0
    at: i64 = 0
    while at < size:
        while at + reach + 8 <= size:
            word = read_u64_le(data, at)
            if lanes_below((word ^ firsts) | (read_u64_le(data, at + reach) ^ lasts), 1) != 0:
                break
            write_u64_le(text, word)
            at += 8
        stop = min(at + 8, size)
        while at < stop:
            if holds_at(data, at, separator):
                if drop_cr and at > rest and i64(data[at - 1]) == 13:
                    text.truncate(len(text) - 1)
                bounds = append(bounds, i32(len(text)))
                at += reach + 1
                rest = at
                break
            text.append(data[at])
            at += 1
    text.truncate(i64(bounds[len(bounds) - 1]))
    return text.getvalue(), bounds, rest
