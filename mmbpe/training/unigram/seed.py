"""The candidate pieces: the tokens of a BPE vocabulary several times the size that is wanted."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from mmbpe.kernels.pairs import BREAK, MOST_IDS
from mmbpe.kernels.piece_trie import build_trie
from mmbpe.runtime.arrays import Int32s, Int64s, bounds_of, view
from mmbpe.store.words import WordList
from mmbpe.tokenizer.model import Model
from mmbpe.training.bpe.checkpoint import Learned
from mmbpe.training.bpe.limits import Limits

_SEED_FACTOR = 3  # a larger seed takes longer, and gave more held-out tokens
_MOST_CHARACTERS = 16  # in a piece, unless --max-token-bytes is given
_MOST_BYTES = 1024  # whatever is given, so that a piece fits in the lattice's window
_PIECES_AT_A_TIME = 8192


def seed_size(vocab_size: int) -> int:
    return min(_SEED_FACTOR * vocab_size, MOST_IDS)


def seed_limits(limits: Limits) -> Limits:
    most_bytes = limits.max_token_bytes or 4 * _MOST_CHARACTERS
    return replace(limits, max_token_bytes=min(most_bytes, _MOST_BYTES))


@dataclass(frozen=True)
class Seed:
    """A piece goes by its id in the BPE vocabulary. Those of `start` are the symbols of words."""

    start: Model
    pieces: WordList  # by id, with a first guess at how often each is used
    candidates: Int32s  # the pieces of several symbols that are short enough, by spelling

    @classmethod
    def of(cls, start: Model, learned: Learned, vocab_size: int, limits: Limits) -> "Seed":
        """For a Unigram model of `vocab_size`, however many more merges were `learned`."""
        pairs = learned.pairs(0, seed_size(vocab_size) - start.vocab_size)
        spellings = start.spellings()
        for left, right in zip(pairs[:, 0].data, pairs[:, 1].data, strict=True):
            spellings.append(spellings[left] + spellings[right])
        counts = np.zeros(len(spellings), np.int64)
        counts[start.vocab_size :] = learned.counts[: len(pairs)]
        for parts in pairs.T:  # a symbol counts as its most frequent merge
            is_symbol = parts < start.vocab_size
            np.maximum.at(counts, parts[is_symbol], counts[start.vocab_size :][is_symbol])
        ids = [
            id_
            for id_ in range(start.vocab_size, len(spellings))
            if limits.max_token_bytes or _characters_in(spellings[id_]) <= _MOST_CHARACTERS
        ]
        ids.sort(key=spellings.__getitem__)
        bounds = bounds_of(list(map(len, spellings)), np.int32)
        return cls(start, WordList(b"".join(spellings), bounds, counts), np.array(ids, np.int32))

    def trie(self, kept: Int32s) -> Int32s:
        """For the `Lattice`. `kept` is a part of `candidates`, in their order."""
        symbols = np.concatenate([np.zeros(0, np.int32), *self.spelled(kept)])
        starts = np.zeros(len(self.pieces.counts), np.int32)
        starts[kept[1:]] = np.flatnonzero(symbols == BREAK)[:-1] + 1
        return view(build_trie(symbols, starts, kept, self.start.vocab_size), np.int32)

    def spelled(self, ids: Int32s) -> Iterator[Int32s]:
        """These pieces as streams of symbols, some at a time."""
        alphabet = self.start.alphabet()
        for first in range(0, len(ids), _PIECES_AT_A_TIME):
            some = ids[first : first + _PIECES_AT_A_TIME]
            starts = self.pieces.bounds[some]
            lengths = self.pieces.bounds[some + 1] - starts
            bounds = bounds_of(lengths, np.int32)
            places: Int64s = np.arange(bounds[-1]) + np.repeat(starts - bounds[:-1], lengths)
            data = view(self.pieces.data, np.uint8)[places].tobytes()
            yield view(alphabet.spell_words(data, bounds), np.int32)


def _characters_in(spelling: bytes) -> int:
    """A part of a character counts as one."""
    return len(spelling.decode(errors="replace"))
