"""Finds any of many short texts in the text that ids stand for, wherever its tokens begin.

A set of bits holds the hash of each phrase's first 12, 20, 28... bytes, and a phrase is listed
under the longest of those. The 12 bytes at its next three offsets have bits too, so only every
fourth place of a text needs a look.
"""

from typing import Any, Final, final

from librt.strings import read_u32_le, read_u64_le
from librt.vecs import vec
from mypy_extensions import i32, i64, u8, u32, u64

from mmbpe.kernels.buffers import Array, assert_within
from mmbpe.kernels.word_keys import MIX_ONE, MIX_TWO, eight_bytes

SHORTEST: Final = 15
LONGEST: Final = 1024

_WINDOW: Final = 12
_STRIDE: Final = 4
_BITS_OF_A_HASH: Final = 32
_BYTES_AT_ONCE: Final = 1 << 15
_WORDS: Final = (1 << 13) + 2
_IN_WORDS: Final = (1 << 13) - 1


@final
class TokenWriter:
    """Writes the text of tokens, 16 bytes at a time and with no branch but for a longer token."""

    def __init__(self, spellings: bytes, bounds: Array) -> None:
        """The tokens' texts, with u32 `bounds`. 16 more bytes follow the last."""
        self.spellings, self.bounds = spellings, vec[u32](bounds)
        self.rows = vec[u64]([0] * (2 * len(bounds)))  # 15 bytes, and the length up to 16
        for id_ in range(len(self.bounds) - 1):
            start, end = i64(self.bounds[id_]), i64(self.bounds[id_ + 1])
            self.rows[2 * id_] = eight_bytes(spellings, start, end)
            rest = eight_bytes(spellings, start + 8, min(end, start + 15))
            self.rows[2 * id_ + 1] = rest | u64(min(end - start, i64(16))) << 56
        self.words = vec[u64]([0] * _WORDS)
        self.reached: i64 = 0

    def spell(self, tokens: vec[u32], at: i64, end: i64) -> bytes:
        """The text from `at` up to `reached`, which is `end` unless that is far."""
        rows, words = self.rows, self.words
        words[0] = 0
        size: i64 = 0
        while at < end and size < _BYTES_AT_ONCE:
            assert_within(at, len(tokens))
            row = 2 * i64(tokens[at])
            assert_within(row + 1, len(rows))
            high = rows[row + 1]
            _put(words, size, rows[row], high << 8 >> 8)
            size += i64(high >> 56) if high >> 60 == 0 else self._put_long(size, row >> 1)
            at += 1
        self.reached = at
        whole: Any = words
        return bytes(memoryview(whole).cast("B")[:size])

    def _put_long(self, size: i64, id_: i64) -> i64:
        start = i64(self.bounds[id_])
        end = min(i64(self.bounds[id_ + 1]), start + _BYTES_AT_ONCE // 2)
        for at in range(start, end, 8):
            _put(self.words, size + at - start, eight_bytes(self.spellings, at, end), 0)
        return end - start

    def before(self, tokens: vec[u32], at: i64, first: i64) -> i64:
        """Where a phrase that goes on at `at` may have begun, but after `first`."""
        size: i64 = 0
        while size < LONGEST and at > first + 1:
            at -= 1
            size += i64(self.bounds[i64(tokens[at]) + 1] - self.bounds[i64(tokens[at])])
        return at


@final
class Phrases:
    def __init__(self, text: bytes, bounds: Array, writer: TokenWriter) -> None:
        """`bounds` are u32."""
        self.text, self.bounds, self.writer = text, vec[u32](bounds), writer
        count = len(bounds) - 1
        bits = (_BITS_OF_A_HASH * (_STRIDE * count + len(text) // 8) | 1 << 16).bit_length() - 1
        self.shift = u64(64 - bits)
        self.bits = vec[u8](bytes(1 << bits - 3))
        self.heads = vec[i32]([-1] * (1 << count.bit_length()))
        self.following = vec[i32]([-1] * count)
        for phrase in range(i64(count) - 1, i64(-1), -1):
            self._add(phrase)

    def _add(self, phrase: i64) -> None:
        text, start, end = self.text, i64(self.bounds[phrase]), i64(self.bounds[phrase + 1])
        for offset in range(i64(_STRIDE)):
            self._set(_window(text, start + offset))
        key = _window(text, start)
        for at in range(start + _WINDOW, end - 7, 8):
            key = _longer(key, text, at)
            self._set(key)
        head = i64(key >> 32) & len(self.heads) - 1
        self.following[phrase], self.heads[head] = self.heads[head], i32(phrase)

    def _set(self, key: u64) -> None:
        self.bits[i64(key >> self.shift >> 3)] |= u8(u64(1) << (key >> self.shift & 7))

    def find(self, ids: Array, bounds: Array) -> vec[i32]:
        """For each document, the first phrase in it, or -1. `ids` are u32, and `bounds` i64."""
        tokens, ends = vec[u32](ids), vec[i64](bounds)
        found, writer = vec[i32]([-1] * (len(ends) - 1)), self.writer
        for document in range(len(found)):
            at, end = ends[document], ends[document + 1]
            while at < end and found[document] < 0:
                found[document] = i32(self._first_in(writer.spell(tokens, at, end)))
                at = end if writer.reached == end else writer.before(tokens, writer.reached, at)
        return found

    def _first_in(self, text: bytes) -> i64:
        bits, shift = self.bits, self.shift
        for at in range(i64(0), i64(len(text)) - _WINDOW + 1, _STRIDE):
            if _is_set(bits, _window(text, at) >> shift):
                for start in range(max(at - _STRIDE + 1, i64(0)), at + 1):
                    if (phrase := self._beginning_at(text, start)) >= 0:
                        return phrase
        return -1

    def _beginning_at(self, text: bytes, start: i64) -> i64:
        key, at = _window(text, start), start + _WINDOW
        while _is_set(self.bits, key >> self.shift):
            phrase = i64(self.heads[i64(key >> 32) & len(self.heads) - 1])
            while phrase >= 0:
                if self._is_at(phrase, text, start):
                    return phrase
                phrase = i64(self.following[phrase])
            if at + 8 > len(text):
                break
            key, at = _longer(key, text, at), at + 8
        return -1

    def _is_at(self, phrase: i64, text: bytes, start: i64) -> bool:
        own = i64(self.bounds[phrase])
        last = i64(self.bounds[phrase + 1]) - own - 8
        if start + last + 8 > len(text):
            return False
        for offset in range(last, i64(-8), -8):  # from the end, where phrases of one list differ
            at = max(offset, i64(0))
            if read_u64_le(text, start + at) != read_u64_le(self.text, own + at):
                return False
        return True


def _put(words: vec[u64], size: i64, low: u64, high: u64) -> None:
    """After `size` bytes. The rest of their last word must be zeros, or the first of these."""
    assert len(words) == _WORDS
    word, bits = size >> 3 & _IN_WORDS, u64(size & 7) << 3
    words[word] |= low << bits
    words[word + 1] = low >> 1 >> 63 - bits | high << bits
    words[word + 2] = high >> 1 >> 63 - bits


def _is_set(bits: vec[u8], bit: u64) -> bool:
    assert_within(i64(bit >> 3), len(bits))
    return u64(bits[i64(bit >> 3)]) >> (bit & 7) & 1 != 0


def _window(text: bytes, at: i64) -> u64:
    return read_u64_le(text, at) * MIX_ONE + u64(read_u32_le(text, at + 8)) * MIX_TWO


def _longer(key: u64, text: bytes, at: i64) -> u64:
    return (key ^ key >> 32 ^ read_u64_le(text, at)) * MIX_ONE
