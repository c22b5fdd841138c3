"""Turns the words of a text into token ids."""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i32, i64

from mmbpe.kernels.alphabet import Alphabet
from mmbpe.kernels.best_path import BestPath
from mmbpe.kernels.buffers import Array, first_of, with_room
from mmbpe.kernels.hot_words import HotWords
from mmbpe.kernels.scan import Scanner
from mmbpe.kernels.subwords import SubwordCutter
from mmbpe.kernels.word_ids import (
    HIGHEST_WHOLE_VALUE,
    IDS_IN_A_VALUE,
    WordIds,
    count_in,
    is_kept,
    write_three,
)
from mmbpe.kernels.word_keys import PADDING
from mmbpe.kernels.word_slots import BLOCK, VALUE

_OVERRUN: Final = 2 * IDS_IN_A_VALUE  # cells that may be written after the last id
_WORDS_CUT_AT_A_TIME: Final = 4096
_MOST_IDLE_SCRATCH: Final = 1 << 20


@final
class Encoder:
    def __init__(
        self,
        alphabet: Alphabet,
        merges: Array,
        whole_words: dict[bytes, int],
        cache_bytes: i64,
        best_path: BestPath | None = None,
    ) -> None:
        """`merges` is as for `MergeList`. A word in `whole_words` is that id, without merging.

        With `best_path`, that segments the words in place of the merges.
        """
        self.known = WordIds(alphabet, merges, whole_words, cache_bytes, best_path)
        # A part must not be taken for a whole word, and only merges tell where to cut.
        self.cuts_words = not whole_words and best_path is None
        self.summing = best_path if best_path is not None and best_path.single_precision else None
        self.hot = HotWords()  # of words whose first value in `known` holds all their ids
        self.cutter = SubwordCutter(alphabet, merges)
        self.slots = vec[i32]([0] * BLOCK)  # scratch: in `known`, of a block's missed words
        self.ids = vec[i32]()  # scratch: the ids of the call under way

    def dropped(self) -> i64:
        """The bytes so far that no id stands for."""
        return self.known.dropped

    def encode(
        self,
        data: bytes,
        bounds: Array,
        run_ends: Array,
        run_ids: Array,
        continued: bool = False,
        scanner: Scanner | None = None,
    ) -> tuple[vec[i32], vec[i32]]:
        """The ids of the words `data[bounds[k]:bounds[k + 1]]`, and where each run's ids end.

        Run r is the words before index `run_ends[r]`, then the id `run_ids[r]` unless that is -1.
        All three are int32. With `continued`, the first run goes on from the last call's last.

        With `scanner`, `bounds` are of texts that it is yet to split. Each is encoded as soon as it
        is split, while its words' bounds are still in the processor's cache.
        """
        padded = data + PADDING
        edges, word_ends, closing_ids = vec[i32](bounds), vec[i32](run_ends), vec[i32](run_ids)
        id_ends = vec[i32]([0] * len(word_ends))
        self.ids = with_room(self.ids, len(data) + len(word_ends) + _OVERRUN)
        size: i64 = 0
        first: i64 = 0
        if scanner is not None:
            scanner.fit(len(data))
        for run in range(len(word_ends)):
            if run > 0 or not continued:
                self._begin_text()
            last = i64(word_ends[run])
            if scanner is None:
                size = self._encode_words(padded, edges, first, last, size)
            else:
                for text in range(first, last):
                    words = scanner.split_part(padded, i64(edges[text]), i64(edges[text + 1]))
                    size = self._encode_words(padded, scanner.bounds, 0, words, size)
            first = last
            self.ids[size] = closing_ids[run]
            size += i64(closing_ids[run] >= 0)
            id_ends[run] = i32(size)
        if scanner is not None:
            scanner.fit(0)
        ids = first_of(self.ids, size)
        self._drop_large_scratch()
        return ids, id_ends

    def encode_text(self, scanner: Scanner, data: bytes) -> list[int]:
        """The ids of one text, with none of the arrays that would take longer than a short one."""
        self._begin_text()
        words = scanner.split_one(data)
        self.ids = with_room(self.ids, len(data) + _OVERRUN)
        size = self._encode_words(data + PADDING, scanner.bounds, 0, words, 0)
        ids = [int(self.ids[index]) for index in range(size)]
        self._drop_large_scratch()
        return ids

    def _begin_text(self) -> None:
        if (summing := self.summing) is not None:
            summing.total = 0.0

    def _encode_words(self, data: bytes, bounds: vec[i32], first: i64, last: i64, size: i64) -> i64:
        """Write the ids of these words at `ids[size:]`, and return the new size."""
        if not self.cuts_words:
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
        while first < last:
            count = min(last - first, i64(BLOCK))
            misses = self.hot.look_up(data, bounds, first, count)
            if misses > 0:
                self.known.locate(data, bounds, first, self.hot.missed, misses)
                self._answer_misses(misses)
            if (summing := self.summing) is None:
                size = self._write_block(data, bounds, first, count, size)
            else:
                size = self._write_and_sum(summing, data, bounds, first, count, size)
            first += count
        return size

    def _answer_misses(self, misses: i64) -> None:
        hot, table, slots = self.hot, self.known.table, self.slots
        missed, answers, found, cells = hot.missed, hot.answers, table.found, table.slots
        for miss in range(misses):
            answers[miss] = cells[i64(found[miss]) + VALUE]
            slots[i64(missed[miss])] = found[miss]
        hot.answer(misses, HIGHEST_WHOLE_VALUE)

    def _write_block(self, data: bytes, bounds: vec[i32], first: i64, count: i64, size: i64) -> i64:
        values, ids = self.hot.values, self.ids
        assert len(values) == BLOCK
        assert count <= BLOCK
        for index in range(count):
            value = values[index]
            write_three(value, ids, size)  # quicker than deciding how many to write
            if value <= HIGHEST_WHOLE_VALUE:
                size += count_in(value)
            else:
                slot = i64(self.slots[index])
                size += self.known.write_all(slot, data, bounds, first + index, ids, size)
        return size

    def _write_and_sum(
        self, summing: BestPath, data: bytes, bounds: vec[i32], first: i64, count: i64, size: i64
    ) -> i64:
        """As `_write_block`, where a word's ids may depend on the sum of the scores before it."""
        ids = self.ids
        for index in range(count):
            value, word = self.hot.values[index], first + index
            start, end = i64(bounds[word]), i64(bounds[word + 1])
            if not is_kept(value) or summing.may_restart_within(end - start):
                size += self.known.write_anew(data, start, end, ids, size)
                continue
            write_three(value, ids, size)
            written = count_in(value)
            if value > HIGHEST_WHOLE_VALUE:
                slot = i64(self.slots[index])
                written = self.known.write_all(slot, data, bounds, word, ids, size)
            summing.pass_over(ids, size, size + written)
            size += written
        return size

    def _drop_large_scratch(self) -> None:
        if len(self.ids) > _MOST_IDLE_SCRATCH:
            self.ids = vec[i32]()
            self.known.symbols = vec[i32]()
            self.cutter.bounds = vec[i32]()
