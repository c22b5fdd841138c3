"""Works out the ids of words, and remembers them within a fixed amount of memory.

A word's first value is its count of ids, above the first three ids. Its second value holds the
next ids, as eight bytes of `IdOutput`. In place of the count may stand `_LISTED` or `_UNKEPT`.
"""

from typing import Final, final

from librt.vecs import append, vec
from mypy_extensions import i32, i64, u16, u64

from mmbpe.kernels.alphabet import Alphabet
from mmbpe.kernels.best_path import BestPath
from mmbpe.kernels.buffers import with_room
from mmbpe.kernels.id_output import STAGED_UNITS, UNITS_AT_ONCE, IdOutput, stage
from mmbpe.kernels.merge_list import MergeList
from mmbpe.kernels.short_words import MOST_SYMBOLS, MOST_WORDS, ShortWords
from mmbpe.kernels.whole_characters import WholeCharacters
from mmbpe.kernels.word_slots import BLOCK, IN_BLOCK, VALUE, WordSlots

_IDS_IN_A_VALUE: Final = 3
_WIDE_BITS: Final = 20  # a word with a higher id is listed
_WIDE_MASK: Final = (1 << _WIDE_BITS) - 1
_COUNT_SHIFT: Final = _IDS_IN_A_VALUE * _WIDE_BITS
_LISTED: Final = 8  # below it stands `where its units are in listed << 16 | how many`
_UNKEPT: Final = 9  # it is merged each time that it comes
_LONGEST_KEPT: Final = 512  # bytes
_TOKEN_CELLS: Final = _LONGEST_KEPT + UNITS_AT_ONCE

HIGHEST_WHOLE_VALUE: Final = (_IDS_IN_A_VALUE + 1 << _COUNT_SHIFT) - 1  # that needs no second


