"""The EM steps: estimate the pieces' probabilities, and drop those that would be missed least."""

import base64
import logging
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmbpe.kernels.lattice import ONE_USE, Lattice
from mmbpe.runtime import progress
from mmbpe.runtime.arrays import Float64s, Int32s, view
from mmbpe.runtime.integrity import StoredFormat
from mmbpe.runtime.pool.pool import Pool
from mmbpe.runtime.sizes import counted
from mmbpe.training.mix import Mix
from mmbpe.training.report import Report
from mmbpe.training.unigram.expectation import CountUses, count_shift
from mmbpe.training.unigram.seed import Seed
from mmbpe.training.weighted_chunks import WeightedChunk, shared_out

ESTIMATE = StoredFormat("mmbpe unigram estimate", 1, "Delete it, and the EM steps start again.")

_LAST_STEPS = 2  # after the last piece was dropped
_KEPT_PERCENT = 70
_LEAST_USES = 0.5  # what a piece counts for that the text never uses

log = logging.getLogger(__name__)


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
        self._shift = count_shift(self.mix.text_bytes)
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
        job = CountUses(self.seed.start, trie, self._probabilities(), self._shift)
        total = np.zeros(len(self._uses), np.int64)
        shares = shared_out(self.sources, self.pool.shares.workers, lambda source: source)
        for _, uses in self.pool.map(job, shares):
            total += uses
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
