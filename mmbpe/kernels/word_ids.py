"""Works out the ids of words, and remembers them within a fixed amount of memory.

A word's first value is its count of ids, above the first three ids. Its second value holds the
next three. In place of the count may stand `_LISTED` or `_UNKEPT`.
"""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i32, i64, u64

from mmbpe.kernels.alphabet import Alphabet
from mmbpe.kernels.best_path import BestPath
from mmbpe.kernels.buffers import Array, assert_within, with_room
from mmbpe.kernels.merge_list import MergeList
from mmbpe.kernels.short_words import MOST_SYMBOLS, MOST_WORDS, ShortWords
from mmbpe.kernels.word_slots import VALUE, WordSlots

IDS_IN_A_VALUE: Final = 3

_ID_BITS: Final = 20  # a word with a higher id is listed
_ID_MASK: Final = (1 << _ID_BITS) - 1
_COUNT_SHIFT: Final = IDS_IN_A_VALUE * _ID_BITS
_LISTED: Final = 7  # its ids are in `listed`, and its second value is `where << 16 | how many`
_UNKEPT: Final = 8  # it is merged each time that it comes
_LONGEST_KEPT: Final = 512  # bytes

HIGHEST_WHOLE_VALUE: Final = (IDS_IN_A_VALUE + 1 << _COUNT_SHIFT) - 1  # that needs no second


@final
class WordIds:
    def __init__(
        self,
        alphabet: Alphabet,
        merges: Array,
        whole_words: dict[bytes, int],
        memory: i64,
        best_path: BestPath | None,
    ) -> None:
        self.best_path = best_path
        self.alphabet = alphabet
        self.merges = MergeList(merges)
        self.whole_words = whole_words
        self.table = WordSlots(memory - memory // 8)
        self.most_listed = memory // 8 // 4
        self.listed = vec[i32]()
        self.listed_used: i64 = 0
        self.dropped: i64 = 0  # bytes so far that no id stands for
        self.short_words = ShortWords(self.merges)
        self.waiting = vec[i32]([0] * MOST_WORDS)  # the slot of each word in `short_words`
        self.waiting_count: i64 = 0
        self.symbols = vec[i32]()  # scratch: one word before merging
        self.tokens = vec[i32]([0] * _LONGEST_KEPT)  # scratch: and after

    def locate(
        self, data: bytes, bounds: vec[i32], first: i64, chosen: vec[i32], count: i64
    ) -> None:
        """As `table.locate`, and every word has its values afterwards."""
        table = self.table
        size = i64(bounds[first + i64(chosen[count - 1]) + 1] - bounds[first])
        if self.listed_used > self.most_listed or not table.make_room(count, size):
            table.clear()
            table.make_room(count, size)
            self.listed_used = 0
        table.locate(data, bounds, first, chosen, count)
        for index in range(table.added_count):
            added = i64(table.added[index])
            word = first + i64(chosen[added])
            self._learn(i64(table.found[added]), data, i64(bounds[word]), i64(bounds[word + 1]))
        self._merge_waiting()

    def write_all(
        self, slot: i64, data: bytes, bounds: vec[i32], word: i64, ids: vec[i32], size: i64
    ) -> i64:
        """Complete a word's ids at `ids[size:]`, after `write_three`, and count them."""
        count = count_in(self.table.slots[slot + VALUE])
        second = self.table.slots[slot + VALUE + 1]
        if count < _LISTED:
            write_three(second, ids, size + IDS_IN_A_VALUE)
        elif count == _LISTED:
            listed, where, count = self.listed, i64(second >> 16), i64(second & 0xFFFF)
            for offset in range(count):
                ids[size + offset] = listed[where + offset]
        else:
            count = self.write_anew(data, i64(bounds[word]), i64(bounds[word + 1]), ids, size)
        return count

    def write_anew(self, data: bytes, start: i64, end: i64, ids: vec[i32], size: i64) -> i64:
        if (whole := self._whole(data, start, end)) >= 0:
            ids[size] = i32(whole)
            return 1
        if (best_path := self.best_path) is not None:
            self.alphabet.dropped = 0
            count = best_path.segment_in_text(data, start, end, ids, size) - size
            self.dropped += self.alphabet.dropped
            return count
        spelled = self._spell(data, start, end)
        self.dropped += self.alphabet.dropped
        return self.merges.merge_word(self.symbols, 0, spelled, ids, size) - size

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
            else:  # the alphabet may have left a -1, which would spoil the next word's value
                for index in range(i64(2 * IDS_IN_A_VALUE)):
                    self.tokens[index] = 0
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
        return self.alphabet.spell(data, start, end, self.symbols, 0)

    def _merge_waiting(self) -> None:
        self.short_words.merge(self.waiting_count)
        for word in range(self.waiting_count):
            count = self.short_words.write_tokens(word, self.tokens)
            self._keep_tokens(i64(self.waiting[word]), count)
        self.waiting_count = 0

    def _keep_tokens(self, slot: i64, count: i64) -> None:
        tokens, slots = self.tokens, self.table.slots
        assert len(tokens) == _LONGEST_KEPT
        all_bits: i32 = 0  # what an earlier word left in `tokens` can only get this one listed
        for index in range(i64(2 * IDS_IN_A_VALUE)):
            all_bits |= tokens[index]
        if count < _LISTED and all_bits <= _ID_MASK:
            slots[slot + VALUE] = u64(count) << _COUNT_SHIFT | _packed(tokens, 0)
            slots[slot + VALUE + 1] = _packed(tokens, IDS_IN_A_VALUE)
            return
        slots[slot + VALUE] = _LISTED << _COUNT_SHIFT
        slots[slot + VALUE + 1] = u64(self.listed_used << 16 | count)
        listed = self.listed = with_room(self.listed, self.listed_used + count)
        for offset in range(count):
            listed[self.listed_used + offset] = tokens[offset]
        self.listed_used += count


def count_in(first_value: u64) -> i64:
    return i64(first_value >> _COUNT_SHIFT)


def is_kept(first_value: u64) -> bool:
    return count_in(first_value) != _UNKEPT


def write_three(value: u64, ids: vec[i32], size: i64) -> None:
    for offset in range(i64(IDS_IN_A_VALUE)):
        assert_within(size + offset, len(ids))
        ids[size + offset] = i32(value >> u64(offset * _ID_BITS) & _ID_MASK)


def _packed(ids: vec[i32], first: i64) -> u64:
    return u64(ids[first]) | u64(ids[first + 1]) << _ID_BITS | u64(ids[first + 2]) << 2 * _ID_BITS