@final
class WordIds:
    def __init__(
        self,
        alphabet: Alphabet,
        merges: MergeList,
        whole_words: dict[bytes, int],
        memory: i64,
        best_path: BestPath | None,
        out: IdOutput,
    ) -> None:
        self.out = out
        self.best_path = best_path
        self.alphabet = alphabet
        self.merges = merges
        self.whole_words = whole_words
        self.characters: WholeCharacters | None = None
        self.table = WordSlots(memory - memory // 8)
        self.most_listed = memory // 8 // 16  # it doubles as it grows
        self.listed = vec[u64]([0])
        self.dropped: i64 = 0  # bytes so far that no id stands for
        self.short_words = ShortWords(self.merges)
        self.waiting = vec[i32]([0] * MOST_WORDS)  # the slot of each word in `short_words`
        self.waiting_count: i64 = 0
        self.symbols = vec[i32]()  # scratch: one word before merging
        self.tokens = vec[i32]([0] * _TOKEN_CELLS)  # scratch: and after
        self.unkept = vec[i32]()  # scratch: the same for a word that is not kept

    def locate(
        self, data: bytes, bounds: vec[i32], first: i64, chosen: vec[i32], count: i64
    ) -> None:
        """As `table.locate`, and every word has its values afterwards."""
        table = self.table
        size = i64(bounds[first + i64(chosen[count - 1]) + 1] - bounds[first])
        if len(self.listed) > self.most_listed or not table.make_room(count, size):
            table.clear()
            table.make_room(count, size)
            self.listed = vec[u64]([0])
        table.locate(data, bounds, first, chosen, count)
        for index in range(table.added_count):
            added = i64(table.added[index])
            word = first + i64(chosen[added])
            self._learn(i64(table.found[added]), data, i64(bounds[word]), i64(bounds[word + 1]))
        self._merge_waiting()

    def write_kept(self, value: u64, slot: i64) -> None:
        """Write the ids of a word with this first value. Only one of many ids needs its `slot`."""
        out = self.out
        staged, size, count = out.staged, out.size, count_in(value)
        assert len(staged) == STAGED_UNITS
        if count == _LISTED:
            listed, where = self.listed, listed_at(value)
            out.size += i64(value & 0xFFFF)
            while size < out.size:
                stage(staged, size, listed[where])
                size += UNITS_AT_ONCE
                where += 1
            return
        _stage_value(staged, size, value, out.is_narrow)
        if count > _IDS_IN_A_VALUE:
            size += i64(_IDS_IN_A_VALUE) << out.unit_bits
            stage(staged, size, self.table.slots[slot + VALUE + 1])
        out.size += count << out.unit_bits

    def write_anew(self, data: bytes, start: i64, end: i64) -> None:
        ids = self.unkept = with_room(self.unkept, end - start)
        count: i64 = 1
        if (whole := self._whole(data, start, end)) >= 0:
            ids[0] = i32(whole)
        elif (best_path := self.best_path) is not None:
            self.alphabet.dropped = 0
            count = best_path.segment_in_text(data, start, end, ids, 0)
            self.dropped += self.alphabet.dropped
        else:
            spelled = self._spell(data, start, end)
            self.dropped += self.alphabet.dropped
            count = self.merges.merge_word(self.symbols, 0, spelled, ids, 0)
        for index in range(count):
            self.out.write(ids[index])

    def _learn(self, slot: i64, data: bytes, start: i64, end: i64) -> None:
        """Give a new word its values, or let it wait for them."""
        self.table.slots[slot + VALUE] = _UNKEPT << _COUNT_SHIFT
        if end - start > _LONGEST_KEPT:
            return
        if (whole := self._whole(data, start, end)) >= 0:
            self.tokens[0] = i32(whole)
            self._keep_tokens(slot, 1)
            return
        if (best_path := self.best_path) is not None:
            self.alphabet.dropped = 0
            count = best_path.segment(data, start, end, self.tokens, 0)
            if self.alphabet.dropped == 0 and best_path.is_sure:
                self._keep_tokens(slot, count)
            return
        spelled = self._spell(data, start, end)
        if self.alphabet.dropped > 0:  # it is not kept, so that every loss is counted
            return
        if spelled > MOST_SYMBOLS:
            count = self.merges.merge_word(self.symbols, 0, spelled, self.tokens, 0)
            self._keep_tokens(slot, count)
            return
        self.short_words.put(self.waiting_count, self.symbols, spelled)
        self.waiting[self.waiting_count] = i32(slot)
        self.waiting_count += 1
        if self.waiting_count == MOST_WORDS:
            self._merge_waiting()

    def _whole(self, data: bytes, start: i64, end: i64) -> i64:
        return self.whole_words.get(data[start:end], -1) if self.whole_words else -1

    def _spell(self, data: bytes, start: i64, end: i64) -> i64:
        self.symbols = with_room(self.symbols, end - start)
        self.alphabet.dropped = 0
        if (characters := self.characters) is not None:
            return characters.spell(data, start, end, self.symbols)
        return self.alphabet.spell(data, start, end, self.symbols, 0)

    def _merge_waiting(self) -> None:
        self.short_words.merge(self.waiting_count)
        for word in range(self.waiting_count):
            count = self.short_words.write_tokens(word, self.tokens)
            self._keep_tokens(i64(self.waiting[word]), count)
        self.waiting_count = 0

    def _keep_tokens(self, slot: i64, count: i64) -> None:
        tokens, slots, is_narrow = self.tokens, self.table.slots, self.out.is_narrow
        assert len(tokens) == _TOKEN_CELLS
        assert count <= _LONGEST_KEPT
        for index in range(i64(UNITS_AT_ONCE)):  # what an earlier word left would spoil a value
            tokens[count + index] = 0
        at_once = i64(UNITS_AT_ONCE) >> self.out.unit_bits
        if count <= _IDS_IN_A_VALUE + at_once and tokens[0] | tokens[1] | tokens[2] <= _WIDE_MASK:
            bits = u64(16) if is_narrow else u64(_WIDE_BITS)
            three = u64(tokens[0]) | u64(tokens[1]) << bits | u64(tokens[2]) << 2 * bits
            slots[slot + VALUE] = u64(count) << _COUNT_SHIFT | three
            slots[slot + VALUE + 1] = _units(tokens, _IDS_IN_A_VALUE, is_narrow)
            return
        units = count << self.out.unit_bits
        slots[slot + VALUE] = _LISTED << _COUNT_SHIFT | u64(len(self.listed) << 16 | units)
        first: i64 = 0
        while first < count:
            self.listed = append(self.listed, _units(tokens, first, is_narrow))
            first += at_once


def count_in(first_value: u64) -> i64:
    return i64(first_value >> _COUNT_SHIFT)


def is_kept(first_value: u64) -> bool:
    return count_in(first_value) != _UNKEPT


def listed_at(first_value: u64) -> i64:
    """0 for a word that is not listed."""
    return i64(first_value >> 16 & 0xFFFFFFFF) * i64(count_in(first_value) == _LISTED)


def write_whole_values(values: vec[u64], index: i64, count: i64, out: IdOutput) -> i64:
    """Write a block's first values from `index` on. Returns that of the first that needs more."""
    staged, size = out.staged, out.size
    assert len(values) == BLOCK
    assert len(staged) == STAGED_UNITS
    if out.is_narrow:  # the C compiler would test this for every word
        while index < count and (value := values[index & IN_BLOCK]) <= HIGHEST_WHOLE_VALUE:
            _stage_value(staged, size, value, True)
            size, index = size + count_in(value), index + 1
    else:
        while index < count and (value := values[index & IN_BLOCK]) <= HIGHEST_WHOLE_VALUE:
            _stage_value(staged, size, value, False)
            size, index = size + 2 * count_in(value), index + 1
    out.size = size
    return index


def _stage_value(staged: vec[u16], size: i64, first_value: u64, is_narrow: bool) -> None:
    """All three ids, which is quicker than deciding how many to write."""
    if is_narrow:
        stage(staged, size, first_value)
    else:
        second = first_value >> _WIDE_BITS & _WIDE_MASK
        stage(staged, size, first_value & _WIDE_MASK | second << 32)
        stage(staged, size + UNITS_AT_ONCE, first_value >> 2 * _WIDE_BITS & _WIDE_MASK)


def _units(ids: vec[i32], first: i64, is_narrow: bool) -> u64:
    if is_narrow:
        low = u64(ids[first]) | u64(ids[first + 1]) << 16
        return low | u64(ids[first + 2]) << 32 | u64(ids[first + 3]) << 48
    return u64(ids[first]) | u64(ids[first + 1]) << 32
