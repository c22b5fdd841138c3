"""Marks spaces as `▁`, and splits text at whitespace.

Spaces come too irregularly for a branch, so each byte writes the mark, which the next overwrites.
"""

from typing import Any, Final

from librt.vecs import vec
from mypy_extensions import i32, i64, u8

from mmbpe.kernels.alphabet import character_width, code_point
from mmbpe.kernels.buffers import Array, assert_within, first_of

_MARK: Final = 0x2581
_MARK_0: Final = 0xE2
_MARK_1: Final = 0x96
_MARK_2: Final = 0x81
_LOOK_CLOSER: Final = 2


def mark_spaces(data: bytes, bounds_array: Array) -> tuple[bytes, vec[i32]]:
    """The text with `▁` for each space, and its new bounds (int32)."""
    bounds = vec[i32](bounds_array)
    spaces: i64 = 0
    for at in range(len(data)):
        spaces += i64(data[at] == 32)
    out = vec[u8]([0] * (len(data) + 2 * spaces + 2))
    size: i64 = 0
    start: i64 = 0
    for index in range(1, len(bounds)):
        end = i64(bounds[index])
        for at in range(start, end):
            assert_within(at, len(data))
            byte = i64(data[at])
            is_space = i64(byte == 32)
            _write_mark(out, size, byte + is_space * (_MARK_0 - 32))
            size += 1 + 2 * is_space
        start, bounds[index] = end, i32(size)
    whole: Any = out
    return bytes(memoryview(whole)[:size]), bounds


def split_at_whitespace(
    data: bytes, bounds_array: Array, is_space: bytes, marks: bool
) -> tuple[bytes, vec[i32], vec[i32]]:
    """The words of the pieces, their bounds, and the index among those of each given bound.

    `is_space` goes by code point. With `marks`, Metaspace's work is done in the same pass: every
    word begins with one `▁`, and every `▁` begins a word.
    """
    bounds = vec[i32](bounds_array)
    places = vec[i32]([0] * len(bounds))
    kinds = vec[u8]([0] * 256)  # by byte, 1 for whitespace
    for byte in range(i64(128)):
        kinds[byte] = u8(is_space[byte])
    for byte in (0xC2, 0xE1, 0xE2, 0xE3):  # the others, and the mark, begin so
        kinds[byte] = _LOOK_CLOSER
    assert len(kinds) == 256
    mark_size = 3 * i64(marks)
    most_words: i64 = len(data) // 2 + len(bounds)
    out = vec[u8]([0] * (len(data) + most_words * mark_size + 4))
    words = vec[i32]([0] * (most_words + 1))
    size: i64 = 0
    count: i64 = 0
    for piece in range(1, len(bounds)):
        at, end, after_space = i64(bounds[piece - 1]), i64(bounds[piece]), i64(1)
        while at < end:
            assert_within(at, len(data))
            byte = i64(data[at])
            kind = i64(kinds[byte & 0xFF])
            if kind == _LOOK_CLOSER:
                width = character_width(byte)
                code = code_point(data, at, width)
                if is_space[code] != 0:
                    at, after_space = at + width, 1
                    continue
                if code == _MARK and marks:
                    words[count] = i32(size)
                    count, after_space = count + 1, 0
                kind = 0
            begins = after_space & ~kind
            assert_within(count, len(words))
            words[count] = i32(size)
            _write_mark(out, size, _MARK_0)
            size += begins * mark_size
            assert_within(size, len(out))
            out[size] = u8(byte & 0xFF)
            at, size, count, after_space = at + 1, size + 1 - kind, count + begins, kind
        places[piece] = i32(count)
    words[count] = i32(size)
    whole: Any = out
    return bytes(memoryview(whole)[:size]), first_of(words, count + 1), places


def _write_mark(out: vec[u8], size: i64, first: i64) -> None:
    assert_within(size, len(out))
    assert_within(size + 1, len(out))
    assert_within(size + 2, len(out))
    out[size], out[size + 1], out[size + 2] = u8(first & 0xFF), _MARK_1, _MARK_2
