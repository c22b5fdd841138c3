"""Turns the words of a text into token ids."""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i32, i64, u16

from mmbpe.kernels.alphabet import Alphabet
from mmbpe.kernels.best_path import BestPath
from mmbpe.kernels.buffers import Array
from mmbpe.kernels.id_output import IdOutput
from mmbpe.kernels.merge_list import MergeList
from mmbpe.kernels.pairs import PairRanks
from mmbpe.kernels.scan import Scanner
from mmbpe.kernels.subwords import SubwordCutter
from mmbpe.kernels.token_ends import token_ends
from mmbpe.kernels.whole_characters import WholeCharacters
from mmbpe.kernels.word_ids import WordIds, is_kept
from mmbpe.kernels.word_keys import PADDING, with_padding
from mmbpe.kernels.word_slots import BLOCK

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
        is_narrow: bool,
        best_path: BestPath | None = None,
        ranks: PairRanks | None = None,
    ) -> None:
        """`merges` and `ranks` are as for `MergeList`. A word in `whole_words` is that id.

        `is_narrow` says that every id fits in 16 bits. With `best_path`, that segments the words in
        place of the merges.
        """
        self.out = IdOutput(is_narrow)
        listed = MergeList(merges, ranks)
        self.known = WordIds(alphabet, listed, whole_words, cache_bytes, best_path, self.out)
        triples = vec[i32](merges)
        ends = token_ends(alphabet, triples)
        self.cutter = SubwordCutter(alphabet, triples, ends, whole_words)
        if len(ends) > 0 and alphabet.is_all_bytes():
            self.known.characters = WholeCharacters(alphabet, self.known.merges, triples, ends)
        self.cuts_words = best_path is None  # only merges tell where to cut
        self.summing = best_path if best_path is not None and best_path.single_precision else None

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
    ) -> tuple[vec[u16], vec[i32]]:
        """The ids of the words `data[bounds[k]:bounds[k + 1]]`, and where each run's ids end.

        Run r is the words before index `run_ends[r]`, then the id `run_ids[r]` unless that is -1.
        All three are int32, and the ids are as in `IdOutput`. With `continued`, the first run goes
        on from the last call's last.

        With `scanner`, `bounds` are of texts that it is yet to split. Words are encoded as soon
        as they are found, while their bounds are still in the processor's cache.
        """
        padded = data + PADDING if scanner is None else data
        edges, word_ends, closing_ids = vec[i32](bounds), vec[i32](run_ends), vec[i32](run_ids)
        id_ends = vec[i32]([0] * len(word_ends))
        self.out.begin(len(data))
        first: i64 = 0
        for run in range(len(word_ends)):
            if run > 0 or not continued:
                self._begin_text()
            last = i64(word_ends[run])
            if scanner is None:
                self._encode_words(padded, edges, first, last, False)
            else:
                for number in range(first, last):
                    self._split_and_encode(
                        scanner, data, i64(edges[number]), i64(edges[number + 1])
                    )
            first = last
            if closing_ids[run] >= 0:
                self.out.write(closing_ids[run])
            id_ends[run] = i32(self.out.count())
        if scanner is not None:
            scanner.release()
        self._drop_large_scratch()
        return self.out.take(), id_ends

    def encode_text(self, scanner: Scanner, data: bytes) -> list[int]:
        """The ids of one text, with none of the arrays that would take longer than a short one."""
        self._begin_text()
        self.out.begin(len(data))
        self._split_and_encode(scanner, data, 0, len(data))
        scanner.release()
        self._drop_large_scratch()
        return self.out.take_list()

    def _split_and_encode(self, scanner: Scanner, data: bytes, start: i64, end: i64) -> None:
        data, start, end = with_padding(data, start, end)
        scanner.begin(start, end)
        while scanner.has_more:
            words = scanner.next_words(data)
            self._encode_words(data, scanner.bounds, 0, words, scanner.was_plain)

    def _begin_text(self) -> None:
        if (summing := self.summing) is not None:
            summing.total = 0.0

    def _encode_words(
        self, data: bytes, bounds: vec[i32], first: i64, last: i64, is_plain: bool
    ) -> None:
        if is_plain or not self.cuts_words:  # in ASCII there is little to gain
            self._encode_parts(data, bounds, first, last)
            return
        while first < last:
            next_first = min(first + _WORDS_CUT_AT_A_TIME, last)
            if data[i64(bounds[first]) : i64(bounds[next_first])].isascii():
                self._encode_parts(data, bounds, first, next_first)
            else:
                parts = self.cutter.cut(data, bounds, first, next_first)
                self._encode_parts(data, self.cutter.bounds, 0, parts)
            first = next_first

    def _encode_parts(self, data: bytes, bounds: vec[i32], first: i64, last: i64) -> None:
        while first < last:
            count = min(last - first, i64(BLOCK))
            if (summing := self.summing) is None:
                self._write_block(data, bounds, first, count)
            else:
                self._write_and_sum(summing, data, bounds, first, count)
            first += count

    def _write_block(self, data: bytes, bounds: vec[i32], first: i64, count: i64) -> None:
        values, out = self.known.look_up(data, bounds, first, count), self.out
        index: i64 = 0
        while True:
            out.make_room()
            if (index := self.known.write_whole_values(index, count)) == count:
                return
            if is_kept(two := values[2 * index + 1]):
                self.known.write_kept(values[2 * index], two)
            else:
                word = first + index
                self.known.write_anew(data, i64(bounds[word]), i64(bounds[word + 1]))
            index += 1

    def _write_and_sum(
        self, summing: BestPath, data: bytes, bounds: vec[i32], first: i64, count: i64
    ) -> None:
        """As `_write_block`, where a word's ids may depend on the sum of the scores before it."""
        values, out = self.known.look_up(data, bounds, first, count), self.out
        for index in range(count):
            two, word = values[2 * index + 1], first + index
            start, end = i64(bounds[word]), i64(bounds[word + 1])
            if not is_kept(two) or summing.may_restart_within(end - start):
                self.known.write_anew(data, start, end)
                continue
            out.make_room()
            unit = out.size
            self.known.write_kept(values[2 * index], two)
            while unit < out.size:
                summing.pass_over(out.staged_id(unit))
                unit += i64(1) << out.unit_bits

    def _drop_large_scratch(self) -> None:
        known = self.known
        if max(len(known.unkept), len(self.cutter.bounds)) > _MOST_IDLE_SCRATCH:
            known.unkept, known.symbols, self.cutter.bounds = vec[i32](), vec[i32](), vec[i32]()
