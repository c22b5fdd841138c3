"""Works out the ids of words, and remembers them within a fixed amount of memory.

A word's two values are its ids as 15 bytes of `IdOutput`, and a byte that counts their units. In
place of the count may stand `_LISTED` or `_UNKEPT`.
"""

from typing import Final, final

from librt.vecs import append, vec
from mypy_extensions import i32, i64, u64

from mmbpe.kernels.alphabet import Alphabet
from mmbpe.kernels.best_path import BestPath
from mmbpe.kernels.buffers import with_room
from mmbpe.kernels.hot_words import HotWords
from mmbpe.kernels.id_output import STAGED_UNITS, UNITS_AT_ONCE, IdOutput, stage
from mmbpe.kernels.merge_list import MergeList
from mmbpe.kernels.short_words import MOST_SYMBOLS, MOST_WORDS, ShortWords
from mmbpe.kernels.whole_characters import WholeCharacters
from mmbpe.kernels.word_slots import BLOCK, IN_BLOCK, VALUE, WordSlots

_MOST_UNITS: Final = 8
_COUNT_SHIFT: Final = 56
_BELOW_COUNT: Final = (1 << _COUNT_SHIFT) - 1
_LISTED: Final = 9  # the first value is where its units are in `listed`, and the second how many
_UNKEPT: Final = 10  # it is merged each time that it comes
_LONGEST_KEPT: Final = 512  # bytes
_TOKEN_CELLS: Final = _LONGEST_KEPT + _MOST_UNITS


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
        self.hot = HotWords()
        self.most_listed = memory // 8 // 16  # it doubles as it grows
        self.listed = vec[u64]([0])
        # With a constant for a mask, the C compiler would take `stage` apart.
        self.below_count: u64 = _BELOW_COUNT
        self.dropped: i64 = 0  # bytes so far that no id stands for
        self.short_words = ShortWords(self.merges)
        self.waiting = vec[i32]([0] * MOST_WORDS)  # the slot of each word in `short_words`
        self.waiting_count: i64 = 0
        self.symbols = vec[i32]()  # scratch: one word before merging
        self.tokens = vec[i32]([0] * _TOKEN_CELLS)  # scratch: and after
        self.unkept = vec[i32]()  # scratch: the same for a word that is not kept

    def look_up(self, data: bytes, bounds: vec[i32], first: i64, count: i64) -> vec[u64]:
        """The two values of each of up to `BLOCK` words, valid until the next call."""
        table, hot = self.table, self.hot
        size = i64(bounds[first + count] - bounds[first])
        if len(self.listed) > self.most_listed or not table.make_room(count, size):
            table.clear()
            table.make_room(count, size)
            hot.clear()
            self.listed = vec[u64]([0])
        if (misses := hot.look_up(data, bounds, first, count)) > 0:
            table.locate(data, bounds, first, hot.missed, misses)
            for index in range(table.added_count):
                added = i64(table.added[index])
                word = first + i64(hot.missed[added])
                self._learn(i64(table.found[added]), data, i64(bounds[word]), i64(bounds[word + 1]))
            self._merge_waiting()
            hot.answer(misses, table)
            self._fetch_listed(misses)
        return hot.values

    def write_whole_values(self, index: i64, count: i64) -> i64:
        """Write the block's words from `index` on. Returns that of the first that needs more."""
        values, out, below_count = self.hot.values, self.out, self.below_count
        staged, size = out.staged, out.size
        assert len(values) == 2 * BLOCK
        assert len(staged) == STAGED_UNITS
        assert index >= 0
        assert count <= BLOCK
        while index < count and _count_in(two := values[2 * index + 1]) <= _MOST_UNITS:
            stage(staged, size, values[2 * index])  # all, which is quicker than deciding how many
            stage(staged, size + UNITS_AT_ONCE, two & below_count)
            size, index = size + _count_in(two), index + 1
        out.size = size
        return index

    def write_kept(self, one: u64, two: u64) -> None:
        """Write the ids of a word with these values."""
        out = self.out
        staged, size = out.staged, out.size
        assert len(staged) == STAGED_UNITS
        if _count_in(two) != _LISTED:
            stage(staged, size, one)
            stage(staged, size + UNITS_AT_ONCE, two & self.below_count)
            out.size += _count_in(two)
            return
        listed, where = self.listed, i64(one)
        out.size += i64(two & _BELOW_COUNT)
        while size < out.size:
            stage(staged, size, listed[where])
            size += UNITS_AT_ONCE
            where += 1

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

    def _fetch_listed(self, misses: i64) -> None:
        """Bring the missed words' listed units into the processor's cache."""
        missed, values, listed = self.hot.missed, self.hot.values, self.listed
        assert len(missed) == BLOCK
        assert len(values) == 2 * BLOCK
        assert misses <= BLOCK
        fetched: u64 = 0
        for miss in range(misses):
            index = i64(missed[miss]) & IN_BLOCK
            is_listed = _count_in(values[2 * index + 1]) == _LISTED
            fetched ^= listed[i64(values[2 * index]) * i64(is_listed)]
        self.table.fetched = fetched

    def _learn(self, slot: i64, data: bytes, start: i64, end: i64) -> None:
        """Give a new word its values, or let it wait for them."""
        self.table.slots[slot + VALUE + 1] = _UNKEPT << _COUNT_SHIFT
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
        for index in range(i64(_MOST_UNITS)):  # what an earlier word left would spoil a value
            tokens[count + index] = 0
        at_once, units = i64(UNITS_AT_ONCE) >> self.out.unit_bits, count << self.out.unit_bits
        two = _units(tokens, at_once, is_narrow)
        if units <= _MOST_UNITS and two <= _BELOW_COUNT:
            slots[slot + VALUE] = _units(tokens, 0, is_narrow)
            slots[slot + VALUE + 1] = u64(units) << _COUNT_SHIFT | two
            return
        slots[slot + VALUE] = u64(len(self.listed))
        slots[slot + VALUE + 1] = _LISTED << _COUNT_SHIFT | u64(units)
        first: i64 = 0
        while first < count:
            self.listed = append(self.listed, _units(tokens, first, is_narrow))
            first += at_once


def is_kept(second_value: u64) -> bool:
    return _count_in(second_value) != _UNKEPT


def _count_in(second_value: u64) -> i64:
    return i64(second_value >> _COUNT_SHIFT)


def _units(ids: vec[i32], first: i64, is_narrow: bool) -> u64:
    if is_narrow:
        low = u64(ids[first]) | u64(ids[first + 1]) << 16
        return low | u64(ids[first + 2]) << 32 | u64(ids[first + 3]) << 48
    return u64(ids[first]) | u64(ids[first + 1]) << 32
