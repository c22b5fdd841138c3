"""Turns words into token ids, remembering the ids of the words that it has seen.

A remembered word's first value is `count << 42 | second id << 21 | first id`. Its second value
holds the third and fourth ids or, for more than four, where all of them are in `long_ids`.
"""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i32, i64, u64

from mmbpe.kernels.alphabet import Alphabet
from mmbpe.kernels.buffers import Array, with_room
from mmbpe.kernels.merge_list import MergeList
from mmbpe.kernels.pairs import ID_BITS, ID_MASK
from mmbpe.kernels.scan import Scanner
from mmbpe.kernels.subwords import SubwordCutter
from mmbpe.kernels.word_slots import BLOCK, PADDING, VALUE, WordSlots

_INLINE_IDS: Final = 4
_MOST_REMEMBERED_IDS: Final = 256
_WORDS_CUT_AT_A_TIME: Final = 4096
_COUNT_SHIFT: Final = 2 * ID_BITS
_MOST_IDLE_SCRATCH: Final = 1 << 20


@final
class Encoder:
    def __init__(
        self, alphabet: Alphabet, merges: Array, whole_words: dict[bytes, int], cache_bytes: i64
    ) -> None:
        """`merges` is as for `MergeList`. A word in `whole_words` is that id, without merging."""
        self.alphabet = alphabet
        self.merges = MergeList(merges)
        self.cutter = SubwordCutter(alphabet, merges)
        self.whole_words = whole_words
        self.seen = WordSlots(cache_bytes - cache_bytes // 8)
        self.most_long_ids = cache_bytes // 8 // 4
        self.long_ids = vec[i32]()
        self.long_ids_used: i64 = 0
        self.dropped: i64 = 0  # bytes so far that no id stands for
        self.symbols = vec[i32]()  # scratch: one word before merging
        self.ids = vec[i32]()  # scratch: the ids of the call under way

    def encode(
        self, data: bytes, bounds: Array, run_ends: Array, run_ids: Array
    ) -> tuple[vec[i32], vec[i32]]:
        """The ids of the words `data[bounds[k]:bounds[k + 1]]`, and where each run's ids end.

        Run r is the words before index `run_ends[r]`, then the id `run_ids[r]` unless that is -1.
        All three are int32.
        """
        padded = data + PADDING
        edges, word_ends, closing_ids = vec[i32](bounds), vec[i32](run_ends), vec[i32](run_ids)
        id_ends = vec[i32]([0] * len(word_ends))
        self.ids = with_room(self.ids, len(data) + len(word_ends) + _INLINE_IDS)
        size: i64 = 0
        first: i64 = 0
        for run in range(len(word_ends)):
            size = self._encode_words(padded, edges, first, i64(word_ends[run]), size)
            first = i64(word_ends[run])
            self.ids[size] = closing_ids[run]
            size += i64(closing_ids[run] >= 0)
            id_ends[run] = i32(size)
        ids = self.ids[:size]
        self._drop_large_scratch()
        return ids, id_ends

    def encode_text(self, scanner: Scanner, data: bytes) -> list[int]:
        """The ids of one text, with none of the arrays that would take longer than a short one."""
        words = scanner.split_one(data)
        self.ids = with_room(self.ids, len(data) + _INLINE_IDS)
        size = self._encode_words(data + PADDING, scanner.bounds, 0, words, 0)
        ids = [int(self.ids[index]) for index in range(size)]
        self._drop_large_scratch()
        return ids

    def _encode_words(self, data: bytes, bounds: vec[i32], first: i64, last: i64, size: i64) -> i64:
        """Write the ids of these words at `ids[size:]`, and return the new size."""
        if self.whole_words:  # a part must not be taken for a whole word
            return self._encode_parts(data, bounds, first, last, size)
        while first < last:
            next_first = min(first + _WORDS_CUT_AT_A_TIME, last)
            if data[i64(bounds[first]) : i64(bounds[next_first])].isascii():  # little to gain
                size = self._encode_parts(data, bounds, first, next_first, size)
            else:
                parts = self.cutter.cut(data, bounds, first, next_first)
                size = self._encode_parts(data, self.cutter.bounds, 0, parts, size)
            first = next_first
        return size

    def _encode_parts(self, data: bytes, bounds: vec[i32], first: i64, last: i64, size: i64) -> i64:
        seen, ids = self.seen, self.ids
        while first < last:
            count = min(last - first, i64(BLOCK))
            text_bytes = i64(bounds[first + count] - bounds[first])
            if self.long_ids_used > self.most_long_ids or not seen.make_room(count, text_bytes):
                seen.clear()
                self.long_ids_used = 0
                continue
            seen.fetch_homes(data, bounds, first, count)
            slots, keys, homes = seen.slots, seen.keys, seen.found
            for index in range(count):
                slot = i64(homes[index])
                if slots[slot] ^ keys[2 * index] | slots[slot + 1] ^ keys[2 * index + 1]:
                    slot = seen.slot_of(data, bounds, first, index)
                head = i64(slots[slot + VALUE])
                length = head >> _COUNT_SHIFT
                ids[size] = i32(head & ID_MASK)  # writing both is quicker than deciding
                ids[size + 1] = i32(head >> ID_BITS & ID_MASK)
                if u64(length - 1) >= 2:
                    rest = i64(slots[slot + VALUE + 1])
                    if length > _INLINE_IDS:
                        long_ids = self.long_ids
                        for offset in range(length):
                            ids[size + offset] = long_ids[rest + offset]
                    elif length > 0:
                        ids[size + 2] = i32(rest & ID_MASK)
                        ids[size + 3] = i32(rest >> ID_BITS & ID_MASK)
                    else:
                        start, end = i64(bounds[first + index]), i64(bounds[first + index + 1])
                        length = self._encode_new_word(data, start, end, size, slot + VALUE)
                size += length
            first += count
        return size

    def _encode_new_word(self, data: bytes, start: i64, end: i64, size: i64, value: i64) -> i64:
        """Write a word's ids at `ids[size:]`, remember them at `value`, and return how many."""
        ids = self.ids
        length: i64 = 1
        whole = self.whole_words.get(data[start:end]) if self.whole_words else None
        if whole is not None:
            ids[size] = whole
        else:
            self.symbols = with_room(self.symbols, end - start)
            self.alphabet.dropped = 0
            spelled = self.alphabet.spell(data, start, end, self.symbols, 0)
            length = self.merges.merge_word(self.symbols, 0, spelled, ids, size) - size
            self.dropped += self.alphabet.dropped
            # A word that loses bytes is not remembered, so that every loss is counted.
            if self.alphabet.dropped > 0 or length > _MOST_REMEMBERED_IDS:
                return length
        slots = self.seen.slots
        slots[value] = u64(length << _COUNT_SHIFT | _two_ids(ids, size))
        if length <= _INLINE_IDS:
            slots[value + 1] = u64(_two_ids(ids, size + 2))
        else:
            slots[value + 1] = u64(self.long_ids_used)
            self.long_ids = with_room(self.long_ids, self.long_ids_used + length)
            for offset in range(length):
                self.long_ids[self.long_ids_used + offset] = ids[size + offset]
            self.long_ids_used += length
        return length

    def _drop_large_scratch(self) -> None:
        if len(self.ids) > _MOST_IDLE_SCRATCH:
            self.ids = vec[i32]()
            self.symbols = vec[i32]()
            self.cutter.bounds = vec[i32]()


def _two_ids(ids: vec[i32], position: i64) -> i64:
    return (i64(ids[position + 1]) & ID_MASK) << ID_BITS | i64(ids[position]) & ID_MASK
