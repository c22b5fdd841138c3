"""Spells a word with whole characters in place of their bytes, where that changes no id.

A character of two or three bytes that merges to one token by itself does so in any word, unless a
merge joins one of its parts to a neighbour before that part is used up. And if every merge of the
token comes after those that make it, the token may as well be there from the start. That spares
most of the merges in Cyrillic, Arabic or Chinese.
"""

from typing import Final, final

from librt.strings import read_u32_le
from librt.vecs import append, vec
from mypy_extensions import i32, i64, u16, u64

from mmbpe.kernels.alphabet import Alphabet, character_width
from mmbpe.kernels.buffers import assert_within
from mmbpe.kernels.merge_list import MergeList
from mmbpe.kernels.pairs import BREAK, NO_RANK
from mmbpe.kernels.token_ends import UNREACHED, first_byte, last_byte, length_of
from mmbpe.kernels.word_keys import MIX_ONE

_JOIN_BITS: Final = 14
_NO_NEIGHBOUR: Final = 256
# A row of `rows` has a character's token, or BREAK. Then come its first byte, the pair of bytes
# that merges first, and its last byte, each as an id and the rank by which it is used up. The last
# cell says whether that pair begins the character.
_ROW: Final = 8
_UNSEEN: Final = 0
_NOT_WHOLE: Final = 1


@final
class WholeCharacters:
    def __init__(
        self, alphabet: Alphabet, merges: MergeList, triples: vec[i32], ends: vec[i32]
    ) -> None:
        """`ends` is from `token_ends`. Every byte must have a token, and no character one."""
        self.byte_ids, self.merges = alphabet.byte_ids, merges
        self.row_numbers = vec[u16]([_UNSEEN] * (1 << 16))  # by code point
        self.rows = vec[i32]([BREAK] * (2 * _ROW))
        self.first_uses = vec[i32]([NO_RANK] * len(ends))  # by id, the first merge that takes it
        # By a hash of a character's part and the byte beside the character: the first merge that
        # may join them. A collision only makes it too early, which is safe.
        self.first_joins = vec[i32]([NO_RANK] * (1 << _JOIN_BITS))
        for rank in range(len(triples) // 3 - 1, -1, -1):
            left, right = i64(triples[3 * rank]), i64(triples[3 * rank + 1])
            self.first_uses[left] = self.first_uses[right] = i32(rank)
            if ends[left] != UNREACHED and ends[right] != UNREACHED:
                if length_of(ends[right]) < character_width(first_byte(ends[right])):
                    self.first_joins[_join(right, last_byte(ends[left]))] = i32(rank)
                if first_byte(ends[left]) >> 6 == 2 and length_of(ends[left]) < 3:
                    self.first_joins[_join(left, first_byte(ends[right]))] = i32(rank)

    def spell(self, data: bytes, start: i64, end: i64, symbols: vec[i32]) -> i64:
        """Write the ids that merging starts from, and count them. `data` must be padded."""
        byte_ids, joins = self.byte_ids, self.first_joins
        assert len(byte_ids) == 256
        assert len(joins) == 1 << _JOIN_BITS
        size: i64 = 0
        before: i64 = _NO_NEIGHBOUR
        while start < end:
            four = i64(read_u32_le(data, start))
            symbol = byte_ids[four & 0xFF]
            width: i64 = 1
            if four & 0xC0 == 0xC0 and start + (whole := character_width(four & 0xFF)) <= end:
                row, rows = self._row_of(four, whole), self.rows
                after = four >> 8 * whole & 0xFF if start + whole < end else i64(_NO_NEIGHBOUR)
                beside = before if rows[row + 7] else after
                if (
                    rows[row] != BREAK
                    and joins[_join(i64(rows[row + 1]), before)] > rows[row + 2]
                    and joins[_join(i64(rows[row + 3]), beside)] > rows[row + 4]
                    and joins[_join(i64(rows[row + 5]), after)] > rows[row + 6]
                ):
                    symbol, width = rows[row], whole
            assert_within(size, len(symbols))
            symbols[size] = symbol
            size += 1
            start += width
            before = four >> 8 * (width - 1) & 0xFF
        return size

    def _row_of(self, four: i64, width: i64) -> i64:
        """Where the row is of the character that these bytes begin with."""
        if width == 2 and four & 0xC000 == 0x8000:
            code = (four & 31) << 6 | four >> 8 & 63
        elif width == 3 and four & 0xC0C000 == 0x808000 and four & 0x200F != 0:
            code = (four & 15) << 12 | four >> 2 & 63 << 6 | four >> 16 & 63
        else:
            return _NOT_WHOLE * _ROW
        if self.row_numbers[code] == _UNSEEN:
            self.row_numbers[code] = u16(self._add_row(four, width))
        return i64(self.row_numbers[code]) * _ROW

    def _add_row(self, four: i64, width: i64) -> i64:
        ranks, merged_ids = self.merges.ranks, self.merges.merged_ids
        first = i64(self.byte_ids[four & 0xFF])
        second = i64(self.byte_ids[four >> 8 & 0xFF])
        last = i64(self.byte_ids[four >> 8 * (width - 1) & 0xFF])
        early = ranks.rank(first, second)
        begins_with_pair = width == 2 or early <= ranks.rank(second, last)
        if not begins_with_pair:
            early = ranks.rank(second, last)
        if early == NO_RANK:
            return _NOT_WHOLE
        pair = token = i64(merged_ids[early])
        late = early
        if width == 3:
            late = ranks.rank(pair, last) if begins_with_pair else ranks.rank(first, pair)
            if late == NO_RANK:
                return _NOT_WHOLE
            token, late = i64(merged_ids[late]), max(early, late)
        if i64(self.first_uses[token]) <= late:
            return _NOT_WHOLE
        first_rank, last_rank = (early, late) if begins_with_pair else (late, early)
        pair_rank = late if width == 3 else i64(-1)
        for cell in [token, first, first_rank, pair, pair_rank, last, last_rank]:
            self.rows = append(self.rows, i32(cell))
        self.rows = append(self.rows, i32(begins_with_pair))
        return len(self.rows) // _ROW - 1


def _join(part: i64, neighbour: i64) -> i64:
    return i64(u64(part << 9 | neighbour) * MIX_ONE >> 64 - _JOIN_BITS)
