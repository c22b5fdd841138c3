"""Unigram: takes its candidates from BPE, and narrows them down by expectation-maximization.

The seed is a BPE vocabulary several times the size that is wanted. Each EM step estimates how often
each piece is used, summed exactly by the workers, and drops those that would be missed least.
"""

import base64
import logging
import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from mmbpe.errors import warn
from mmbpe.kernels.lattice import ONE_USE, Lattice
from mmbpe.kernels.pairs import BREAK
from mmbpe.kernels.piece_trie import build_trie
from mmbpe.runtime import progress
from mmbpe.runtime.arrays import Float64s, Int32s, Int64s, bounds_of, view
from mmbpe.runtime.budget import claim, table_memory
from mmbpe.runtime.integrity import Json, StoredFormat
from mmbpe.runtime.pool.pool import Pool
from mmbpe.runtime.sizes import counted
from mmbpe.store.words import WordList
from mmbpe.tokenizer.model import Model
from mmbpe.training.bpe.checkpoint import Learned
from mmbpe.training.bpe.limits import Limits
from mmbpe.training.mix import Mix, WeightedChunk, summed_in_shares
from mmbpe.training.outcome import Outcome
from mmbpe.training.report import Report
from mmbpe.training.settings import MOST_PIECE_CHARACTERS, seed_size
from mmbpe.training.workspace import Workspace

_PIECES_AT_A_TIME = 8192

_MOST_TEXT_BITS = 45  # with the 16 bits of a use and with rounding, a sum stays within 63
_ARRAY_COPIES = 3  # of the arrays in a worker: as they are sent, in the job, and in the kernel
_BYTES_PER_PAGE_SYMBOL = 16

ESTIMATE = StoredFormat("mmbpe unigram estimate", 1, "Delete it, and the EM steps start again.")

_LAST_STEPS = 2  # after the last piece was dropped
_KEPT_PERCENT = 70
_LEAST_USES = 0.5  # what a piece counts for that the text never uses

log = logging.getLogger(__name__)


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
            if limits.max_token_bytes or _characters_in(spellings[id_]) <= MOST_PIECE_CHARACTERS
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


def _expected_uses(
    start: Model, trie: Int32s, probabilities: Float64s, shift: int, sources: list[WeightedChunk]
) -> Int64s:
    """The E step, by piece, in the kernel's fixed point."""
    tables = _ARRAY_COPIES * (trie.nbytes + 2 * probabilities.nbytes)
    page = _BYTES_PER_PAGE_SYMBOL * max(source.chunk.longest_word for source in sources)
    candidates = counted(len(probabilities), "candidate piece")
    claim(page + tables - table_memory(), f"for {candidates}")
    alphabet, lattice = start.alphabet(), Lattice(trie, probabilities)
    for source in sources:
        for words in source.read():
            symbols = view(alphabet.spell_words(words.data, words.bounds), np.int32)
            # Rounded up, so that no word is left out.
            lattice.add_words(symbols, -(-words.counts >> shift))
        progress.advance(source.chunk.symbols)
    return view(lattice.uses, np.int64)


