"""Cuts long words between two bytes that no merge joins.

That changes no id. A long word of Chinese, or a whole document under SentencePiece's rules, seldom
comes twice, but its parts do, so an encoder can remember them.

Some words are one token without merging. Such a word is not cut, nor is any word into such a part.
"""

from typing import Final, final

from librt.strings import read_u16_le
from librt.vecs import vec
from mypy_extensions import i32, i64, u8, u64

from mmbpe.kernels.alphabet import Alphabet
from mmbpe.kernels.buffers import assert_within, with_room
from mmbpe.kernels.token_ends import UNREACHED, first_byte, last_byte
from mmbpe.kernels.word_keys import MIX_ONE, PADDING, eight_bytes

_LONG_BEYOND_ASCII: Final = 16
_LONG: Final = 256  # shorter words of ASCII, such as indentation, do come again
_SIEVE_BITS: Final = 15


@final
class SubwordCutter:
    def __init__(
        self, alphabet: Alphabet, triples: vec[i32], ends: vec[i32], whole_words: dict[bytes, int]
    ) -> None:
        """`triples` are the merges, as for `MergeList`, and `ends` is from `token_ends`."""
        # By two bytes as a little-endian number: 1 if the text may be cut between them.
        self.can_cut = vec[u8]([1] * (1 << 16))
        self.bounds = vec[i32]()
        self.whole_words = whole_words
        self.sieve = vec[u8]([0] * (1 << _SIEVE_BITS))  # by a hash: 1 if it may be a whole word's
        for word in whole_words:
            self.sieve[_sifted(word + PADDING, 0, len(word))] = 1
        by_characters = len(alphabet.character_ids) > 0
        is_sure = len(ends) > 0
        for row in range(0, len(triples) if is_sure else i64(0), 3):
            left, right = ends[i64(triples[row])], ends[i64(triples[row + 1])]
            if left != UNREACHED and right != UNREACHED:
                self.can_cut[last_byte(left) | first_byte(right) << 8] = 0
        for byte in range(i64(256)):
            is_missing = alphabet.byte_ids[byte] < 0  # its neighbours meet when it is dropped
            is_sure = is_sure and not (is_missing and by_characters)
            for other in range(i64(256)):
                if is_missing:
                    self.can_cut[byte | other << 8] = 0
                if is_missing or (by_characters and byte >> 6 == 2):
                    self.can_cut[other | byte << 8] = 0
        if not is_sure:
            self.can_cut = vec[u8]([0] * (1 << 16))

    def cut(self, data: bytes, bounds: vec[i32], first: i64, last: i64) -> i64:
        """Put the bounds of the parts of these words in `self.bounds`, and count the parts."""
        start = i64(bounds[first])
        self.bounds = with_room(self.bounds, i64(bounds[last]) - start + 2)
        parts, can_cut = self.bounds, self.can_cut
        assert len(can_cut) == 1 << 16
        parts[0] = i32(start)
        has_whole_words = len(self.whole_words) > 0
        count: i64 = 0
        for word in range(first + 1, last + 1):
            assert_within(word, len(bounds))
            end = i64(bounds[word])
            length = end - start
            if length >= _LONG_BEYOND_ASCII and (length >= _LONG or i64(data[end - 1]) > 127):
                before = count
                for position in range(start + 1, end):
                    assert_within(count + 1, len(parts))
                    parts[count + 1] = i32(position)
                    count += i64(can_cut[i64(read_u16_le(data, position - 1))])
                if has_whole_words and self._meets_whole_word(data, before, count, end):
                    count = before
            count += 1
            assert_within(count, len(parts))
            parts[count] = i32(end)
            start = end
        return count

    def _meets_whole_word(self, data: bytes, first: i64, last: i64, end: i64) -> bool:
        """Whether the word that is cut at `bounds[first : last + 1]`, or a part of it, is one."""
        parts = self.bounds
        parts[last + 1] = i32(end)
        for part in range(first, last + 1):
            if self._is_whole_word(data, i64(parts[part]), i64(parts[part + 1])):
                return True
        return self._is_whole_word(data, i64(parts[first]), end)

    def _is_whole_word(self, data: bytes, start: i64, end: i64) -> bool:
        return self.sieve[_sifted(data, start, end)] != 0 and data[start:end] in self.whole_words


def _sifted(data: bytes, start: i64, end: i64) -> i64:
    return i64((eight_bytes(data, start, end) + u64(end - start)) * MIX_ONE >> 64 - _SIEVE_BITS)
