"""The first pass of a round: apply the last round's merges, and count the pairs.

A table that fills is appended to a spill file as a run, ordered by a hash of the pair, so that
each range of hashes can then be summed by itself.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmbpe.jobs.spill import append_run, read_blocks
from mmbpe.kernels.learned_merges import LearnedMerges
from mmbpe.kernels.merge_list import MergeList
from mmbpe.kernels.pair_counts import BYTES_PER_PAIR, PairCounts
from mmbpe.kernels.pair_grid import MOST_GRID_IDS, PairGrid
from mmbpe.kernels.pair_sieve import MOST_HELD, SIEVE_BYTES, PairSieve
from mmbpe.runtime import progress
from mmbpe.runtime.arrays import Int64s, Integers, view
from mmbpe.runtime.budget import table_memory
from mmbpe.runtime.files import atomic_write, attempt_path, move
from mmbpe.runtime.integrity import Format
from mmbpe.store.words import WordList
from mmbpe.tokenizer.model import Model
from mmbpe.training.bpe.pages import Page, read_pages, writing_pages
from mmbpe.training.bpe.scripts import words_with
from mmbpe.training.bpe.word_files import Portion, WordFile

_MOST_PAIRS_IN_TABLE = 1 << 20  # more would spill less often, but this table sets the peak
_LEAST_PAIRS_IN_BLOCK = 1 << 12
_FLOOR_TO_SLACK = 4
_PAIRS = Format("mmbpe pair counts", 1, "Run the same command again; the merges so far are kept.")


class PairSpill(NamedTuple):
    path: Path
    size: int
    pairs: int  # a pair may stand in several runs
    symbols: int  # in the words that were counted
    text: int  # that they belong to
    total: int  # of the counts


def weight_to_hold(last_count: int, vocab_size: int, final_size: int, tasks: int) -> int:
    """For each task's sieve. In all, it is well below where the round's floor is likely to be."""
    if vocab_size <= MOST_GRID_IDS:
        return 0
    fall = min(math.pow(final_size / vocab_size, 1.5), 4)  # as counts fall in text, in one round
    return min(int(last_count / fall / _FLOOR_TO_SLACK / tasks), MOST_HELD)


@dataclass
class CountPairs:
    scratch: Path
    merges: int  # learned so far
    new_keys: Int64s  # of the last of them: all that some file has not seen yet
    vocab_size: int  # with those merges
    start: Model | None  # if a source has no file yet
    first_bytes: bytes  # if there are any, a word without one of them is left out
    held: int  # how much of a pair's count each task may leave out
    lent: int  # memory, to each worker by the driver
    _appliers: dict[int, LearnedMerges] = field(default_factory=dict)

    def __call__(self, portion: Portion) -> list[PairSpill]:
        table: PairCounts | PairGrid
        if self.vocab_size <= MOST_GRID_IDS:
            table = PairGrid(self.vocab_size)
        else:
            memory = table_memory() + self.lent - SIEVE_BYTES * (self.held > 0)
            table = PairCounts(min(memory // BYTES_PER_PAIR, _MOST_PAIRS_IN_TABLE))
            table.sieve = PairSieve(self.held) if self.held else None
        texts = groupby(sorted(portion, key=_text_of), _text_of)
        return [self._count(list(files), text, table) for text, files in texts]

    def _count(self, files: Portion, text: int, table: PairCounts | PairGrid) -> PairSpill:
        path = attempt_path(self.scratch, ".pairs")
        runs, symbols = [], 0
        with atomic_write(path, durable=False) as file:
            for words in files:
                for page in self._merged_pages(words):
                    symbols += len(page.symbols)
                    position = 0
                    while (position := table.add_words(*page, position)) < len(page.symbols):
                        runs.append(_spill(table, file))
                progress.keep_alive()
            runs.append(_spill(table, file))
            size = file.tell()
        pairs, total = map(sum, zip(*runs, strict=True))
        return PairSpill(path, size, pairs, symbols, text, total)

    def _applier(self, unseen: int) -> LearnedMerges:
        """For the last `unseen` merges. Only after a restart do files differ in that."""
        if unseen not in self._appliers:
            self._appliers.clear()
            self._appliers[unseen] = LearnedMerges(
                self.new_keys[-unseen:], self.vocab_size - unseen
            )
        return self._appliers[unseen]

    @cached_property
    def _speller(self) -> "Speller":
        assert self.start is not None
        return Speller(self.start)

    def _merged_pages(self, words: WordFile) -> Iterator[Page]:
        """The words of one source, which are rewritten as they are handed out."""
        new = words.after(self.merges).path
        if new.exists():  # this task, or the whole run, is being run again
            yield from read_pages(new)
            return
        if words.merges is None:
            lists = words.source.read()
            if self.first_bytes:
                lists = (words_with(self.first_bytes, each) for each in lists)
            pages: Iterator[Page] = map(self._speller, lists)
        else:
            pages = read_pages(words.path)
        draft = attempt_path(self.scratch, ".words")
        with writing_pages(draft, self.vocab_size) as write:
            for page in pages:
                if unseen := self.merges - (words.merges or 0):
                    page = Page.of(*self._applier(unseen).merge_words(*page))
                write(page)
                yield page
        move(draft, new)
        words.path.unlink(missing_ok=True)


class Speller:
    """Turns words into the tokens of the model that training starts from."""

    def __init__(self, model: Model) -> None:
        self._alphabet = model.alphabet()
        merges = model.bpe().merges
        self._merges = MergeList(merges.ravel()) if len(merges) else None

    def __call__(self, words: WordList) -> Page:
        symbols = view(self._alphabet.spell_words(words.data, words.bounds), np.int32)
        if self._merges is None:
            return Page(symbols, words.counts)
        return Page.of(*self._merges.merge_words(symbols, words.counts))


def pair_hashes(keys: Int64s) -> NDArray[np.uint64]:
    return keys.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)


def _text_of(words: WordFile) -> int:
    return words.source.text


def _spill(table: PairCounts | PairGrid, file: BinaryIO) -> tuple[int, int]:
    """A block is some keys, then their counts. Returns how many, and the counts' sum."""
    keys, counts = (view(column, np.int64) for column in table.drain())

    def pack(rows: Integers) -> bytes:
        return b"".join((keys.take(rows).data, counts.take(rows).data))

    append_run(file, pair_hashes(keys), pack, _LEAST_PAIRS_IN_BLOCK)
    return len(keys), int(counts.sum())


def spilled_pairs(spill: PairSpill, partitions: range) -> Iterator[tuple[Int64s, Int64s]]:
    """The keys and counts of some partitions, from every run of a spill file."""
    _PAIRS.check_file(spill.path, spill.size)
    for data, first, last in read_blocks(spill.path, partitions, _PAIRS):
        columns = view(data, np.int64).reshape(2, -1)
        yield columns[0, first:last], columns[1, first:last]