@dataclass
class Narrowing:
    seed: Seed
    vocab_size: int
    mix: Mix
    sources: list[WeightedChunk]
    pool: Pool
    checkpoint: Path
    report: Report

    def __post_init__(self) -> None:
        # So many low bits of the words' counts have to go. None, below 32 TiB of weighted text.
        self._shift = max(self.mix.text_bytes.bit_length() - _MOST_TEXT_BITS, 0)
        # Uses are counted in words of the lightest store, so that only the weights' ratios matter.
        self._unit = min(source.factor for source in self.mix.sources)
        self._kept = self.seed.candidates
        self._uses = self.seed.pieces.counts / self._unit  # by id, also for pieces that are gone
        self._steps = 0
        self._sizes = _sizes(len(self._kept), self.vocab_size - self.seed.start.vocab_size)
        if self.checkpoint.exists():
            self._load()
            log.info("Resuming after %s.", counted(self._steps, "EM step"))

    @property
    def steps(self) -> int:
        return len(self._sizes)

    def run(self, *, show: bool) -> dict[bytes, float]:
        """The log probability of each piece: the symbols, then the others, likeliest first."""
        symbols = sum(source.chunk.symbols for source in self.sources)
        left = (self.steps - self._steps) * symbols
        with progress.show_progress("Estimating", left, progress.BYTES, enabled=show):
            while self._steps < self.steps:
                self._step()
        scores = np.log(self._probabilities())
        by_score = self._kept[np.argsort(-self._uses[self._kept], kind="stable")]
        ids = [*range(self.seed.start.vocab_size), *by_score.tolist()]
        return {piece: float(scores[id_]) for id_ in ids if (piece := self.seed.pieces.word(id_))}

    def _step(self) -> None:
        self.report.begin_round()
        pieces = self.seed.start.vocab_size + len(self._kept)
        with self.report.phase("estimate"):
            trie = self.seed.trie(self._kept)
            self._estimate(trie)
        if (size := self._sizes[self._steps]) < len(self._kept):
            with self.report.phase("drop"):
                self._keep_best(trie, size)
        self._steps += 1
        self._save()
        self.report.end_round(0, pieces=pieces)

    def _estimate(self, trie: Int32s) -> None:
        job = partial(_expected_uses, self.seed.start, trie, self._probabilities(), self._shift)
        total = summed_in_shares(job, self.sources, self.pool)
        self._uses = total / (ONE_USE * self._unit / 2**self._shift)

    def _probabilities(self) -> Float64s:
        uses = np.maximum(self._uses, _LEAST_USES)
        total = math.fsum(uses[: self.seed.start.vocab_size]) + math.fsum(uses[self._kept])
        return uses / total

    def _keep_best(self, trie: Int32s, size: int) -> None:
        """A piece's loss is the likelihood that its uses would lose if they had to be split."""
        probabilities = self._probabilities()
        lattice = Lattice(trie, probabilities)
        streams = self.seed.spelled(self._kept)
        split = np.concatenate(
            [view(lattice.split_log_probabilities(s), np.float64) for s in streams]
        )
        gain = np.logaddexp(np.log(probabilities[self._kept]), split) - split
        losses = self._uses[self._kept] * gain
        self._kept = self._kept[np.sort(np.lexsort([self._kept, -losses])[:size])]

    def _save(self) -> None:
        arrays = {"kept": self._kept.astype("<i4"), "uses": self._uses.astype("<f8")}
        fields = {name: base64.b64encode(array.data).decode() for name, array in arrays.items()}
        ESTIMATE.write(self.checkpoint, {"steps": self._steps, **fields})

    def _load(self) -> None:
        fields = ESTIMATE.read(self.checkpoint)
        self._steps = fields["steps"]
        self._kept = np.frombuffer(base64.b64decode(fields["kept"]), "<i4").astype(np.int32)
        self._uses = np.frombuffer(base64.b64decode(fields["uses"]), "<f8").astype(np.float64)


def _sizes(candidates: int, wanted: int) -> list[int]:
    """How many candidates each step leaves: `_sizes(100, 40)` gives [70, 49, 40, 40, 40]."""
    sizes = []
    while candidates > wanted:
        candidates = max(candidates * _KEPT_PERCENT // 100, wanted)
        sizes.append(candidates)
    return sizes + [candidates] * _LAST_STEPS


@dataclass(frozen=True)
class UnigramOutcome(Outcome):
    """`learned` holds the merges of the seed."""

    by_size: dict[int, tuple[Model, Json]]  # with its figures

    def model(self, vocab_size: int) -> Model:
        return self.by_size[vocab_size][0]

    def figures(self, vocab_size: int) -> Json:
        return self.by_size[vocab_size][1]

    def report(self, rounds: int) -> None:
        vocab_size = max(self.by_size)
        model, figures = self.by_size[vocab_size]
        log.info(
            "Chose %s of %s in %s.",
            f"{model.vocab_size - self.start.vocab_size:,}",
            counted(figures["candidates"], "candidate piece"),
            counted(figures["em_steps"], "EM step"),
        )
        self.report_words()
        if model.vocab_size < vocab_size:
            limited = self.settings.min_frequency > 1
            warn(
                f"The candidates{' that reach --min-frequency' if limited else ''} ran out, so "
                f"the vocabulary has {model.vocab_size:,} tokens, not {vocab_size:,}."
            )


def narrowed(
    bpe: Outcome, pool: Pool, place: Workspace, report: Report, show: bool
) -> UnigramOutcome:
    """Each size has its own EM steps, so that it does not depend on the others."""
    bpe.learned.save(place.checkpoint)
    shutil.rmtree(place.words, ignore_errors=True)
    sources = bpe.pruned.sources if bpe.pruned else bpe.mix.sources
    by_size = {}
    for size in bpe.settings.vocab_sizes:
        seed = Seed.of(bpe.start, bpe.learned, size, bpe.settings.limits)
        checkpoint = place.checkpoint.with_name(f"unigram-{size}.json")
        narrowing = Narrowing(seed, size, bpe.mix, sources, pool, checkpoint, report)
        figures = {"candidates": len(seed.candidates), "em_steps": narrowing.steps}
        by_size[size] = bpe.start.with_pieces(narrowing.run(show=show)), figures
    return UnigramOutcome(**vars(bpe), by_size=by_size)
