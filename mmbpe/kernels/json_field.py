"""Takes one top-level string from each line of JSON Lines, checking the line as `json` would.

Every function takes a position and returns the position after what it read, or `_ODD`. The data
ends with a line feed, at which every scan stops, so none checks for the end.
"""

from typing import Final

from librt.strings import BytesWriter, read_u64_le, write_u64_le
from librt.vecs import append, vec
from mypy_extensions import i32, i64, u8, u64

from mmbpe.kernels.lanes import ONES, first_lane, lanes_below
from mmbpe.kernels.plain_text import holds_at

_ODD: Final = -1
_DEEPEST: Final = 64
_NOT_UTF8: Final = 0xFF  # stands for a lone surrogate, to be counted with the other invalid bytes

LINE_FEED: Final = 10
SPACE: Final = 32
QUOTE: Final = 34
COMMA: Final = 44
COLON: Final = 58
OPEN_LIST: Final = 91
BACKSLASH: Final = 92
CLOSE_LIST: Final = 93
OPEN_OBJECT: Final = 123
CLOSE_OBJECT: Final = 125


def take_field(data: bytes, start: i64, key: bytes) -> tuple[bytes, vec[i32], i64, i64]:
    """Read the lines from `start` up to the first odd one: malformed, or with no string at `key`.

    Gives the strings end to end, their bounds, where reading stopped, and how many lines it read.
    """
    text = BytesWriter()
    bounds = vec[i32]([0])
    size: i64 = len(data)
    lines: i64 = 0
    while start < size:
        at = _skip_space(data, start)
        if i64(data[at]) != LINE_FEED:
            kept: i64 = len(text)
            at = _read_record(data, at, key, text)
            if at == _ODD or i64(data[at]) != LINE_FEED:
                text.truncate(kept)
                break
            bounds = append(bounds, i32(len(text)))
        start = at + 1
        lines += 1
    return text.getvalue(), bounds, start, lines


def without_field(data: bytes, at: i64, stop: i64, key: bytes) -> list[bytes]:
    """The records that `take_field` read from `at` up to `stop`, with the string at `key` emptied.

    What is left is short, so Python parses it quickly.
    """
    records = []
    while at < stop:
        at = _skip_space(data, at)
        if i64(data[at]) != LINE_FEED:
            head, start = b"", at
            while i64(data[at]) != CLOSE_OBJECT:
                name = _skip_space(data, at + 1) + 1
                at = next_special(data, name)
                value = _skip_space(data, _skip_space(data, at + 1) + 1)
                end = _skip_value(data, value, 0)
                if at - name == len(key) and holds_at(data, name, key):
                    head, start = data[start : value + 1], end - 1
                at = _skip_space(data, end)
            records.append(head + data[start : at + 1])
            at = _skip_space(data, at + 1)
        at += 1
    return records


def _read_record(data: bytes, at: i64, key: bytes, text: BytesWriter) -> i64:
    if i64(data[at]) != OPEN_OBJECT:
        return _ODD
    found = False
    while True:
        name = _skip_space(data, at + 1) + 1
        if i64(data[name - 1]) != QUOTE:
            return _ODD
        at = next_special(data, name)
        if i64(data[at]) != QUOTE:  # a name with an escape might spell the key
            return _ODD
        is_key = at - name == len(key) and holds_at(data, name, key)
        at = _skip_space(data, at + 1)
        if i64(data[at]) != COLON:
            return _ODD
        at = _skip_space(data, at + 1)
        if not is_key:
            at = _skip_value(data, at, 0)
        elif found or i64(data[at]) != QUOTE:
            return _ODD
        else:
            found = True
            at = _copy_string(data, at + 1, text)
        if at == _ODD:
            return _ODD
        at = _skip_space(data, at)
        if i64(data[at]) != COMMA:
            return _skip_space(data, at + 1) if found and i64(data[at]) == CLOSE_OBJECT else _ODD


def _skip_space(data: bytes, at: i64) -> i64:
    while True:
        byte = i64(data[at])
        if byte != SPACE and byte != 9 and byte != 13:
            return at
        at += 1


def _special_lanes(word: u64) -> u64:
    """Marks the first byte that a string cannot hold as it is."""
    quotes = lanes_below(word ^ (ONES * QUOTE), 1)
    return quotes | lanes_below(word ^ (ONES * BACKSLASH), 1) | lanes_below(word, SPACE)


def next_special(data: bytes, at: i64) -> i64:
    """The next quote, backslash or control character, else the end of the data."""
    size: i64 = len(data)
    while at + 8 <= size:
        marks = _special_lanes(read_u64_le(data, at))
        if marks != 0:
            return at + first_lane(marks)
        at += 8
    while at < size:
        byte = i64(data[at])
        if byte in (QUOTE, BACKSLASH) or byte < SPACE:
            break
        at += 1
    return at


