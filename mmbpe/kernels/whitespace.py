"""Splits text at whitespace, which is dropped."""

from typing import Any

from librt.vecs import vec
from mypy_extensions import i32, i64, u8

from mmbpe.kernels.alphabet import character_width, code_point
from mmbpe.kernels.buffers import Array, assert_within, first_of


def split_at_whitespace(
    data: bytes, bounds_array: Array, is_space: bytes, mark: bytes
) -> tuple[bytes, vec[i32], vec[i32]]:
    """The words of the pieces, their bounds, and the index among those of each given bound.

    `is_space` goes by code point. With a `mark` of one character, Metaspace's work is done in the
    same pass: every word begins with one mark, and every mark begins a word.
    """
    bounds = vec[i32](bounds_array)
    places = vec[i32]([0] * len(bounds))
    mark_size: i64 = len(mark)
    mark_code = code_point(mark, 0, mark_size) if mark_size > 0 else i64(-1)
    most_words: i64 = len(data) // (1 if mark_size == 1 else 2) + len(bounds)
    out = vec[u8]([0] * (len(data) + most_words * mark_size))
    words = vec[i32]([0] * (most_words + 1))
    goes_on = vec[u8]([0] * 256)  # by byte: 1 for the ASCII that only lengthens a word
    for byte in range(i64(128)):
        goes_on[byte] = u8(is_space[byte] == 0 and byte != mark_code)
    size: i64 = 0
    count: i64 = 0
    for piece in range(1, len(bounds)):
        at, end, in_word = i64(bounds[piece - 1]), i64(bounds[piece]), False
        while at < end:
            width = character_width(i64(data[at]))
            code = code_point(data, at, width)
            if is_space[code] != 0:
                at, in_word = at + width, False
                continue
            if code == mark_code or not in_word:
                words[count] = i32(size)
                count, in_word = count + 1, True
                if code != mark_code:
                    for index in range(mark_size):
                        out[size] = u8(mark[index])
                        size += 1
            stop = at + width
            while at < end and (at < stop or goes_on[i64(data[at])]):
                assert_within(size, len(out))
                out[size] = u8(data[at])
                at, size = at + 1, size + 1
        places[piece] = i32(count)
    words[count] = i32(size)
    whole: Any = out
    return bytes(memoryview(whole)[:size]), first_of(words, count + 1), places