def _copy_string(data: bytes, at: i64, text: BytesWriter) -> i64:
    last_word: i64 = len(data) - 8
    while True:
        while at <= last_word:
            word = read_u64_le(data, at)
            write_u64_le(text, word)
            marks = _special_lanes(word)
            if marks != 0:
                plain = first_lane(marks)
                text.truncate(i64(len(text)) - 8 + plain)
                at += plain
                break
            at += 8
        byte = i64(data[at])
        if byte == BACKSLASH:
            point = _escaped(data, at)
            if point == _ODD:
                return _ODD
            at += 6 if i64(data[at + 1]) == ord("u") else 2
            if point < 0x80:
                text.append(u8(point))
                continue
            if point & 0xFC00 == 0xD800 and i64(data[at]) == BACKSLASH:
                low = _escaped(data, at)
                if low & 0xFC00 == 0xDC00:
                    point = 0x10000 + ((point & 0x3FF) << 10 | low & 0x3FF)
                    at += 6
            _write_beyond_ascii(text, point)
        elif byte == QUOTE:
            return at + 1
        elif byte < SPACE:
            return _ODD
        else:
            text.append(u8(byte))
            at += 1


def _escaped(data: bytes, at: i64) -> i64:
    """The UTF-16 code unit that the escape at `at` stands for."""
    letter = i64(data[at + 1])
    if letter == ord("n"):
        return LINE_FEED
    if letter in (QUOTE, BACKSLASH) or letter == ord("/"):
        return letter
    if letter == ord("t"):
        return 9
    if letter == ord("r"):
        return 13
    if letter != ord("u"):
        return 8 if letter == ord("b") else 12 if letter == ord("f") else _ODD
    unit: i64 = 0
    for index in range(at + 2, at + 6):
        digit = i64(data[index])
        if ord("0") <= digit <= ord("9"):
            unit = unit << 4 | digit & 15
        elif ord("a") <= digit | 32 <= ord("f"):
            unit = unit << 4 | (digit & 15) + 9
        else:
            return _ODD
    return unit


def _write_beyond_ascii(text: BytesWriter, point: i64) -> None:
    if point < 0x800:
        text.append(u8(0xC0 | point >> 6))
    elif 0xD800 <= point < 0xE000:
        text.append(u8(_NOT_UTF8))
        return
    else:
        if point < 0x10000:
            text.append(u8(0xE0 | point >> 12))
        else:
            text.append(u8(0xF0 | point >> 18))
            text.append(u8(0x80 | point >> 12 & 0x3F))
        text.append(u8(0x80 | point >> 6 & 0x3F))
    text.append(u8(0x80 | point & 0x3F))


def _skip_string(data: bytes, at: i64) -> i64:
    if i64(data[at]) != QUOTE:
        return _ODD
    at += 1
    while True:
        at = next_special(data, at)
        if i64(data[at]) == QUOTE:
            return at + 1
        if i64(data[at]) != BACKSLASH or _escaped(data, at) == _ODD:
            return _ODD
        at += 2


def _skip_value(data: bytes, at: i64, depth: i64) -> i64:
    first = i64(data[at])
    if first == QUOTE:
        return _skip_string(data, at)
    if first != OPEN_LIST and first != OPEN_OBJECT:
        return _skip_scalar(data, at)
    if depth == _DEEPEST:
        return _ODD
    closing = first + 2
    at = _skip_space(data, at + 1)
    if i64(data[at]) == closing:
        return at + 1
    while True:
        if first == OPEN_OBJECT:
            at = _skip_string(data, at)
            if at == _ODD:
                return _ODD
            at = _skip_space(data, at)
            if i64(data[at]) != COLON:
                return _ODD
            at = _skip_space(data, at + 1)
        at = _skip_value(data, at, depth + 1)
        if at == _ODD:
            return _ODD
        at = _skip_space(data, at)
        if i64(data[at]) != COMMA:
            return at + 1 if i64(data[at]) == closing else _ODD
        at = _skip_space(data, at + 1)


def _skip_scalar(data: bytes, at: i64) -> i64:
    if i64(data[at]) > ord("9"):
        if holds_at(data, at, b"null") or holds_at(data, at, b"true"):
            return at + 4
        if holds_at(data, at, b"false"):
            return at + 5
        if holds_at(data, at, b"NaN"):
            return at + 3
    if i64(data[at]) == ord("-"):
        at += 1
    if i64(data[at]) == ord("I"):
        return at + 8 if holds_at(data, at, b"Infinity") else _ODD
    at = at + 1 if i64(data[at]) == ord("0") else _skip_digits(data, at)
    if at != _ODD and i64(data[at]) == ord("."):
        at = _skip_digits(data, at + 1)
    if at != _ODD and i64(data[at]) | 32 == ord("e"):
        sign = i64(data[at + 1])
        at = _skip_digits(data, at + 2 if sign == ord("+") or sign == ord("-") else at + 1)
    return at


def _skip_digits(data: bytes, start: i64) -> i64:
    at = start
    while ord("0") <= i64(data[at]) <= ord("9"):
        at += 1
    return at if at > start else _ODD
